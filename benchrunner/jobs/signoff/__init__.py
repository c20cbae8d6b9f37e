"""A plan file, read into settings and run as a job of jobs."""
