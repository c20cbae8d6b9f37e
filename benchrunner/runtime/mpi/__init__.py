"""The job's MPI processes: their start, their messages, their signals and their watchdogs."""
