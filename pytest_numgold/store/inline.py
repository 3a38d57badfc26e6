"""The few values of a small array, written exactly into its manifest."""

import math
from typing import Any

import numpy as np

from pytest_numgold.values.dtypes import (
    OBJECT_DTYPES,
    Array,
    arithmetic_dtype,
    float_format,
    numpy_dtype,
    real_parts,
)
from pytest_numgold.values.encoding import objects_from_json, objects_to_json
from pytest_numgold.values.leaf import Leaf, Shape, gather

_MOST_VALUES = 32
_LONGEST_STRING = 200
_EXACT_IN_JSON = 2**53


def to_values(leaf: Leaf) -> list[Any] | None:
    """A flat list, or None for an array that belongs in a file.

    Numbers that JSON tools would mangle are strings: "nan", "inf", "-0.0" and huge integers.
    """
    if leaf.array.size > _MOST_VALUES:
        return None
    if leaf.dtype in OBJECT_DTYPES:
        items = objects_to_json(leaf)
        short = all(x is None or (len(x) <= _LONGEST_STRING and x.isprintable()) for x in items)
        return items if short else None
    flat = gather(leaf).ravel()
    if float_format(leaf.dtype):
        return _floats(real_parts(flat.astype(arithmetic_dtype(leaf.dtype))))
    if leaf.dtype == "bool":
        return [bool(item) for item in flat]
    numbers = flat.view(np.int64) if flat.dtype.kind in "mM" else flat
    return [x if abs(x) < _EXACT_IN_JSON else str(x) for x in map(int, numbers)]


def _floats(reals: Array) -> list[Any] | None:
    if reals.itemsize > 8:
        return None
    # Under flush-to-zero a subnormal wouldn't survive the conversions, so it goes to a file.
    bits = reals.view(f"u{reals.itemsize}") << 1
    if ((bits != 0) & (bits >> (np.finfo(reals.dtype).nmant + 1) == 0)).any():
        return None
    values: list[Any] = []
    for value in reals:
        short = float(np.format_float_scientific(value, unique=True))
        number = short if reals.dtype.type(short) == value else float(value)
        mangled = not math.isfinite(number) or repr(number) == "-0.0"
        values.append(repr(number) if mangled else number)
    return values


def from_values(values: list[Any], dtype: str, shape: Shape) -> Leaf:
    """Raises ValueError, TypeError or OverflowError for values that don't fit."""
    if dtype in OBJECT_DTYPES:
        return objects_from_json(values, dtype, shape)
    held = numpy_dtype(dtype)
    with np.errstate(all="ignore"):
        if float_format(dtype):
            flat = np.array([float(value) for value in values], np.float64)
            flat = (flat.view(np.complex128) if "complex" in dtype else flat).astype(held)
        elif held.kind in "mM":
            flat = np.array([int(value) for value in values], np.int64).view(held)
        else:
            flat = np.array([int(value) for value in values], held)
    return Leaf(flat.reshape(shape), dtype)
