"""Describes an array by a few numbers, such as the magnitude that scales its tolerance."""

import math
import sys
from functools import cache
from typing import NamedTuple

import numpy as np

from pytest_numgold.compare import outliers
from pytest_numgold.values.dtypes import (
    Array,
    arithmetic_dtype,
    float_format,
    is_number,
    numpy_dtype,
)
from pytest_numgold.values.leaf import Source

# The typical size is kept to two digits, so a sample is enough to sort.
_SAMPLE_SIZE = 1024
# Sizes that jump by this factor are two kinds of element, such as values and residues.
_GAP = 1000


class Statistics(NamedTuple):
    """Describes the ordinary elements: finite, no outlier, and not the dtype's own extremes.

    Complex numbers go by modulus.
    """

    magnitude: float = 0.0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    has_outliers: bool = False


@cache
def ordinary_range(dtype: str) -> tuple[float, float]:
    """Return the open interval outside which a value is a mask or a sentinel, not a size."""
    if limits := float_format(dtype):
        return -limits.largest, limits.largest
    held = numpy_dtype(dtype)
    if held.kind in "iu" and held.itemsize >= 4:
        bounds = np.iinfo(held)
        return bounds.min or -1, bounds.max
    return -math.inf, math.inf


def ordinary(
    block: Array, dtype: str, within: str | None = None, ceiling: float = math.inf
) -> tuple[Array, float, float]:
    """Return a block's ordinary elements up to `ceiling`, with their least and greatest."""
    values = block.astype(arithmetic_dtype(dtype), copy=False)
    if values.dtype.kind == "c":
        values = np.abs(values)
    if ceiling < math.inf:
        values = values[np.abs(values) <= ceiling]
    lower, upper = ordinary_range(within or dtype)
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    if not (lower < low and high < upper):
        values = values[(lower < values) & (values < upper)]
        low, high = (values.min(), values.max()) if values.size else (0, 0)
    return values, _finite(low), _finite(high)


@np.errstate(all="ignore")
def summarize(source: Source, within: str | None = None) -> Statistics:
    """Describe an array. `within` is a coarser dtype, whose extremes are left out too."""
    if not is_number(source.dtype):
        return Statistics()
    found = _summarize(source, within, math.inf)
    limits = None if "complex" in source.dtype else float_format(source.dtype)
    if not (limits and outliers.is_candidate(found.min or 0, found.max or 0, limits)):
        return found
    blocks = (ordinary(block, source.dtype, within)[0] for block in source.blocks())
    ceiling = outliers.ceiling(blocks, limits)
    return found if ceiling == math.inf else _summarize(source, within, ceiling)


def _summarize(source: Source, within: str | None, ceiling: float) -> Statistics:
    least = math.inf
    greatest = -math.inf
    total = 0.0
    count = 0
    for block in source.blocks():
        values, low, high = ordinary(block, source.dtype, within, ceiling)
        if values.size:
            least = min(least, low)
            greatest = max(greatest, high)
            total += float(values.sum(dtype=None if values.dtype.kind == "f" else np.float64))
            count += values.size
    if not count:
        return Statistics()
    mean = float(f"{total / count:.6g}") if math.isfinite(total) else None
    magnitude = max(abs(least), abs(greatest))
    return Statistics(magnitude, least + 0.0, greatest + 0.0, mean, ceiling < math.inf)  # no -0.0


def outlier_bound(magnitude: float, has_outliers: bool) -> float:
    """Return a size that parts the outliers from the rest, whatever noise is in either."""
    return 10 * magnitude if has_outliers else math.inf


@np.errstate(all="ignore")
def typical_size(source: Source, magnitude: float) -> float:
    """Return the median size of the nonzero elements, or of the small ones below a gap."""
    step = math.prod(source.shape) // _SAMPLE_SIZE or 1
    while math.gcd(step, math.prod(source.shape)) > 1:  # or the sample may keep to one column
        step += 1
    dtype = np.complex128 if "complex" in source.dtype else np.float64
    sizes = np.abs(np.concatenate([block[::step].astype(dtype) for block in source.blocks()]))
    sizes = np.sort(sizes[(sizes > 0) & (sizes <= magnitude * 1.001)])
    if not sizes.size:
        return magnitude
    gaps = np.flatnonzero(sizes[1:] > _GAP * sizes[:-1]) + 1
    small = gaps[-1] if gaps.size and 10 * gaps[-1] >= sizes.size else sizes.size
    return float(f"{sizes[small // 2]:.2g}")


def _finite(value: float) -> float:
    return max(-sys.float_info.max, min(float(value), sys.float_info.max))
