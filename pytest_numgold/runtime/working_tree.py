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


def mentions_a_copy(pickled: bytes) -> bool:
    """Tell whether a pickle may hold a path into this process's copy."""
    return any(os.path.basename(copy).encode() in pickled for copy in _copies)  # noqa: PTH119
