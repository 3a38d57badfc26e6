"""This folder comes first on a child's PYTHONPATH, so that it reaches every Python it starts."""
