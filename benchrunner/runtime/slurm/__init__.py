"""Writing a Slurm batch script for a command, submitting it, and waiting for its verdict."""
