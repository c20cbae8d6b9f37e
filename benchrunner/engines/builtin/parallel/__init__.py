"""Each kind of parallelism, applied from outside to a model that knows nothing of it."""
