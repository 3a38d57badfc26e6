"""Checking a value against its golden, and deciding what a recording stores."""
