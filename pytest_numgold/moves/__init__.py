"""This package compares the values of two versions, and says what moved them.

`find.find_moves` does that for `--golden-against`, `--golden-explain` and `--golden-review` alike.
"""
