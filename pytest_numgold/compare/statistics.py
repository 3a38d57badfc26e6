"""The few numbers that describe an array, among them the magnitude that scales its tolerance."""

import math
import sys
from functools import cache
from typing import NamedTuple

import numpy as np

from pytest_numgold.values.dtypes import (
    Array,
    arithmetic_dtype,
    float_format,
    is_number,
    numpy_dtype,
)
from pytest_numgold.values.leaf import Source


class Statistics(NamedTuple):
    """Over the ordinary elements: finite, and not the dtype's own extremes. Complex by modulus."""

    magnitude: float = 0.0
    min: float | None = None
    max: float | None = None
    mean: float | None = None


@cache
def ordinary_range(dtype: str) -> tuple[float, float]:
    """The open interval outside which a value is a mask or a sentinel, not a size."""
    if limits := float_format(dtype):
        return -limits.largest, limits.largest
    held = numpy_dtype(dtype)
    if held.kind in "iu" and held.itemsize >= 4:
        bounds = np.iinfo(held)
        return bounds.min or -1, bounds.max
    return -math.inf, math.inf


def ordinary(block: Array, dtype: str, within: str | None = None) -> tuple[Array, float, float]:
    """A block's ordinary elements, with their least and greatest."""
    values = block.astype(arithmetic_dtype(dtype), copy=False)
    if values.dtype.kind == "c":
        values = np.abs(values)
    lower, upper = ordinary_range(within or dtype)
    low, high = values.min(), values.max()
    if not (lower < low and high < upper):
        values = values[(lower < values) & (values < upper)]
        low, high = (values.min(), values.max()) if values.size else (0, 0)
    return values, _finite(low), _finite(high)


@np.errstate(all="ignore")
def summarize(source: Source, within: str | None = None) -> Statistics:
    """`within` is a coarser dtype, whose extremes are left out too."""
    if not is_number(source.dtype):
        return Statistics()
    least, greatest, total, count = math.inf, -math.inf, 0.0, 0
    for block in source.blocks():
        values, low, high = ordinary(block, source.dtype, within)
        if values.size:
            least, greatest = min(least, low), max(greatest, high)
            total += float(values.sum(dtype=None if values.dtype.kind == "f" else np.float64))
            count += values.size
    if not count:
        return Statistics()
    mean = float(f"{total / count:.6g}") if math.isfinite(total) else None
    return Statistics(max(abs(least), abs(greatest)), least + 0.0, greatest + 0.0, mean)


def _finite(value: float) -> float:
    return max(-sys.float_info.max, min(float(value), sys.float_info.max))
