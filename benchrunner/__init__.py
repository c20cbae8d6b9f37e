"""Tells you whether a model or an inference engine still reads its whole context."""

__version__ = "0.1.0"
__all__ = ["__version__"]
