"""Recognising other libraries' arrays. Imports none of those libraries."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np


def is_instance(value: object, module: str, *classes: str) -> bool:
    """A library that isn't loaded can't have made the value."""
    library = sys.modules.get(module)
    return library is not None and any(
        isinstance(value, getattr(library, name, ())) for name in classes
    )


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def is_standard(cls: type) -> bool:
    """Whether it, or what it derives from, is a tool of the standard library or of pytest."""
    homes = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return cls.__module__.partition(".")[0] in sys.stdlib_module_names or bool(
        homes & {"unittest", "_pytest"}
    )


def public_attributes(value: object, *, accessors: bool = False) -> dict[str, Any]:
    """Those that it stores. `accessors` adds each property `x` that stands for a stored `_x`,
    or else all properties, if it stores nothing in public, as a wrapper doesn't.
    """
    found = _stored_attributes(value)
    if accessors:
        cls, kinds = type(value), (property, GetSetDescriptorType)
        public = [x for x in dir(cls) if x[0] != "_" and isinstance(getattr(cls, x, 0), kinds)]
        backed = [name for name in public if f"_{name}" in found]
        for name in backed if backed or any(x[0] != "_" for x in found) else public:
            with suppress(AttributeError):
                found[name] = getattr(value, name)
    return {name: found[name] for name in sorted(found) if not name.startswith("_")}


def private_arrays(value: object) -> list[str]:
    """The names of the attributes that hold some, and that no property of that name shows."""
    return [
        name
        for name, item in _stored_attributes(value).items()
        if name[0] == "_" and not hasattr(type(value), name[1:]) and any(arrays_in(item))
    ]


def _stored_attributes(value: object) -> dict[str, Any]:
    slots = (x for cls in type(value).__mro__ for x in vars(cls).values())
    found: dict[str, Any] = {}
    for slot in (x for x in slots if isinstance(x, MemberDescriptorType)):
        with suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    return found


def arrays_in(
    value: Any, convert: Callable[[Any], Any] = lambda value: value
) -> Iterator[tuple[str, Any]]:
    """The tensors and arrays of a nest with their paths, passing over all else.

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
    """Where an array lives, in torch's words: "cpu", "cuda:0", "mps:0"."""
    if is_tensor(value):
        return str(value.device)
    if is_instance(value, "cupy", "ndarray"):
        return f"cuda:{value.device.id}"
    if is_instance(value, "jax", "Array"):
        return str(next(iter(value.devices())).platform)
    return "cpu"
