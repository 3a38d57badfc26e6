"""This module decides which attributes of an object are part of its value.

Every public attribute counts, and every private one that holds arrays or floats. The other private
ones are bookkeeping, such as a count of threads.
"""

import array
import ctypes
import dataclasses
import hashlib
import inspect
import io
import os
import types
import warnings
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.values import converters
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Points
from pytest_numgold.values.libraries import is_instance, is_standard, is_tensor, stored_attributes
from pytest_numgold.values.packing import LONGEST_RECORD

# Their objects stand for something outside the result, and hold addresses, ids and times.
_HANDLE_MODULES = frozenset(
    """
    _asyncio _contextvars _ctypes _io _queue _socket _ssl _thread _weakrefset asyncio concurrent
    contextvars ctypes http mmap multiprocessing queue selectors socket sqlite3 ssl subprocess
    tempfile threading weakref
    """.split()  # noqa: SIM905
)
# Any subclass of one of their classes is a handle too.
_HANDLE_FAMILIES = frozenset({"logging", "unittest", "_pytest"})
_RUNNING_CODE = (
    types.AsyncGeneratorType,
    types.CodeType,
    types.CoroutineType,
    types.FrameType,
    types.GeneratorType,
    types.TracebackType,
)
_IN_MEMORY = (io.BytesIO, io.StringIO)
_C_DATA = (ctypes.Array, ctypes.Structure, ctypes.c_double, ctypes.c_float)

_NUMBERS = (float, complex, np.inexact, Decimal, Fraction)
_NO_NUMBERS = (str, bytes, int, types.NoneType, np.generic, np.dtype)
_ARRAY_SIGNS = ("shape", "__array__", "__dlpack__")
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_BUILT_IN = (dict, np.ndarray, str, bytes, *_COLLECTIONS)
_ARRAY_FACTS = ("shape", "dtype", "ndim", "size", "device")
_UNREADABLE = object()  # the state of an extension type that gives no way to read it
_IMMUTABLE_TYPE = 1 << 8  # a flag that no class written in Python has
_DIGEST_LENGTH = 32  # hexadecimal digits, as in the digest of an array


class Position(NamedTuple):
    """This says where in a value an object lies."""

    ancestors: Collection[int]  # the ids of the parts that hold it, whose numbers count already
    is_private: bool  # it lies below a private attribute, so all of its own are private too


def class_of(value: object) -> type:
    """Return the true class, as a type that mypy lets a cache take."""
    return type(value)


def name_of(value: object) -> str | None:
    """Return the name by which a handle, a function or a class is known, and None for the rest."""
    cls = class_of(value)
    if _is_handle(cls):
        return f"a {cls.__name__}"
    if is_instance(value, "numpy.random", "RandomState") and value is np.random.mtrand._rand:
        return "NumPy's global generator"
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}"
    if not callable(value) or not isinstance(name := getattr(value, "__name__", None), str):
        return None
    # Libraries move their functions between modules, so only the last name is kept.
    if inspect.isclass(value):
        return f"class {name}"
    if inspect.isroutine(value) or is_native(cls) or hasattr(value, "__wrapped__"):
        return f"function {name}"
    return None


@lru_cache(maxsize=1024)
def _is_handle(cls: type) -> bool:
    if issubclass(cls, _IN_MEMORY + _C_DATA):
        return False
    homes = [base.__module__.partition(".")[0] for base in cls.__mro__]
    if homes[0] in _HANDLE_MODULES or not _HANDLE_FAMILIES.isdisjoint(homes):
        return True
    return issubclass(cls, (io.IOBase, *_RUNNING_CODE))


@lru_cache(maxsize=1024)
def is_native(cls: type) -> bool:
    """Tell whether a class may keep state in compiled code, where no attribute shows it."""
    return any(
        base.__flags__ & _IMMUTABLE_TYPE or inspect.isbuiltin(vars(base).get("__new__"))
        for base in cls.__mro__[:-1]
        if base.__module__ != "typing"
    )


def of_object(value: object, position: Position) -> dict[str, Any] | None:
    """Return the attributes that count of a plain object, or None if it can't be read."""
    if isinstance(value, _IN_MEMORY):
        return {"value": value.getvalue()}
    stored = stored_attributes(value)
    is_wrapper = all(map(is_private, stored))
    names = _properties(class_of(value)) if is_wrapper else _accessors(value, stored)
    shown = _read(value, [*names, *_native_fields(class_of(value))])
    if is_instance(value, "torch.nn", "Module"):
        shown |= _members_of_module(value)
    counted = _counted(value, shown, shown.values(), position)
    if is_native(class_of(value)) and not _Search(position).finds_numbers(counted):
        state = _pickled_state(value)
        if state is _UNREADABLE:
            return counted or None
        if not counted or _Search(position).finds_numbers(state):
            counted["_state"] = state
    return counted


def captured_by(function: object, position: Position) -> dict[str, Any]:
    """Return what a closure or a bound method holds, as far as it counts as a private attribute."""
    return {
        f"_{name}": item
        for name, item in _captured(function).items()
        if _Search(position).finds_numbers(item)
    }


def _captured(function: object) -> dict[str, Any]:
    if type(function) is types.MethodType:
        return {"self": function.__self__}
    if type(function) is not types.FunctionType or "<locals>" not in function.__qualname__:
        return {}
    captured: dict[str, Any] = {"defaults": function.__defaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            captured[name] = cell.cell_contents
    return captured


def may_have_attributes(container: object) -> bool:
    """Tell whether the attributes of a container are more than the way in which it works."""
    cls = class_of(container)
    if dataclasses.is_dataclass(cls) or cls is OrderedDict:
        return True
    if isinstance(container, Points | os.PathLike):
        return False
    return cls.__module__.partition(".")[0] != "numpy" and not is_standard(cls)


def would_be_lost(scalar: object) -> bool:
    """Tell whether a scalar has attributes, which it would lose in an array."""
    if is_tensor(scalar):
        return bool(vars(scalar))
    return not converters.find(class_of(scalar)) and bool(stored_attributes(scalar))


def beside(value: object, fields: Mapping[Any, Any], position: Position) -> dict[str, Any]:
    """Return the attributes that count of an object that also has fields or items."""
    if not (stored := stored_attributes(value)):
        return {}
    shown = _read(value, _accessors(value, stored))
    is_masked = is_instance(value, "numpy.ma", "MaskedArray")
    others = {}
    for name, item in _counted(value, shown, shown.values(), position).items():
        if is_masked and hasattr(np.ma.MaskedArray, name.lstrip("_")):
            continue  # NumPy's own, such as the mask
        if name not in fields:
            others[name] = item
        elif isinstance(value, Mapping) and item is not fields[name]:
            others[f"@{name}"] = item
    is_view = isinstance(value, Mapping | Sequence | Set) and not isinstance(value, _BUILT_IN)
    if is_view and not dataclasses.is_dataclass(value):
        # It keeps its items somewhere, or shows a part of something larger.
        return {x: y for x, y in others.items() if not is_private(x) and not _holds_items(y, value)}
    return others


def _holds_items(attribute: object, container: Any) -> bool:
    """Tell whether an attribute is the dict or the list in which a container keeps its items."""
    if not isinstance(attribute, dict | list | tuple):
        return False
    items = attribute.values() if isinstance(attribute, dict) else attribute
    is_keyed = isinstance(attribute, dict) and isinstance(container, Mapping)
    own = list(container.values() if is_keyed else container)
    return set(map(id, items)) == set(map(id, own))


def beside_numbers(value: object, numbers: Array, position: Position) -> dict[str, Any]:
    """Return the attributes that count of an object that gives its numbers as an array."""
    if not (stored := stored_attributes(value)):
        return {}
    shown = _read(value, _accessors(value, stored))
    counted = _counted(value, shown, [numbers, *shown.values()], position)
    return {
        name: item
        for name, item in counted.items()
        if name not in _ARRAY_FACTS and not _are_equal(item, numbers)
    }


def _counted(
    value: object, shown: dict[str, Any], known: Collection[Any], position: Position
) -> dict[str, Any]:
    counted = {}
    # They are read after the properties, which may fill a cache, so that a second walk agrees.
    for name, item in (stored_attributes(value) | shown).items():
        # Nothing is lost with None, since the attribute is a new part as soon as it is set.
        if item is None:
            continue
        is_public = not (position.is_private or is_private(name))
        if is_public or _Search(position, known).finds_numbers(item):
            counted[name] = item
    return counted


def is_private(name: str) -> bool:
    """Tell whether an attribute of this name is private."""
    return name.startswith("_")


@lru_cache(maxsize=1024)
def _properties(cls: type) -> list[str]:
    names = (name for name in dir(cls) if not is_private(name))
    return [name for name in names if isinstance(inspect.getattr_static(cls, name, 0), property)]


def _accessors(value: object, stored: Collection[str]) -> list[str]:
    """Return each property `x` that stands for a stored `_x`. Its name outlasts a release."""
    return [name for name in _properties(class_of(value)) if f"_{name}" in stored]


@lru_cache(maxsize=1024)
def _native_fields(cls: type) -> list[str]:
    """Return the public attributes that an extension type keeps in compiled code."""
    fields = []
    for name in (name for name in dir(cls) if not is_private(name)):
        member = inspect.getattr_static(cls, name, None)
        is_compiled = isinstance(member, property) and inspect.isbuiltin(member.fget)
        if is_compiled or inspect.isgetsetdescriptor(member):
            fields.append(name)
    return fields


@contextmanager
def _quietly() -> Iterator[None]:
    """Let code that the test never called neither warn nor raise."""
    with warnings.catch_warnings(), suppress(Exception):
        warnings.simplefilter("ignore")
        yield


def _read(value: object, names: Collection[str]) -> dict[str, Any]:
    """Return the properties that have a value. What they are computed from counts in any case."""
    shown = {}
    for name in names:
        with _quietly():
            item = getattr(value, name)
            # A property such as `inverse` gives another object of the class, without end.
            if type(item) is not class_of(value) or item is stored_attributes(value).get(
                f"_{name}"
            ):
                shown[name] = item
    return shown


def _members_of_module(module: Any) -> dict[str, Any]:
    """Return what torch shows as attributes of a module, and keeps in private dicts."""
    return {**module._parameters, **module._buffers, **module._modules}


def _pickled_state(value: object) -> Any:
    """Return what an extension type hands to pickle. Nothing is pickled."""
    with _quietly():
        reduced = value.__reduce_ex__(2)
        return reduced if isinstance(reduced, str) else list(reduced[:3])
    return None if is_standard(class_of(value)) else _UNREADABLE


class _Search:
    """A search looks through one attribute for an array or a float that isn't known yet."""

    def __init__(self, position: Position, known: Collection[Any] = ()) -> None:
        self._known_arrays = [item for item in known if isinstance(item, np.ndarray)]
        self._seen = {*position.ancestors, *map(id, known)}
        self._alive: list[Any] = []  # so that no other object gets an id of `_seen`

    def finds_numbers(self, start: Any) -> bool:
        pending = [start]
        while pending:
            part = pending.pop()
            if id(part) in self._seen:
                continue
            self._seen.add(id(part))
            self._alive.append(part)
            if part is _UNREADABLE or isinstance(part, _NUMBERS):
                return True
            if isinstance(part, _NO_NUMBERS) or _is_generator(part):
                continue
            if name_of(part):
                pending += _captured(part).values()
            elif isinstance(part, np.ndarray):
                if part.size and not any(_are_equal(part, x) for x in self._known_arrays):
                    return True
            elif _is_array_like(part):
                return True
            else:
                pending += _parts_of(part)
        return False


def _is_generator(value: object) -> bool:
    """Tell whether it draws random numbers. Its state is an array, but no result."""
    numpys = ("Generator", "RandomState", "BitGenerator", "SeedSequence")
    return is_instance(value, "numpy.random", *numpys) or is_instance(value, "random", "Random")


def _is_array_like(value: object) -> bool:
    cls = class_of(value)
    if isinstance(value, list | tuple):
        # A short tuple of integers is a shape or a version.
        fewest = 1 if isinstance(value, list) else LONGEST_RECORD + 1
        return len(value) >= fewest and all(isinstance(x, int | np.integer) for x in value)
    if issubclass(cls, (array.array, *_C_DATA)) or converters.registered(cls):
        return True
    return any(hasattr(cls, name) for name in _ARRAY_SIGNS)


def _parts_of(value: object) -> list[Any]:
    parts = list(stored_attributes(value).values())
    if isinstance(value, dict | types.MappingProxyType):
        parts += [*value, *value.values()]
    elif isinstance(value, _COLLECTIONS):
        parts += value
    elif is_native(class_of(value)):
        fields = _read(value, _native_fields(class_of(value)))
        state = _pickled_state(value)
        parts += fields.values()
        if state is not _UNREADABLE or not parts:
            parts.append(state)
    return parts


def _are_equal(item: object, known: Array) -> bool:
    """Tell whether an attribute is a known array again, or a copy of it."""
    if type(item) is not np.ndarray or (item.dtype, item.shape) != (known.dtype, known.shape):
        return False
    return np.array_equal(item, known, equal_nan=item.dtype.kind in "fc")


def digests_of(texts: Array) -> Array:
    """Return what is stored in place of strings or bytes that may be secrets."""
    return np.array(list(map(_digest_of, texts.ravel().tolist())), object).reshape(texts.shape)


def _digest_of(text: str | bytes | None) -> str | None:
    if text is None:
        return None
    content = text if isinstance(text, bytes) else text.encode("utf-8", "surrogatepass")
    kind = "bytes" if isinstance(text, bytes) else "text"
    return f"{kind} with SHA-256 {hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]}"
