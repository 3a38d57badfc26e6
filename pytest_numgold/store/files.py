"""Files under a root, by paths that `names` made. A remote worker swaps in its own kind."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

Chunks = Iterable[bytes | memoryview]


class Files:
    is_remote = False

    def __init__(self, root: Path) -> None:
        self.root = root
        # Joining strings is several times faster than joining paths, and this runs per assertion.
        self._prefix = f"{root}{os.sep}"

    def size(self, path: str) -> int | None:
        """None when there is no such file."""
        try:
            return os.stat(self._prefix + path).st_size  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            return None

    def open(self, path: str) -> BinaryIO:
        return open(self._prefix + path, "rb", buffering=0)  # noqa: PTH123

    def write(self, path: str, chunks: Chunks) -> None:
        """The file appears whole or not at all, even to a worker that stages the same array."""
        partial = f"{path}.{os.urandom(4).hex()}.part"
        self.append(partial, chunks)
        self.rename(partial, path)

    def append(self, path: str, chunks: Chunks) -> None:
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("ab") as file:
            file.writelines(chunks)

    def rename(self, path: str, new_path: str) -> None:
        (self.root / path).replace(self.root / new_path)

    def show(self, path: str) -> str:
        """The path as a message gives it."""
        full, here = self.root / path, Path.cwd()
        return str(full.relative_to(here) if full.is_relative_to(here) else full)


class Overlay(Files):
    """Reads a file from `upper` where that has it, else from `root`."""

    def __init__(self, root: Path, upper: Files) -> None:
        super().__init__(root)
        self._upper = upper

    def size(self, path: str) -> int | None:
        return self._upper.size(path) or super().size(path)

    def open(self, path: str) -> BinaryIO:
        return self._upper.open(path) if self._upper.size(path) else super().open(path)
