"""A recording stores the tolerances that the probes, or the spread between widths, call for."""
