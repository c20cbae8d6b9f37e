"""The generators of synthetic tasks, each of which makes one example at any size from a seed."""
