"""TensorRT-LLM: built engines through its runners, and checkpoints through its LLM API."""
