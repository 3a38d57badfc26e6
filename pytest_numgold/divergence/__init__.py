"""Finds where inside a computation the bits diverge."""
