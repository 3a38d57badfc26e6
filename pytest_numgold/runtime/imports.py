"""Telling libraries by their place, and acting on one that is imported in the middle of a block."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FRAMEWORK = ("torch", "_pytest", "pluggy", "pytest_numgold")

_waiting: list[tuple[Sequence[str], Callable[[], None]]] = []
_hooked: set[str] = set()


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


class Author(Enum):
    PROJECT = auto()
    LIBRARY = auto()
    FRAMEWORK = auto()  # torch, the standard library, pytest and this package


@cache
def author_of(file: str) -> Author:
    path = Path(file)
    packages = (getattr(sys.modules.get(name), "__path__", ()) for name in _FRAMEWORK)
    folders = tuple(f"{folder}{os.sep}" for package in packages for folder in package)
    if file.startswith(("<", *folders)):
        return Author.FRAMEWORK
    if is_installed(path):
        return Author.LIBRARY
    return Author.FRAMEWORK if path.is_relative_to(_STANDARD_LIBRARY) else Author.PROJECT


@contextmanager
def on_import(modules: Sequence[str], callback: Callable[[], None]) -> Iterator[None]:
    """Call back after each of `modules` that loads during the block; the outermost block first."""
    for name in modules:
        if name not in sys.modules and name not in _hooked:
            import wrapt

            _hooked.add(name)
            wrapt.register_post_import_hook(partial(_imported, name), name)
    _waiting.append(entry := (modules, callback))
    try:
        yield
    finally:
        _waiting.remove(entry)


def _imported(name: str, module: object) -> None:
    _hooked.discard(name)
    for modules, callback in list(_waiting):
        if name in modules:
            callback()
