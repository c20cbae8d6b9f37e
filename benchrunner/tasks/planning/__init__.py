"""Which examples a run asks, in what order and in which batches, all checked before the weights load."""
