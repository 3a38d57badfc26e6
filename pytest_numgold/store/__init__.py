"""This package reads and writes the goldens folder."""
