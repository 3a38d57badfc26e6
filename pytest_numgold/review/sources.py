"""Which files are the tests, which a review runs on both versions, and which are the code."""

from collections.abc import Iterable
from enum import Enum, auto
from fnmatch import fnmatch
from pathlib import Path

from pytest_numgold.runtime.imports import Author, author_of

_FOLDERS = frozenset({"test", "tests"})
_NAMES = ("conftest.py", "test_*.py", "*_test.py")


class Side(Enum):
    """Whose a file is."""

    TESTS = auto()
    PROJECT = auto()
    OTHER = auto()


class TestFiles:
    def __init__(self, root: Path, patterns: Iterable[str]) -> None:
        """`patterns` are pytest's `python_files`."""
        self._root = root
        self._patterns = {*_NAMES, *patterns} - {"*.py"}
        self._others: set[Path] = set()

    def add(self, file: Path) -> None:
        """One that tests were collected from, or that configures them."""
        self._others.add(file)

    def __contains__(self, file: Path) -> bool:
        # The folders above the project say nothing about it.
        folders = [x.name for x in file.parents if not self._root.is_relative_to(x)]
        return (
            file in self._others
            or any(fnmatch(file.name, pattern) for pattern in self._patterns)
            or not _FOLDERS.isdisjoint(folders)
        )

    def side_of(self, file: str) -> Side:
        """Of a code object's file."""
        if file.startswith("<doctest "):
            return Side.TESTS
        if author_of(file) is not Author.PROJECT:
            return Side.OTHER
        return Side.TESTS if Path(file).absolute() in self else Side.PROJECT
