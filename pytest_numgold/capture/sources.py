"""This tells the tests, which a review runs on both versions, from the project's code."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from fnmatch import fnmatch
from pathlib import Path

from pytest_numgold.runtime.imports import Author, author_of

_FOLDERS = frozenset({"test", "tests"})
_SIGN_OF_TESTS = re.compile(rb"\b(def test|class Test|pytest|unittest)")


class Side(Enum):
    """This says whose a file is."""

    TESTS = auto()
    PROJECT = auto()
    OTHER = auto()


class TestFiles:
    """This is the set of files that belong to the tests."""

    def __init__(self, root: Path, patterns: Iterable[str]) -> None:
        """`patterns` are pytest's `python_files`."""
        self._root = root
        self._patterns = {*patterns} - {"*.py"}
        self._others: set[Path] = set()
        self._folders: dict[Path, bool] = {}

    def add(self, file: Path) -> None:
        """Add a file that tests were collected from, or that configures them."""
        self._others.add(file)

    def __contains__(self, file: Path) -> bool:
        return self.is_loaded(file) or self.folder_of(file) is not None

    def is_loaded(self, file: Path) -> bool:
        """Tell whether pytest itself collects or loads a file."""
        if file in self._others or file.name == "conftest.py":
            return True
        # The name alone says too little, since a module on statistics may be t_test.py.
        return any(fnmatch(file.name, pattern) for pattern in self._patterns) and (
            not file.is_file() or bool(_SIGN_OF_TESTS.search(file.read_bytes()))
        )

    def folder_of(self, file: Path) -> Path | None:
        """Return the folder of tests that a helper or a file of data lies in, if there is one."""
        for folder in file.parents:
            # The folders above the project say nothing about it.
            is_named = folder.name in _FOLDERS and not self._root.is_relative_to(folder)
            if is_named and self._holds_tests(folder):
                return folder
        return None

    def _holds_tests(self, folder: Path) -> bool:
        if folder not in self._folders:
            self._folders[folder] = any(map(self.is_loaded, folder.rglob("*.py")))
        return self._folders[folder]

    def side_of(self, file: str) -> Side:
        """Return whose the file of a code object is."""
        if file.startswith("<doctest "):
            return Side.TESTS
        if author_of(file) is not Author.PROJECT:
            return Side.OTHER
        return Side.TESTS if Path(file).absolute() in self else Side.PROJECT
