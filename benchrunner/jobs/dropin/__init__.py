"""TensorRT-LLM's eval_long_context.py, flag for flag."""
