"""Readers of outside files: data sets, prediction files and prompt templates."""
