"""Name files as the working tree does, in a child that runs in a copy of it."""

import os

_copies: dict[str, str] = {}  # the user's folder, by the copy that stands for it


def run_in_copy(copy: str, original: str) -> None:
    _copies[copy] = original.rstrip(os.sep)


def as_in_working_tree(text: str) -> str:
    """Replace each path into this process's copy with the one that it stands for."""
    for copy, original in _copies.items():
        text = text.replace(copy, original)
    return text
