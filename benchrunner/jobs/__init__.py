"""The work behind each command. `job.py` has the lifecycle that they share."""
