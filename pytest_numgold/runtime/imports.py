"""Tells whose code a file is, and acts on a library that is imported within a block."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path
from types import ModuleType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_FRAMEWORK = ("torch", "_pytest", "pluggy", "pytest_numgold")
# They ask the system about itself, as libraries do while they are imported.
_INQUIRERS = (
    "importlib._bootstrap",
    "ctypes.util",
    "platform",
    "joblib.externals.loky.backend.context",
)

_waiting: list[tuple[Sequence[str], Callable[[], None]]] = []
_hooked: set[str] = set()


def is_installed(path: Path) -> bool:
    """Tell whether a path lies among installed packages."""
    return not _PACKAGE_FOLDERS.isdisjoint(path.parts)


def installed_path(path: Path) -> Path | None:
    """Return a file's path from the folder of installed packages that it lies in, if any."""
    for folder in path.parents:
        if folder.name in _PACKAGE_FOLDERS:
            return path.relative_to(folder)
    return None


class Author(Enum):
    """Says whose code a file is."""

    PROJECT = auto()
    LIBRARY = auto()
    FRAMEWORK = auto()  # torch, the standard library, pytest and this package


@cache
def author_of(file: str) -> Author:
    """Tell whose code a file is, by its place. Code with no file counts as the framework's."""
    path = Path(file)
    packages = (getattr(sys.modules.get(name), "__path__", ()) for name in _FRAMEWORK)
    folders = tuple(f"{folder}{os.sep}" for package in packages for folder in package)
    if file.startswith(("<", *folders)):
        return Author.FRAMEWORK
    if is_installed(path):
        return Author.LIBRARY
    return Author.FRAMEWORK if path.is_relative_to(_STANDARD_LIBRARY) else Author.PROJECT


def is_own(file: str, packages: Collection[str]) -> bool:
    """Tell whether a file is the project's, even if it is installed as one of its `packages`."""
    author = author_of(file)
    if author is Author.LIBRARY:
        return _installed_package(file) in packages
    return author is Author.PROJECT


@cache
def _installed_package(file: str) -> str:
    return re.split(r"-packages[/\\](\w*)", file)[-2]


def author_of_module(module: ModuleType) -> Author:
    """Tell whose code a module is, without making a lazy one load."""
    names = vars(module)
    # A namespace package has folders but no file, and a built-in module has neither.
    return author_of(names.get("__file__") or next(iter(names.get("__path__", ())), "<built-in>"))


def is_inquiry() -> bool:
    """Tell whether the code that runs now only asks the system about itself."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") in _INQUIRERS for frame, _ in frames)


@contextmanager
def on_import(modules: Sequence[str], callback: Callable[[], None]) -> Iterator[None]:
    """Call back after each of `modules` that loads during the block; the outermost block first."""
    for name in modules:
        if name not in sys.modules and name not in _hooked:
            import wrapt

            _hooked.add(name)
            wrapt.register_post_import_hook(partial(_imported, name), name)
    entry = modules, callback
    _waiting.append(entry)
    try:
        yield
    finally:
        _waiting.remove(entry)


def _imported(name: str, module: object) -> None:
    _hooked.discard(name)
    for modules, callback in list(_waiting):
        if name in modules:
            callback()
