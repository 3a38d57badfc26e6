"""Measuring tolerances: from the spread between widths, and from probe runs."""
