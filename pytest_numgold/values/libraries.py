"""This module recognises the objects of other libraries, and imports none of those."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any

import numpy as np


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Tell whether a value has one of a library's classes, which it can't unless that's loaded."""
    library = sys.modules.get(module)
    if library is None:
        return False
    return isinstance(value, tuple([getattr(library, name, ()) for name in classes]))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def is_standard(cls: type) -> bool:
    """Tell whether a class is of the standard library, or derives from a tool for tests."""
    homes = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return cls.__module__.partition(".")[0] in sys.stdlib_module_names or bool(
        homes & {"unittest", "_pytest"}
    )


def stored_attributes(value: object) -> dict[str, Any]:
    """Return what an object keeps in its slots and its `__dict__`. This runs none of its code."""
    found: dict[str, Any] = {}
    cls: type = type(value)
    for slot in _slots(cls):
        try:  # noqa: SIM105  # since `suppress` would take most of the time
            found[slot.__name__] = slot.__get__(value)
        except AttributeError:
            pass
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    found |= found.get("__pydantic_private__") or {}
    # Python and its libraries keep their own records under names such as __orig_class__.
    return {x: y for x, y in found.items() if isinstance(x, str) and not x.startswith("__")}


@lru_cache(maxsize=1024)
def _slots(cls: type) -> list[MemberDescriptorType]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def arrays_in(
    value: Any, convert: Callable[[Any], Any] = lambda value: value
) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and arrays of a nest with their paths, and pass over all else.

    `convert` may replace each part with a nest that stands for it.
    """

    def below(part: Any, path: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        if id(part) in ancestors:
            return
        nest = part if is_array(part) else convert(part)
        if is_array(nest):
            yield path, nest
            return
        for key, item in _children(nest):
            yield from below(item, f"{path}[{key!r}]", (*ancestors, id(part)))

    return below(value, "", ())


def is_array(value: object) -> bool:
    return is_tensor(value) or isinstance(value, np.ndarray)


def _children(nest: Any) -> list[tuple[Any, Any]]:
    if isinstance(nest, Mapping):
        return list(nest.items())
    if isinstance(nest, list | tuple):
        return list(enumerate(nest))
    return [(name, getattr(nest, name)) for name in getattr(type(nest), "__dataclass_fields__", ())]


def device_of(value: Any) -> str:
    """Return where an array lives, in torch's words: "cpu", "cuda:0" or "mps:0"."""
    if is_tensor(value):
        return str(value.device)
    if is_instance(value, "cupy", "ndarray"):
        return f"cuda:{value.device.id}"
    if is_instance(value, "jax", "Array"):
        return str(next(iter(value.devices())).platform)
    return "cpu"
