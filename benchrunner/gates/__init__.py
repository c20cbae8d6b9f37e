"""All judging: from stored records to findings, and from findings to a verdict."""
