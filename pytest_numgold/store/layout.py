"""This module decides which goldens folder serves a test file, for the plugin and the command.

Most projects have one. A package of a monorepo may have its own, and so may an installed package.
Imports no NumPy.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pytest_numgold.errors import UsageError
from pytest_numgold.settings import configuration_in, setting
from pytest_numgold.store import names


class GoldensFolder(NamedTuple):
    """This is a goldens folder, with the root from which its tests are named."""

    root: Path  # the keys of its goldens start here
    folder: Path


class Home(NamedTuple):
    """A home is the goldens folder that serves a test file, and its name for that file."""

    goldens: GoldensFolder
    file: str  # as its keys name it

    @property
    def has_goldens(self) -> bool:
        if not self.goldens.folder.is_dir():
            return False
        mirrors = (names.file_folder(self.file), names.directory_folder(self.file))
        return any((self.goldens.folder / mirror).is_dir() for mirror in mirrors)


def goldens_at(root: Path, folder: str = "goldens") -> GoldensFolder | None:
    """Return the goldens folder of a root: one with pytest's settings, or with `folder`."""
    if configuration := configuration_in(root):
        return GoldensFolder(root, root / Path(setting(configuration, "golden_dir")).expanduser())
    if (root / folder / names.ENVIRONMENTS).is_dir():
        return GoldensFolder(root, root / folder)
    return None


def goldens_around(start: Path, folder: str = "goldens") -> GoldensFolder | None:
    """Return the goldens folder of the nearest root at or above `start`."""
    return next(filter(None, (goldens_at(root, folder) for root in (start, *start.parents))), None)


@lru_cache(maxsize=256)
def path_from(root: Path, path: Path) -> str:
    """Return a path from the root, although either may be reached through a link."""
    if not path.is_relative_to(root) and path.resolve().is_relative_to(root.resolve()):
        root, path = root.resolve(), path.resolve()
    return _relative(root, path)


def _relative(root: Path, path: Path) -> str:
    relative = Path(os.path.relpath(path, root)).as_posix()
    return "" if relative == "." else relative


class Layout:
    """A layout finds the place of each test file, among the main folder and any others."""

    def __init__(self, main: GoldensFolder, *, is_only: bool = False) -> None:
        self.main = main
        self.is_only = is_only
        self.place_of = cache(self._place_of)
        self._goldens_at = cache(self._other_goldens_at)
        self._shipped_in = cache(lambda x: [y.parent for y in x.glob(f"*/{names.ENVIRONMENTS}")])

    def _place_of(self, path: Path) -> Home:
        """Return where a path has goldens already, or else the nearest project's place."""
        own = Home(self.main, path_from(self.main.root, path))
        if self.is_only or own.has_goldens:
            return own
        roots = (path, *path.parents) if path.is_dir() else path.parents
        folders = filter(None, map(self._goldens_at, roots))
        around = [Home(goldens, _relative(goldens.root, path)) for goldens in folders]
        # Its goldens may be named by the path through a link to the root.
        linked = Home(self.main, _relative(self.main.root, path))
        for place in chain([linked], around, self._shipped(path)):
            if place.has_goldens:
                return place
        for place in around:
            inner = path_from(self.main.root, place.goldens.root)
            if not inner.startswith("..") and not Home(self.main, inner).has_goldens:
                return place
        return own

    def _other_goldens_at(self, root: Path) -> GoldensFolder | None:
        with suppress(UsageError, OSError):
            return goldens_at(root) if path_from(self.main.root, root) else None
        return None

    def _shipped(self, path: Path) -> Iterator[Home]:
        """Yield the places inside packages. Their keys may start above one, as at `src`."""
        packages = [x for x in path.parents if (x / "__init__.py").is_file()]
        for folder in (x for package in packages for x in self._shipped_in(package)):
            for root in (packages[-1].parent, *packages):
                file = _relative(root, path)
                for above in ("", "*/", "*/*/"):
                    for found in folder.glob(above + names.file_folder(file)):
                        start = found.relative_to(folder).parts[: above.count("/")]
                        yield Home(GoldensFolder(root, folder), "/".join([*start, file]))
