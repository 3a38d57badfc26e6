"""This module reads the numbers of a value that no test has asked to store, without any effect.

No iterator is consumed, no lazy value is computed, and no property or `__getitem__` is called.
"""

import array
import dataclasses
import gc
import inspect
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.values import converters, keys, libraries
from pytest_numgold.values.attributes import class_of, is_native, is_private
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Leaf, Leaves, Points, object_leaf
from pytest_numgold.values.packing import LONGEST_RECORD
from pytest_numgold.values.walk import MARKS, Walk

MOST_PARTS = 2000  # of one value, so that a large graph of objects doesn't slow every call
_MOST_ENTRIES_APART = 50  # of a dict. One of options has fewer, and its keys are worth naming
_DEEPEST_TABLE = 3  # a graph with parallel edges has that many dicts below its own
# This stands for an attribute that holds None, so that the loss of its numbers shows.
NOTHING = object_leaf(None, "none")

_NUMBERS = (int, float, complex, np.number, np.bool_)
_SCALARS = (*_NUMBERS, np.generic, str, bytes, type(None))
_ENTRIES = (*_NUMBERS, str, type(None))
_INERT = (*_SCALARS, np.ndarray, dict, list, tuple, Points, *MARKS)
_NO_DATA = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)
_LIKE_LISTS: tuple[type, ...] = (deque, type({}.keys()), type({}.values()), type({}.items()))
_WITHOUT_NUMBERS = ("_pytest", "_thread", "logging", "pathlib", "re", "threading", "typing")
_TEXT = ("str", "bytes", "none")
_FLAGS = {flag: Leaf(np.array(flag), "bool") for flag in (False, True)}


class Reading(NamedTuple):
    """A reading holds what could be read of one value, and says what couldn't."""

    leaves: Leaves  # An attribute's path has a dot, as in `[0].area`
    unreadable: set[str]  # the types that were passed over
    is_cut: bool


def read_passively(value: object) -> Reading:
    """Read the numbers that a test can see of a value. One without any number has no leaves."""
    walk = _PassiveWalk()
    walk.visit(value, "", "cpu")
    has_numbers = any(leaf.dtype not in _TEXT for leaf in walk.leaves.values())
    return Reading(walk.leaves if has_numbers else {}, walk.unreadable, walk.room < 0)


def read_internals(value: object) -> Reading:
    """Read all that can be read of a value, with its text and its private attributes."""
    walk = _PassiveWalk(sees_all=True)
    walk.visit(value, "", "cpu")
    return Reading(walk.leaves, walk.unreadable, walk.room < 0)


class _PassiveWalk(Walk):
    """This walk passes over each part that it can't read without running its code."""

    def __init__(self, *, modules: bool = False, sees_all: bool = False) -> None:
        super().__init__(modules=modules)
        self.unreadable: set[str] = set()
        self.room = MOST_PARTS
        self._sees_all = sees_all
        self._held: dict[int, object] = {}  # the dicts and objects that some attribute has had

    def visit(self, value: Any, path: str, device: str) -> None:
        self.room -= 1
        if self.room < 0 or id(value) in self.ancestors:
            return
        try:
            # Most parts are floats or names, which take a third of the time this way.
            if type(value) in (float, np.float64) and path not in self.leaves:
                self.leaves[path] = Leaf(np.array(value), "float64")
            elif type(value) is not str or self.in_structure or self._sees_all:
                super().visit(value, path, device)
        except Exception:  # noqa: BLE001
            self.unreadable.add(libraries.type_name(value))

    def _dispatch(self, value: Any, path: str, device: str) -> None:
        # By its type alone, since a proxy may load its target to answer `isinstance`.
        cls: type = type(value)
        if cls in (list, tuple):
            self._sequence(value, path, device)
        elif cls in converters.PLAIN_TYPES or cls in MARKS:
            super()._dispatch(value, path, device)
        elif issubclass(cls, _NO_DATA):
            if self._sees_all and cls is FunctionType:
                self.visit(_enclosed(value), f"{path}.<closure>", device)
            elif self._sees_all and issubclass(cls, type):  # as in a list of all the solvers
                self._exact_string(value.__name__, path)
        elif issubclass(cls, np.memmap):
            self.unreadable.add(libraries.type_name(value))
        elif (plain := _as_plain(value)) is not value:
            self._dispatch(plain, path, device)
            self._other_attributes(value, path, plain if type(plain) is dict else {})
        elif row := converters.find(class_of(value)):
            if row.is_lazy(value):
                self.unreadable.add(libraries.type_name(value))
            elif libraries.is_tensor(value):
                self._tensor(value, path)
            else:
                super()._dispatch(value, path, device)
        elif _is_inert(value):
            super()._dispatch(value, path, device)
        elif attributes := self._attributes_of(value):
            for name, item in attributes.items():
                self._attribute(item, f"{path}.{name}")
        elif not (_is_function(cls) or (self._sees_all and _is_without_state(cls))):
            self.unreadable.add(libraries.type_name(value))

    def _tensor(self, tensor: Any, path: str) -> None:
        super()._dispatch(_own_view(tensor), path, "cpu")
        if tensor.is_floating_point() or tensor.is_complex():
            self.leaves[f"{path}.requires_grad"] = _FLAGS[tensor.requires_grad]
        if tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad):
            if tensor.grad is None:
                self.leaves[f"{path}.grad"] = NOTHING
            else:
                super()._dispatch(_own_view(tensor.grad), f"{path}.grad", "cpu")

    def _attributes_of(self, value: object) -> dict[str, Any]:
        """Return the attributes that a test can see, in the order of their names."""
        cls: type = type(value)
        if _is_tool(cls):
            return {}
        stored = libraries.stored_attributes(value)
        if _is_module(cls):  # it shows these as attributes, and its other dicts hold hooks
            members = {**stored["_parameters"], **stored["_buffers"], **stored["_modules"]}
            stored = {x: y for x, y in stored.items() if not _is_torchs_own(x)} | members
        if self._sees_all:
            return dict(sorted(stored.items()))
        return {
            x: y for x, y in sorted(stored.items()) if not is_private(x) or _is_shown(cls, x, y)
        }

    def _attribute(self, item: Any, path: str) -> None:
        if item is None:
            self.leaves[path] = NOTHING
        elif type(item) in (float, int, bool, str):
            self.visit(item, path, "cpu")
        elif id(item) not in self._held:
            # A view or a parent would give the same numbers again, as those of a graph do.
            if type(item) is dict or not (_is_inert(item) or converters.find(class_of(item))):
                self._held[id(item)] = item
            self.visit(item, path, "cpu")

    def _other_attributes(self, value: Any, path: str, fields: Mapping[Any, Any]) -> None:
        for name, item in self._attributes_of(value).items():
            if name not in fields and (self._sees_all or not is_private(name)):
                self._attribute(item, f"{path}.{name}")

    def _mapping(self, mapping: Mapping[Any, Any], path: str, device: str) -> None:
        """Keep a large nest of scalars, such as the edges of a graph, in a single array."""
        if libraries.is_tensor(next(iter(mapping), None)):  # as in the state of an optimiser
            mapping = dict(enumerate(mapping.values()))
        entries: dict[str, Any] = {}
        if _gather_scalars(mapping, "", entries) and len(entries) > _MOST_ENTRIES_APART:
            self._table(entries, path)
        elif not mapping and path[-2:-1].isdecimal():
            # Its key is the number, as for an edge without a weight.
            self.leaves[path] = Leaf(np.zeros(0), "float64")
        else:
            super()._mapping(mapping, path, device)

    def _table(self, entries: dict[str, Any], path: str) -> None:
        steps = sorted(entries)
        numbers = [entries[x] for x in steps if issubclass(type(entries[x]), _NUMBERS)]
        if self._sees_all:
            steps = [f"{x}{entries[x]}" if type(entries[x]) is str else x for x in steps]
        elif not (numbers or any(step[-2].isdecimal() for step in steps)):
            return  # it is all text
        self.leaves[f"{path}<keys>"] = object_leaf(steps, "str")
        self._array(np.array(numbers), f"{path}<values>", "cpu")

    def _array(self, array: Array, path: str, device: str) -> None:
        """Pass over a column of text at once, since `add` would drop it after all the work."""
        drops_text = array.dtype.kind == "O" and not (self.in_structure or self._sees_all)
        if not (drops_text and type(array) is np.ndarray and _is_text(array)):
            super()._array(array, path, device)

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
        if leaf.dtype not in _TEXT or self.in_structure or self._sees_all:
            super().add(path, leaf)


def _own_view(tensor: Any) -> Any:
    """Return a tensor to read. One that NumPy has seen can never be resized, so that is a copy."""
    return tensor.detach().clone() if tensor.is_cpu else tensor.detach()


def _gather_scalars(mapping: Mapping[Any, Any], path: str, entries: dict[str, Any]) -> bool:
    """Add the scalars of nested dicts by their paths, and tell whether they hold nothing else."""
    if not mapping:
        entries[path] = None
    for key, item in mapping.items():
        step = repr(key) if type(key) in (int, str) else keys.step_text(key, path)
        if type(item) is not dict:
            if not issubclass(type(item), _ENTRIES):
                return False
            entries[f"{path}[{step}]"] = item
        elif path.count("][") > _DEEPEST_TABLE or not _gather_scalars(
            item, f"{path}[{step}]", entries
        ):
            return False
    return True


def _as_plain(value: Any) -> Any:
    """Return what a number or a container of Python's holds, without calling a subclass's methods.

    Any other value is returned as it is.
    """
    cls: type = type(value)
    if cls is Decimal:
        return float(value)
    if cls is Fraction:
        return {"numerator": value.numerator, "denominator": value.denominator}
    if cls is array.array:
        return np.array(value)
    if cls in _LIKE_LISTS:
        return list(value)
    if cls in (range, slice):
        return value.start, value.stop, value.step
    if cls is MappingProxyType:
        return gc.get_referents(value)[0]
    if cls is partial:
        return value.args, value.keywords
    if cls.__module__.partition(".")[0] == "numpy" or converters.find(cls):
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


def _is_inert(value: Any) -> bool:
    """Tell whether the walk of goldens reads a value without running the project's code."""
    cls: type = type(value)
    if cls in (set, frozenset):
        return _are_scalars(list(value))
    return issubclass(cls, _INERT)


@lru_cache(maxsize=1024)
def _is_module(cls: type) -> bool:
    return any(x.__module__ == "torch.nn.modules.module" for x in cls.__mro__)


def _are_scalars(items: Sequence[Any]) -> bool:
    """Tell whether the items are scalars, or rows of them."""
    if set(map(type, items)) <= {list, tuple}:
        items = list(chain.from_iterable(items))
    return _are_all(items, _SCALARS)


def _is_text(array: Array) -> bool:
    return array.size > 0 and set(map(type, array.flat)) <= {str, type(None)}


def _are_all(items: Sequence[Any], classes: tuple[type, ...]) -> bool:
    return all(issubclass(cls, classes) for cls in set(map(type, items)))


@lru_cache(maxsize=1024)
def _is_tool(cls: type) -> bool:
    """Tell whether a class is one like a mock or a logger, whose numbers are no result."""
    unittest = sys.modules.get("unittest")
    if dataclasses.is_dataclass(cls) or (unittest and issubclass(cls, unittest.TestCase)):
        return cls.__module__.startswith("_pytest.")
    if cls.__module__ in ("collections", "statistics"):
        return False
    return libraries.is_standard(cls) or cls.__module__ == "pytest_numgold.capture.printed"


def _is_shown(cls: type, private_name: str, item: object) -> bool:
    """Tell whether a class shows a private attribute: through a property, or as its items."""
    if _is_property(cls, private_name[1:]):
        return True
    is_bookkeeping = "cache" in private_name or issubclass(type(item), _SCALARS)
    return _is_container(cls) and not is_bookkeeping


@lru_cache(maxsize=4096)
def _is_property(cls: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(cls, name, None), property)


@lru_cache(maxsize=1024)
def _is_container(cls: type) -> bool:
    return all(hasattr(cls, name) for name in ("__getitem__", "__iter__", "__len__"))


def _is_torchs_own(name: str) -> bool:
    return name in ("_parameters", "_buffers", "_modules") or "hook" in name or "persistent" in name


def _enclosed(function: FunctionType) -> list[object]:
    """Return what a function that another has made holds of that one's variables."""
    if "<locals>" not in function.__qualname__:
        return []
    return [function.__defaults__, *(cell.cell_contents for cell in function.__closure__ or ())]


def _is_function(cls: type) -> bool:
    """Tell a compiled function, such as one of NumPy's, which is no value to miss."""
    return is_native(cls) and any("__call__" in vars(x) for x in cls.__mro__)


def _is_without_state(cls: type) -> bool:
    """Tell whether an object that has no attribute to read has no other numbers either."""
    if _is_tool(cls):
        return cls.__module__.partition(".")[0] in _WITHOUT_NUMBERS
    return not is_native(cls)
