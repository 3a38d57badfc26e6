"""This package turns a diff into edits, and chooses which mixes of them to try."""
