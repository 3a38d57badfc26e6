"""Lets the plugin read its own files while a test has replaced `open` with a mock."""

import builtins
import io
from contextlib import ExitStack
from pathlib import Path

_PLACES = ((builtins, "open"), (io, "open"), (Path, "open"), (Path, "read_text"))
# The plugin imports this before any test runs.
_REAL = [(owner, name, getattr(owner, name)) for owner, name in _PLACES]


def real_files() -> ExitStack:
    """Put the real functions in place. The context manager that is returned undoes that."""
    stack = ExitStack()
    for owner, name, real in _REAL:
        mock = getattr(owner, name)
        if mock is not real:
            stack.callback(setattr, owner, name, mock)
            setattr(owner, name, real)
    return stack
