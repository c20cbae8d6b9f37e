"""Auditing an engine: planning probes, recording its replies, and teacher-forcing a reference on them."""
