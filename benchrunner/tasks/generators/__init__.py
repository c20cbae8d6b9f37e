"""One example at any size, from a seed."""
