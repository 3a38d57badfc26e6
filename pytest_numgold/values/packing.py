"""Python scalars, and lists of them, as single arrays where that loses nothing."""

from collections.abc import Callable, Sequence
from datetime import date, timedelta
from itertools import chain
from typing import Any

import numpy as np

from pytest_numgold.values import converters, libraries
from pytest_numgold.values.converters import format_1, times
from pytest_numgold.values.converters.converter import Bare, Converter, Parts
from pytest_numgold.values.converters.tensors import bare_numbers
from pytest_numgold.values.dtypes import Array, dtype_name
from pytest_numgold.values.leaf import Exact, Leaf, object_leaf

# Up to this length, ints beside floats are a record such as (steps, loss) and stay apart.
LONGEST_RECORD = 16
_EXACT_IN_FLOAT64 = 2**53
_PYTHON_KINDS = (bool, int, float, complex, str, bytes, type(None))
_SCALARS = (*_PYTHON_KINDS, np.generic)


def scalar_leaf(value: object) -> Leaf | None:
    if isinstance(value, bytearray):
        value = bytes(value)
    if not isinstance(value, _PYTHON_KINDS):
        return None
    leaf = _pack_python([value], {_python_kind(type(value))})
    return leaf and Leaf(leaf.array.reshape(()), leaf.dtype)


def pack(items: Sequence[Any], max_depth: int, as_format_1: bool) -> Leaf | None:
    """A rectangular nest of like scalars as one array; None for anything else."""
    shape, first_rows = [len(items)], {id(items)}
    while items and set(map(type, items)) <= {list, tuple}:
        lengths = set(map(len, items))
        if len(lengths) > 1 or len(shape) >= min(max_depth, 32) or id(items[0]) in first_rows:
            return None
        shape.append(lengths.pop())
        first_rows.add(id(items[0]))
        items = list(chain.from_iterable(items))
    leaf = _pack_flat(items, as_format_1)
    if leaf:
        leaf.array = leaf.array.reshape(shape)
    return leaf


def masked_series(items: Sequence[Any], as_format_1: bool) -> Array | Bare | None:
    """A long list of numbers with None for its gaps, as a masked array."""
    mask = [item is None for item in items] if len(items) > LONGEST_RECORD else []
    if not any(mask):
        return None
    present = _pack_flat([item for item in items if item is not None], as_format_1)
    if present is None or present.array.dtype.kind == "O":
        return None
    data = np.zeros(len(items), present.array.dtype)
    data[~np.array(mask)] = present.array
    series: Array = np.ma.masked_array(data, mask)
    return Bare(series, present.bare_type) if present.bare_type else series


def stack(items: Sequence[Any]) -> dict[str, Any] | None:
    """Scalars with equal labels, such as times in one zone, as lists under one set of labels."""
    rows = {converters.find(cls) for cls in set(map(type, items)) - {type(None)}}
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


def _pack_flat(items: Sequence[Any], as_format_1: bool) -> Leaf | None:
    classes = set(map(type, items))
    if not as_format_1 and any(map(converters.find, classes)):
        scalars = _converted_scalars(items)
        if scalars is None:
            return None
        items, classes = scalars, set(map(type, scalars))
    kinds = set(map(_python_kind, classes))
    return _pack_python(items, kinds) or _pack_zero_dimensional(items, as_format_1)


def _converted_scalars(items: Sequence[Any]) -> list[Any] | None:
    """None as soon as one item stands for more than a scalar."""
    scalars = []
    for item in items:
        row = converters.find(item.__class__)
        # An array is converted later, when its device is noted.
        if row and getattr(item, "shape", ()) == () and not hasattr(item, "__dlpack__"):
            item = row.convert(item)
            if converters.find(item.__class__) or not isinstance(item, _SCALARS):
                return None
        scalars.append(item)
    return scalars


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
    for name in ("int64", "uint64"):
        limits = np.iinfo(name)
        if limits.min <= low and high <= limits.max:
            return Leaf(np.array(items, name), name)
    return object_leaf([int(item) for item in items], "bigint")


def _pack_zero_dimensional(items: Sequence[Any], as_format_1: bool) -> Leaf | None:
    """NumPy scalars or 0-d arrays of one dtype, such as the losses of a training run."""
    # A long series may start from a plain 0.
    plain = (int, float) if len(items) > LONGEST_RECORD else ()
    if as_format_1:
        items = [times.as_numpy_time(x) if isinstance(x, date | timedelta) else x for x in items]
    typed = [item for item in items if type(item) not in plain]
    if any(getattr(item, "shape", None) != () or np.ma.isMaskedArray(item) for item in typed):
        return None
    find = format_1.find if as_format_1 else converters.find
    results = [x if isinstance(x, (np.generic, *plain)) else _numbers(x, find) for x in items]
    bare_type = next((x.type_name for x in results if isinstance(x, Bare)), None)
    arrays: list[Any] = [x.array if isinstance(x, Bare) else x for x in results]
    if any(getattr(x, "shape", None) != () for x in arrays if type(x) not in plain):
        return None
    dtypes = {array.dtype for array in arrays if type(array) not in plain}
    numbers = [item for item in items if type(item) in plain]
    if len(dtypes) > 1 and not as_format_1 and not numbers:
        are_times = {dtype.kind for dtype in dtypes} in ({"M"}, {"m"})
        together = times.in_one_array(arrays) if are_times else None
        return None if together is None else Leaf(together, dtype_name(together.dtype))
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if dtype is None or dtype.kind in "OSUT" or issubclass(dtype.type, np.void):
        return None
    if numbers and not (dtype.kind == "f" and all(x in (0, 1, -1) for x in numbers)):
        return None
    device = libraries.device_of(typed[0])
    return Leaf(np.array(arrays, dtype), dtype_name(dtype), device, bare_type=bare_type)


def _numbers(item: Any, find: Callable[[type], Converter | None]) -> Any:
    row = find(type(item))
    return row.convert(item) if row else bare_numbers(item)
