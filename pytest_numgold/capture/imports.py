"""A test module may import a name that the base lacks, so that its other tests can run."""

import builtins
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn


class _Missing:
    """This stands for a missing name, and raises the import's error when a test uses it."""

    def __init__(self, name: str, module: str) -> None:
        self.__name__ = name  # which the id of a test often holds
        self._error = f"cannot import name {name!r} from {module!r}"

    def __call__(self, *arguments: object, **options: object) -> NoReturn:
        raise ImportError(self._error)

    def __getattr__(self, name: str) -> NoReturn:
        # pytest looks at each global of a test module.
        raise AttributeError(self._error)


def uses_missing_name(frame: FrameType) -> bool:
    """Tell whether a frame's code refers to a name that the base lacks."""
    return any(type(frame.f_globals.get(name)) is _Missing for name in frame.f_code.co_names)


@contextmanager
def forgiving_imports(is_test: Callable[[str], bool]) -> Iterator[None]:
    usual = builtins.__import__

    def forgiving(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not fromlist or "*" in fromlist or not is_test((globals or {}).get("__file__") or "<"):
            return usual(name, globals, locals, fromlist, level)
        try:
            module = usual(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}.") or "." not in str(error.name):
                raise  # it is no new module of a package that the base has
            return SimpleNamespace(**{x: _Missing(x, name) for x in fromlist})
        found = {x: getattr(module, x, _Missing(x, module.__name__)) for x in fromlist}
        return SimpleNamespace(**found)

    builtins.__import__ = forgiving
    try:
        yield
    finally:
        builtins.__import__ = usual
