"""Finds huge elements that were put into an array, and so say nothing about its rounding.

A huge element that was computed may well have left its rounding error in all the others, so only
what is plainly a fill value, a mask or a count is set apart.
"""

import math
from collections.abc import Iterable

import numpy as np

from pytest_numgold.values.dtypes import Array, FloatFormat

# The smallest masks in common use are -9999 and -1e4.
_LEAST_SIZE = 9900
# A smaller power of ten may well be a result. Fill values such as 1e20 start about here.
_LEAST_POSITIVE_FILL = 0.99e19
# Elements that are less than this many times the rest hide little, so they stay in.
_GAP = 100
# Fewer large elements than this may be whole numbers by accident.
_FEWEST_COUNTS = 4
# These are the sizes of the least values of int16, float16, int32 and int64.
_NARROW_MINIMA = np.log10([2.0**15, 65504, 2.0**31, 2.0**63])
_ONE_PERCENT = math.log10(1.01)


def is_candidate(low: float, high: float, limits: FloatFormat) -> bool:
    """Tell whether an array of this range is worth a search."""
    if max(-low, high) < _LEAST_SIZE:
        return False
    largest = np.array([low if -low > high else high])
    return bool((_is_marker(largest) | _is_count(largest, limits)).all())


def ceiling(blocks: Iterable[Array], limits: FloatFormat) -> float:
    """Return the size above which the elements of these finite, real blocks are outliers."""
    largest = 0.0
    unmarked = -math.inf  # the largest size that is no fill value or mask
    uncounted = 0.0  # the largest that is no count either
    counts = 0
    for block in blocks:
        values = block.astype(np.float64)
        sizes = np.abs(values)
        marks = _is_marker(values)
        whole = _is_count(values, limits)
        largest = max(largest, sizes.max(initial=0))
        unmarked = max(unmarked, sizes[~marks].max(initial=-math.inf))
        uncounted = max(uncounted, sizes[~marks & ~whole].max(initial=0))
        counts += int(np.count_nonzero(whole))
    # Whole numbers also come from exact arithmetic, whose leftovers are tiny but not meaningful.
    meaningful = uncounted > max(0, 1000 * limits.eps * unmarked)
    if counts >= _FEWEST_COUNTS and meaningful and _GAP * uncounted <= unmarked:
        return float(uncounted)
    return float(unmarked) if 0 <= _GAP * unmarked <= largest else math.inf


def _is_marker(values: Array) -> Array:
    """Mark fill values and masks.

    They count within 1%, since a mask is often added to the data, or rounded to 16 bits.
    """
    decades = np.log10(np.abs(values))
    is_round = np.abs(decades - decades.round()) < _ONE_PERCENT
    is_minimum = (np.abs(decades[:, None] - _NARROW_MINIMA) < _ONE_PERCENT).any(axis=1)
    masks = (values <= -_LEAST_SIZE) & (is_round | is_minimum)
    # The extremes of float32 and float64 may have been halved, to leave room for a sum.
    extremes = ((decades > 37) & (decades < 38.54)) | (decades > 307)
    marks: Array = masks | extremes | ((values >= _LEAST_POSITIVE_FILL) & is_round)
    return marks


def _is_count(values: Array, limits: FloatFormat) -> Array:
    """Mark large whole numbers, where the dtype has the bits to make that no accident."""
    sizes = np.abs(values)
    whole: Array = (sizes >= _LEAST_SIZE) & (sizes * limits.eps < 2**-8) & (sizes == sizes.round())
    return whole
