"""Which edit moved a value, and whether it is only rounding. Nothing here runs a test."""
