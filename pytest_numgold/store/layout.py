"""Which goldens folder serves a test file. The plugin and the command both ask here.

Most projects have one. A package of a monorepo may have its own, and so may an installed package.
Imports no NumPy.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from pytest_numgold.errors import UsageError
from pytest_numgold.settings import configuration_in, setting
from pytest_numgold.store import names


class GoldensFolder(NamedTuple):
    root: Path  # the keys of its goldens start here
    folder: Path


class Place(NamedTuple):
    goldens: GoldensFolder
    file: str  # as its keys name it

    @property
    def has_goldens(self) -> bool:
        if not self.goldens.folder.is_dir():
            return False
        mirrors = (names.file_folder(self.file), names.directory_folder(self.file))
        return any((self.goldens.folder / mirror).is_dir() for mirror in mirrors)


def goldens_at(root: Path, folder: str = "goldens") -> GoldensFolder | None:
    """A folder is a root if it has pytest's settings, or goldens under the name `folder`."""
    if configuration := configuration_in(root):
        return GoldensFolder(root, root / Path(setting(configuration, "golden_dir")).expanduser())
    return (
        GoldensFolder(root, root / folder)
        if (root / folder / names.ENVIRONMENTS).is_dir()
        else None
    )


def goldens_around(start: Path, folder: str = "goldens") -> GoldensFolder | None:
    return next(filter(None, (goldens_at(root, folder) for root in (start, *start.parents))), None)


@lru_cache(maxsize=256)
def path_from(root: Path, path: Path) -> str:
    """Either may be reached through a link."""
    if not path.is_relative_to(root) and path.resolve().is_relative_to(root.resolve()):
        root, path = root.resolve(), path.resolve()
    return _relative(root, path)


def _relative(root: Path, path: Path) -> str:
    relative = Path(os.path.relpath(path, root)).as_posix()
    return "" if relative == "." else relative


class Layout:
    def __init__(self, main: GoldensFolder, *, is_only: bool = False) -> None:
        self.main, self.is_only = main, is_only
        self.place_of = cache(self._place_of)
        self._goldens_at = cache(self._other_goldens_at)
        self._shipped_in = cache(lambda x: [y.parent for y in x.glob(f"*/{names.ENVIRONMENTS}")])

    def _place_of(self, path: Path) -> Place:
        """Where a file or folder already has goldens; else in the nearest project around it."""
        own = Place(self.main, path_from(self.main.root, path))
        if self.is_only or own.has_goldens:
            return own
        folders = filter(
            None, map(self._goldens_at, (path, *path.parents) if path.is_dir() else path.parents)
        )
        around = [Place(goldens, _relative(goldens.root, path)) for goldens in folders]
        # Release 0.1 didn't follow a link to the root.
        linked = Place(self.main, _relative(self.main.root, path))
        if found := next((x for x in (linked, *around) if x.has_goldens), None):
            return found
        if found := next((x for x in self._shipped(path) if x.has_goldens), None):
            return found
        for place in around:
            inner = path_from(self.main.root, place.goldens.root)
            if not inner.startswith("..") and not Place(self.main, inner).has_goldens:
                return place
        return own

    def _other_goldens_at(self, root: Path) -> GoldensFolder | None:
        with suppress(UsageError, OSError):
            return goldens_at(root) if path_from(self.main.root, root) else None
        return None

    def _shipped(self, path: Path) -> Iterator[Place]:
        """Goldens inside a package. Their keys may start above it, as from `src`."""
        packages = [x for x in path.parents if (x / "__init__.py").is_file()]
        for folder in (x for package in packages for x in self._shipped_in(package)):
            for root in (packages[-1].parent, *packages):
                file = _relative(root, path)
                for above in ("", "*/", "*/*/"):
                    for found in folder.glob(above + names.file_folder(file)):
                        start = found.relative_to(folder).parts[: above.count("/")]
                        yield Place(GoldensFolder(root, folder), "/".join([*start, file]))
