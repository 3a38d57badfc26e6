"""Python scalars, and lists of them, as single arrays where that loses nothing."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from pytest_numgold.values import libraries
from pytest_numgold.values.dtypes import Array, dtype_name
from pytest_numgold.values.leaf import Leaf, object_leaf

# Up to this length, ints beside floats are a record such as (steps, loss) and stay apart.
_LONGEST_RECORD = 16
_EXACT_IN_FLOAT64 = 2**53
_PYTHON_KINDS = (bool, int, float, complex, str, bytes, type(None))


def scalar_leaf(value: object) -> Leaf | None:
    if isinstance(value, bytearray):
        value = bytes(value)
    if not isinstance(value, _PYTHON_KINDS):
        return None
    leaf = _pack_flat([value])
    return leaf and Leaf(leaf.array.reshape(()), leaf.dtype)


def pack(items: Sequence[Any], max_depth: int) -> Leaf | None:
    """A rectangular nest of like scalars as one array; None for anything else."""
    shape, first_rows = [len(items)], {id(items)}
    while items and set(map(type, items)) <= {list, tuple}:
        lengths = set(map(len, items))
        if len(lengths) > 1 or len(shape) >= min(max_depth, 32) or id(items[0]) in first_rows:
            return None
        shape.append(lengths.pop())
        first_rows.add(id(items[0]))
        items = list(chain.from_iterable(items))
    leaf = _pack_flat(items)
    return leaf and Leaf(leaf.array.reshape(shape), leaf.dtype, leaf.device)


def masked_series(items: Sequence[Any]) -> Array | None:
    """A long list of numbers with None for its gaps, as a masked array."""
    mask = [item is None for item in items] if len(items) > _LONGEST_RECORD else []
    present = _pack_flat([item for item in items if item is not None]) if any(mask) else None
    if present is None or present.array.dtype.kind == "O":
        return None
    data = np.zeros(len(items), present.array.dtype)
    data[~np.array(mask)] = present.array
    series: Array = np.ma.masked_array(data, mask)
    return series


def _pack_flat(items: Sequence[Any]) -> Leaf | None:
    kinds = {_python_kind(cls) for cls in set(map(type, items))}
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
    return _pack_zero_dimensional(items)


def _python_kind(cls: type) -> type:
    return next((kind for kind in _PYTHON_KINDS if issubclass(cls, kind)), cls)


def _is_mixed_series(items: Sequence[Any], kinds: set[type]) -> bool:
    return (
        len(items) > _LONGEST_RECORD
        and kinds <= {int, float, complex}
        and all(abs(item) <= _EXACT_IN_FLOAT64 for item in items if isinstance(item, int))
    )


def _pack_integers(items: Sequence[int]) -> Leaf:
    low, high = min(items), max(items)
    for name in ("int64", "uint64"):
        limits = np.iinfo(name)
        if limits.min <= low and high <= limits.max:
            return Leaf(np.array(items, name), name)
    return object_leaf([int(item) for item in items], "bigint")


def _pack_zero_dimensional(items: Sequence[Any]) -> Leaf | None:
    """NumPy scalars or 0-d arrays of one dtype, such as the losses of a training run."""
    # A long series may start from a plain 0.
    plain = (int, float) if len(items) > _LONGEST_RECORD else ()
    items = [libraries.as_numpy_time(item) for item in items]
    typed = [item for item in items if type(item) not in plain]
    if any(getattr(item, "shape", None) != () or np.ma.isMaskedArray(item) for item in typed):
        return None
    arrays = [x if isinstance(x, (np.generic, *plain)) else libraries.simplify(x) for x in items]
    dtypes = {getattr(array, "dtype", None) for array in arrays if type(array) not in plain}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if dtype is None or dtype.kind in "OSUT" or issubclass(dtype.type, np.void):
        return None
    numbers = [item for item in items if type(item) in plain]
    if numbers and not (dtype.kind == "f" and all(x in (0, 1, -1) for x in numbers)):
        return None
    return Leaf(np.array(arrays, dtype), dtype_name(dtype), libraries.device_of(typed[0]))
