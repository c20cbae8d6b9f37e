"""The scorers, and the kinds of outcome that a reply can have."""
