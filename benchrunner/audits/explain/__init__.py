"""Finding the cause of a failed audit: where the fault shows, and which injected fault imitates it."""
