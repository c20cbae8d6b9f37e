"""What `benchrunner check` measures: parity, perplexity, the sampler and golden files."""
