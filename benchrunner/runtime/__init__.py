"""The session that holds an engine, and the ranks and clusters that it runs on."""
