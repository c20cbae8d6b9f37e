"""Comparing log-probabilities token by token, and the gate `--same`."""
