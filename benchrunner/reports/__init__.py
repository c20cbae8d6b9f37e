"""Summaries as people and programs read them: terminal text, HTML, Markdown, CSV, JUnit XML and PNG."""
