"""Telling libraries by their place, and acting on one that is imported in the middle of a block."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

_waiting: list[tuple[Sequence[str], Callable[[], None]]] = []
_hooked: set[str] = set()


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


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
