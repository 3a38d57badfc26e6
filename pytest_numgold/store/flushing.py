"""Making files last through a loss of power."""

import ctypes
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

# Each fsync commits the journal, so from here on it is cheaper to flush the file system once.
_MANY_FILES = 200


def flush_files(files: Sequence[str]) -> None:
    """They lie on one file system."""
    if sys.platform == "linux" and len(files) >= _MANY_FILES:
        with Path(files[0]).open("rb") as file:
            if ctypes.CDLL(None).syncfs(file.fileno()) == 0:
                return
    for each in files:
        _flush(each, os.O_RDWR)


def flush_folders(folders: Iterable[Path]) -> None:
    for folder in folders if sys.platform != "win32" else ():
        _flush(folder, os.O_RDONLY)


def _flush(path: Path | str, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
