"""Puts results into words, as text, Markdown, JSON and HTML."""
