"""A job's folder, and the types of its JSON files."""
