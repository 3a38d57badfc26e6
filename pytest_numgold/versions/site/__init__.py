"""Comes first on the PYTHONPATH of a child, for the Python processes that it starts."""
