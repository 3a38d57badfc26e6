"""This module reaches the files under a root, by paths that `names` has made.

This runs for every assertion, so it joins strings and calls `os`: pathlib is several times slower.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import xxhash

Chunks = Iterable[bytes | memoryview]
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_USUAL_BYTES = 1 << 14  # most manifests take one read of this size
STAGING_PREFIX = ".numgold-staging-"


class Files:
    """This reads the files of one folder. A remote worker has a subclass of its own."""

    is_remote = False

    def __init__(self, root: Path) -> None:
        self.root = root
        self._prefix = f"{root}{os.sep}"

    def location(self, path: str) -> str:
        return self._prefix + path

    def size(self, path: str) -> int | None:
        """Return the size of a file, or None if there is no such file."""
        try:
            return os.stat(self.location(path)).st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read(self, path: str, most: int) -> bytes | None:
        """Return up to `most` bytes of a file, or None if there is no such file."""
        try:
            descriptor = os.open(self.location(path), _READ_ONLY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            content = b""
            while wanted := min(most - len(content), len(content) + _USUAL_BYTES):
                chunk = os.read(descriptor, wanted)
                content += chunk
                if len(chunk) < wanted:  # of a file, that is its end
                    break
            return content
        finally:
            os.close(descriptor)

    def open(self, path: str) -> BinaryIO:
        return open(self.location(path), "rb", buffering=0)

    def show(self, path: str) -> str:
        """Return a path as a message gives it."""
        full = self.root / path
        here = Path.cwd()
        return str(full.relative_to(here) if full.is_relative_to(here) else full)


class Staging(Files):
    """A staging folder holds files on their way into a goldens folder.

    Each lies directly in the root under a short name, since Windows limits the length of a path.
    """

    @classmethod
    def inside(cls, goldens: Path) -> "Staging":
        """Name one from which files move into place in one step. A `Writer` makes it."""
        return cls(goldens / f"{STAGING_PREFIX}{os.urandom(4).hex()}")

    def location(self, path: str) -> str:
        return self._prefix + xxhash.xxh3_64_hexdigest(path.encode())

    def write(self, path: str, chunks: Chunks) -> None:
        """Write a file whole or not at all, even if a worker stages the same array."""
        partial = f"{path}.{os.urandom(8).hex()}"
        self.append(partial, chunks)
        self.rename(partial, path)

    def append(self, path: str, chunks: Chunks) -> None:
        with open(self.location(path), "ab") as file:
            file.writelines(chunks)

    def rename(self, path: str, new_path: str) -> None:
        os.replace(self.location(path), self.location(new_path))


class Overlay(Files):
    """An overlay reads a file from `upper` where that has it, and else from `root`."""

    def __init__(self, root: Path, upper: Files) -> None:
        super().__init__(root)
        self._upper = upper

    def location(self, path: str) -> str:
        return self._upper.location(path) if self._upper.size(path) else super().location(path)
