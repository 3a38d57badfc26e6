"""Files under a root, by paths that `names` made. A remote worker swaps in its own kind.

This runs for every assertion, so it joins strings and calls `os`: pathlib is several times slower.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import xxhash

Chunks = Iterable[bytes | memoryview]
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_USUAL_BYTES = 1 << 14
STAGING_PREFIX = ".numgold-staging-"


class Files:
    is_remote = False

    def __init__(self, root: Path) -> None:
        self.root = root
        self._prefix = f"{root}{os.sep}"

    def location(self, path: str) -> str:
        return self._prefix + path

    def size(self, path: str) -> int | None:
        """None when there is no such file."""
        try:
            return os.stat(self.location(path)).st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read(self, path: str, most: int) -> bytes | None:
        """Up to `most` bytes, or None when there is no such file."""
        try:
            descriptor = os.open(self.location(path), _READ_ONLY)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            content = b""
            while wanted := min(most - len(content), len(content) + _USUAL_BYTES):
                content += (chunk := os.read(descriptor, wanted))
                if len(chunk) < wanted:  # of a file, that is its end
                    break
            return content
        finally:
            os.close(descriptor)

    def open(self, path: str) -> BinaryIO:
        return open(self.location(path), "rb", buffering=0)

    def show(self, path: str) -> str:
        """The path as a message gives it."""
        full, here = self.root / path, Path.cwd()
        return str(full.relative_to(here) if full.is_relative_to(here) else full)


class Staging(Files):
    """Files on their way into a goldens folder.

    Each lies directly in the root under a short name, since Windows limits the length of a path.
    """

    @classmethod
    def inside(cls, goldens: Path) -> "Staging":
        """From there a file moves into place in one step. A `Writer` makes the folder."""
        return cls(goldens / f"{STAGING_PREFIX}{os.urandom(4).hex()}")

    def location(self, path: str) -> str:
        return self._prefix + xxhash.xxh3_64_hexdigest(path.encode())

    def write(self, path: str, chunks: Chunks) -> None:
        """The file appears whole or not at all, even to a worker that stages the same array."""
        partial = f"{path}.{os.urandom(8).hex()}"
        self.append(partial, chunks)
        self.rename(partial, path)

    def append(self, path: str, chunks: Chunks) -> None:
        with open(self.location(path), "ab") as file:
            file.writelines(chunks)

    def rename(self, path: str, new_path: str) -> None:
        os.replace(self.location(path), self.location(new_path))


class Overlay(Files):
    """Reads a file from `upper` where that has it, else from `root`."""

    def __init__(self, root: Path, upper: Files) -> None:
        super().__init__(root)
        self._upper = upper

    def location(self, path: str) -> str:
        return self._upper.location(path) if self._upper.size(path) else super().location(path)
