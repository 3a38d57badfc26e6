"""Decides what a recording stores, and commits it to the goldens folder."""
