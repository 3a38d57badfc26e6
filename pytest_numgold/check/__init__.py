"""This package checks one value, against its golden and against the base."""
