"""This module reads the numbers of a value that no test has asked to store, without any effect.

No iterator is consumed, no lazy value is computed, and no property or `__getitem__` is called.
"""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.values import converters, libraries
from pytest_numgold.values.dtypes import OBJECT_DTYPES
from pytest_numgold.values.leaf import Leaf, Leaves, Points
from pytest_numgold.values.packing import LONGEST_RECORD
from pytest_numgold.values.walk import MARKS, Walk

MOST_PARTS = 2000  # of one value, so that a large graph of objects doesn't slow every call

_SCALARS = (int, float, complex, np.generic, str, bytes, type(None))
_INERT = (*_SCALARS, np.ndarray, dict, list, tuple, Points, *MARKS)
_NO_DATA = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)


class Reading(NamedTuple):
    """A reading holds what could be read of one value, and says what couldn't."""

    leaves: Leaves  # empty if it holds no number. An attribute's path has a dot, as in `[0].area`
    unreadable: set[str]  # the types that were passed over
    is_cut: bool


def read_passively(value: object) -> Reading:
    """Read the numbers of a value, and of its public attributes."""
    walk = _PassiveWalk()
    walk.visit(value, "", "cpu")
    has_numbers = any(leaf.dtype not in OBJECT_DTYPES for leaf in walk.leaves.values())
    return Reading(walk.leaves if has_numbers else {}, walk.unreadable, walk.room < 0)


class _PassiveWalk(Walk):
    """This walk passes over each part that it can't read without running its code."""

    def __init__(self, *, modules: bool = True) -> None:
        super().__init__(modules=modules)
        self.unreadable: set[str] = set()
        self.room = MOST_PARTS

    def visit(self, value: Any, path: str, device: str) -> None:
        self.room -= 1
        if self.room < 0 or id(value) in self.ancestors:
            return
        try:
            super().visit(value, path, device)
        except Exception:  # noqa: BLE001
            self.unreadable.add(libraries.type_name(value))

    def _dispatch(self, value: Any, path: str, device: str) -> None:
        # By its type alone, since a proxy may load its target to answer `isinstance`.
        cls: type = type(value)
        row = converters.find(cls)
        if issubclass(cls, _NO_DATA):
            return
        if issubclass(cls, np.memmap) or (row and row.is_lazy(value)):
            self.unreadable.add(libraries.type_name(value))
        elif row and libraries.is_tensor(value):
            # A tensor that NumPy has seen can never be resized.
            super()._dispatch(value.detach().clone(), path, device)
        elif not row and (plain := _as_plain(value)) is not value:
            super()._dispatch(plain, path, device)
            self._other_attributes(value, path, plain if type(plain) is dict else {})
        elif (
            row
            or issubclass(cls, _INERT)
            or _is_module(cls)
            or (cls in (set, frozenset) and _are_scalars(list(value)))
        ):
            super()._dispatch(value, path, device)
        elif attributes := _stored_attributes(value):
            for name, item in attributes.items():
                self.visit(item, f"{path}.{name}", device)
        else:
            self.unreadable.add(libraries.type_name(value))

    def _other_attributes(self, value: Any, path: str, fields: Mapping[Any, Any]) -> None:
        for name, item in _stored_attributes(value).items():
            if name not in fields:
                self.visit(item, f"{path}.{name}", "cpu")

    def _sequence(self, items: Sequence[Any], path: str, device: str) -> None:
        """Keep a short one apart, so that a time in (loss, seconds) hides no loss."""
        is_series = self.in_structure or (len(items) > LONGEST_RECORD and _are_scalars(items))
        if not (is_series and self._as_arrays(items, path, device)):
            for index, item in enumerate(items[: self.room + 1]):
                self.visit(item, f"{path}[{index}]", device)

    def _string(self, value: str, path: str) -> None:
        self._exact_string(value, path)

    def add(self, path: str, leaf: Leaf) -> None:
        """Add an array. Text counts only where it labels numbers."""
        if leaf.dtype not in ("str", "bytes", "none") or self.in_structure:
            super().add(path, leaf)


def _as_plain(value: Any) -> Any:
    """Return what a subclass of a built-in container holds, without calling its methods."""
    cls = type(value)
    if cls in converters.PLAIN_TYPES or cls in MARKS or cls.__module__.partition(".")[0] == "numpy":
        return value
    if issubclass(cls, dict):
        return dict(dict.items(value))
    if issubclass(cls, float):
        return float.__float__(value)
    if issubclass(cls, int):
        return int.__int__(value)
    if issubclass(cls, np.ndarray):
        base = next(x for x in cls.__mro__ if x.__module__.partition(".")[0] == "numpy")
        return np.ndarray.view(value, base)
    for container in (list, tuple, set, frozenset):
        if issubclass(cls, container) and cls is not container:
            items = container(container.__iter__(value))
            names = inspect.getattr_static(cls, "_fields", getattr(cls, "__match_args__", ()))
            if container is tuple and type(names) is tuple and len(names) == len(items):
                return dict(zip(names, items, strict=True))
            return items if container in (list, tuple) or _are_scalars(list(items)) else None
    return value


def _is_module(cls: type) -> bool:
    return any(x.__module__ == "torch.nn.modules.module" for x in cls.__mro__)


def _are_scalars(items: Sequence[Any]) -> bool:
    """Tell whether the items are scalars, or rows of them."""
    if set(map(type, items)) <= {list, tuple}:
        items = list(chain.from_iterable(items))
    return all(issubclass(cls, _SCALARS) for cls in set(map(type, items)))


def _stored_attributes(value: object) -> dict[str, Any]:
    """Return the public attributes, except of a tool such as a mock or a logger."""
    cls = type(value)
    is_record = dataclasses.is_dataclass(cls)
    return libraries.public_attributes(value) if is_record or not libraries.is_standard(cls) else {}
