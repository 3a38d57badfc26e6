"""This module packs Python scalars, and lists of them, into arrays where that loses nothing."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from pytest_numgold.values import libraries
from pytest_numgold.values.converters import times
from pytest_numgold.values.converters.converter import Finder, Parts
from pytest_numgold.values.converters.tensors import bare_numbers
from pytest_numgold.values.dtypes import Array, dtype_name
from pytest_numgold.values.leaf import Exact, Leaf, object_leaf

# Up to this length, ints beside floats are a record such as (steps, loss) and stay apart.
LONGEST_RECORD = 16
_MOST_DIMENSIONS = 32  # that every NumPy allows
_EXACT_IN_FLOAT64 = 2**53
_INTEGER_RANGES = {"int64": (-(2**63), 2**63 - 1), "uint64": (0, 2**64 - 1)}
_PYTHON_KINDS = (bool, int, float, complex, str, bytes, type(None))
_SCALARS = (*_PYTHON_KINDS, np.generic)


def scalar_leaf(value: object) -> Leaf | None:
    """Return a Python scalar as an array of no dimensions, and None for any other value."""
    if isinstance(value, bytearray):
        value = bytes(value)
    if not isinstance(value, _PYTHON_KINDS):
        return None
    cls: type = type(value)
    leaf = _pack_python([value], {_python_kind(cls)})
    return leaf and Leaf(leaf.array.reshape(()), leaf.dtype)


class Packer:
    """A packer joins the items of a list into arrays. Each method gives None where it can't."""

    def __init__(self, find: Finder, stays_apart: Callable[[object], bool] | None = None) -> None:
        """Convert scalars by `find`, and leave apart those of which `stays_apart` is true."""
        self.find = find
        self._stays_apart = stays_apart

    def pack(self, items: Sequence[Any], max_depth: int) -> Leaf | None:
        """Return a rectangular nest of like scalars as one array."""
        shape = [len(items)]
        first_rows = {id(items)}  # to notice a list that holds itself
        while items and set(map(type, items)) <= {list, tuple}:
            lengths = set(map(len, items))
            is_too_deep = len(shape) >= min(max_depth, _MOST_DIMENSIONS)
            if len(lengths) > 1 or is_too_deep or id(items[0]) in first_rows:
                return None
            shape.append(lengths.pop())
            first_rows.add(id(items[0]))
            items = list(chain.from_iterable(items))
        leaf = self._pack_flat(items)
        if leaf:
            leaf.data = leaf.array.reshape(shape)
        return leaf

    def masked_series(self, items: Sequence[Any]) -> Array | None:
        """Return a long list of numbers with None for its gaps as a masked array."""
        if len(items) <= LONGEST_RECORD:
            return None
        mask = [item is None for item in items]
        if not any(mask):
            return None
        present = self._pack_flat([item for item in items if item is not None])
        if present is None or present.array.dtype.kind == "O":
            return None
        data = np.zeros(len(items), present.array.dtype)
        data[~np.array(mask)] = present.array
        series: Array = np.ma.masked_array(data, mask)
        return series

    def stack(self, items: Sequence[Any]) -> Parts | None:
        """Return scalars with equal labels, such as times in one zone, as lists under those."""
        rows = {self.find(cls) for cls in set(map(type, items)) - {type(None)}}
        row = rows.pop() if len(rows) == 1 else None
        if row is None or not row.stacks:
            return None
        nests = [item if item is None else row.convert(item) for item in items]
        present = [nest for nest in nests if nest is not None]
        if not all(isinstance(nest, dict) for nest in present):
            return None
        stacked = Parts()
        for name, first in present[0].items():
            if isinstance(first, Exact):
                fits = all(nest[name] == first for nest in present)
                stacked[name] = first
            else:
                fits = not any(getattr(nest[name], "shape", ()) for nest in present)
                stacked[name] = [nest and nest[name] for nest in nests]
            if not fits:
                return None
        return stacked

    def _pack_flat(self, items: Sequence[Any]) -> Leaf | None:
        classes = set(map(type, items))
        others = {cls for cls in classes if cls.__module__ not in ("builtins", "numpy")}
        if (
            others
            and self._stays_apart
            and any(self._stays_apart(x) for x in items if type(x) in others)
        ):
            return None
        if any(map(self.find, classes)):
            scalars = self._converted_scalars(items)
            if scalars is None:
                return None
            items = scalars
            classes = set(map(type, scalars))
        kinds = set(map(_python_kind, classes))
        return _pack_python(items, kinds) or self._pack_zero_dimensional(items)

    def _converted_scalars(self, items: Sequence[Any]) -> list[Any] | None:
        """Convert each item, and give up as soon as one stands for more than a scalar."""
        scalars = []
        for item in items:
            row = self.find(item.__class__)
            # An array is converted later, when its device is noted.
            if row and getattr(item, "shape", ()) == () and not hasattr(item, "__dlpack__"):
                item = row.convert(item)
                if self.find(item.__class__) or not isinstance(item, _SCALARS):
                    return None
            scalars.append(item)
        return scalars

    def _pack_zero_dimensional(self, items: Sequence[Any]) -> Leaf | None:
        """Pack NumPy scalars or 0-d arrays of one dtype, such as the losses of a training run."""
        # A long series may start from a plain 0.
        plain = (int, float) if len(items) > LONGEST_RECORD else ()
        typed = [item for item in items if type(item) not in plain]
        if any(getattr(item, "shape", None) != () or np.ma.isMaskedArray(item) for item in typed):
            return None
        arrays: list[Any] = [
            x if isinstance(x, (np.generic, *plain)) else self._numbers(x) for x in items
        ]
        if any(getattr(x, "shape", None) != () for x in arrays if type(x) not in plain):
            return None
        dtypes = {array.dtype for array in arrays if type(array) not in plain}
        numbers = [item for item in items if type(item) in plain]
        if len(dtypes) > 1 and not numbers:
            return self._of_mixed_dtypes(arrays)
        dtype = dtypes.pop() if len(dtypes) == 1 else None
        if dtype is None or dtype.kind in "OSUT" or issubclass(dtype.type, np.void):
            return None
        if numbers and not (dtype.kind == "f" and all(x in (0, 1, -1) for x in numbers)):
            return None
        device = libraries.device_of(typed[0])
        return Leaf(np.array(arrays, dtype), dtype_name(dtype), device)

    def _of_mixed_dtypes(self, scalars: list[Any]) -> Leaf | None:
        """Pack times that differ only in their units."""
        if {scalar.dtype.kind for scalar in scalars} not in ({"M"}, {"m"}):
            return None
        together = times.in_one_array(scalars)
        return None if together is None else Leaf(together, dtype_name(together.dtype))

    def _numbers(self, item: Any) -> Any:
        row = self.find(type(item))
        return row.convert(item) if row else bare_numbers(item)


def _pack_python(items: Sequence[Any], kinds: set[type]) -> Leaf | None:
    if kinds == {int}:
        return _pack_integers(items)
    if kinds == {type(None)}:
        return object_leaf(items, "none")
    if kinds == {bytes}:
        return object_leaf([bytes(item) for item in items], "bytes")
    if kinds and kinds <= {str, type(None)}:
        return object_leaf([item if item is None else str.__str__(item) for item in items], "str")
    if kinds in (set(), {bool}, {float}, {complex}) or _is_mixed_series(items, kinds):
        array = np.array(items)
        return Leaf(array, dtype_name(array.dtype))
    return None


@lru_cache(maxsize=1024)
def _python_kind(cls: type) -> type:
    return next((kind for kind in _PYTHON_KINDS if issubclass(cls, kind)), cls)


def _is_mixed_series(items: Sequence[Any], kinds: set[type]) -> bool:
    return (
        len(items) > LONGEST_RECORD
        and kinds <= {int, float, complex}
        and all(abs(item) <= _EXACT_IN_FLOAT64 for item in items if isinstance(item, int))
    )


def _pack_integers(items: Sequence[int]) -> Leaf:
    low, high = min(items), max(items)
    for name, (least, most) in _INTEGER_RANGES.items():
        if least <= low and high <= most:
            return Leaf(np.array(items, name), name)
    return object_leaf([int(item) for item in items], "bigint")
