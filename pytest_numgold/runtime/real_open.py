"""Reading our own files while a test has replaced `open` with a mock."""

import builtins
import io
from contextlib import ExitStack
from pathlib import Path

_PLACES = ((builtins, "open"), (io, "open"), (Path, "open"), (Path, "read_text"))
# The plugin imports this before any test runs.
_REAL = [(owner, name, getattr(owner, name)) for owner, name in _PLACES]


def real_files() -> ExitStack:
    """A context manager, which puts the mocks back as it ends."""
    stack = ExitStack()
    for owner, name, real in _REAL:
        if (mock := getattr(owner, name)) is not real:
            stack.callback(setattr, owner, name, mock)
            setattr(owner, name, real)
    return stack
