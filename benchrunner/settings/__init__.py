"""Every setting, declared once. The command line, plans, the drop-in and the API all `read` these classes."""
