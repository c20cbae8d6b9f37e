"""Which requests an audit sends: a file for each kind, and their order in `schedule.py`."""
