"""The trusted implementations that an engine is compared with, a file for each kind."""
