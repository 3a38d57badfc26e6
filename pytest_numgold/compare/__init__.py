"""Tolerances, the blocked comparison and its diagnosis. Pure: returns records."""
