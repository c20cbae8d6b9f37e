"""Turning an example into token ids that fit a length, and storing those ids as prepared rows."""
