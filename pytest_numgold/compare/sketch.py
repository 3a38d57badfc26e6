"""Reduces a large array to a few numbers. What they are is part of the stored format."""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import xxhash

from pytest_numgold.compare.statistics import outlier_bound, summarize
from pytest_numgold.values.dtypes import (
    Array,
    arithmetic_dtype,
    float_format,
    is_number,
    numpy_dtype,
)
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.leaf import BLOCK_SIZE, Leaf, Outline, Shape, Source, gather

# A sketch of floats has at least about this many numbers, so a smaller array stays whole.
_LARGEST_WHOLE_FLOATS = 768
# Integers stay whole for longer, so that token ids show where they fork.
_LARGEST_WHOLE_INTEGERS = 1 << 15
# A sketch keeps the least and the greatest element of this many runs.
_RANGES = 128
# Shorter sums see smaller errors, but make a larger sketch.
_ELEMENTS_PER_SUM = 512
_FEWEST_SUMS = 256
_MOST_SUMS = 4096
# The tolerance of a 16-bit type is so wide that a long sum would hide a wrong row.
_ELEMENTS_PER_NARROW_SUM = 12
# This many standard deviations give the chance of a false alarm that `_Sums` states.
_DEVIATIONS = 7
# A lone error must stand out this far from the other sums, of which there must be enough.
_STANDS_OUT = 40
_FEWEST_COLUMNS = 8
_HEADROOM = 2.0**-30  # so that no sum overflows
_WEIGHT_PERIOD = 65521  # a prime, so that rows don't repeat each other's weights


def stays_whole(leaf: Leaf) -> bool:
    """Tell whether an array is stored as it is, even where a sketch was asked for."""
    largest = _LARGEST_WHOLE_FLOATS if float_format(leaf.dtype) else _LARGEST_WHOLE_INTEGERS
    return leaf.size <= largest or not is_number(leaf.dtype)


def sketch(leaf: Leaf, bound: float | None = None) -> Leaf:
    """Return the sketch of an array.

    For floats it is a table, with each number beside the size that `rtol` applies to for it.
    Elements larger than `bound` are outliers. It should be the reference's, where there is one.
    """
    if stays_whole(leaf):
        return leaf
    with np.errstate(all="ignore"):
        if not float_format(leaf.dtype) or leaf.exact:
            return replace(leaf, data=ranges(leaf), sketch_of=Outline(leaf.shape, digest(leaf)))
        if bound is None:
            statistics = summarize(leaf)
            bound = outlier_bound(statistics.magnitude, statistics.has_outliers)
        ends = ranges(leaf)
        sizes = ranges(leaf, np.abs)[1::2].repeat(2) if "complex" in leaf.dtype else np.abs(ends)
        sums, pattern = _sums(leaf, bound)
        table = np.concatenate([np.stack([ends, sizes], axis=1), sums.astype(ends.dtype)])
    return replace(leaf, data=table, sketch_of=Outline(leaf.shape, pattern))


def has_sizes(source: Source) -> bool:
    """Tell whether a source is such a table, which the sketches of earlier formats aren't."""
    return source.sketch_of is not None and source.shape[1:] == (2,)


def ranges(leaf: Leaf, part: Callable[[Array], Array] = np.real) -> Array:
    """Return the least and the greatest element of each run.

    Complex numbers go by one `part`, since they have no order that rounding keeps.
    """
    dtype = arithmetic_dtype(leaf.dtype)
    length, longer = divmod(leaf.size, _RANGES)
    starts = [run * length + min(run, longer) for run in range(_RANGES)]
    lows: list[list[Array]] = [[] for _ in starts]
    highs: list[list[Array]] = [[] for _ in starts]
    offset = 0
    for block in leaf.blocks():
        reals = part(block.astype(dtype))
        for run in range(bisect(starts, offset) - 1, bisect(starts, offset + len(block) - 1)):
            stop = starts[run] + length + (run < longer)
            piece = reals[max(starts[run] - offset, 0) : stop - offset]
            lows[run].append(piece.min())
            highs[run].append(piece.max())
        offset += len(block)
    ends = [(np.min(low), np.max(high)) for low, high in zip(lows, highs, strict=True)]
    return np.array(ends).ravel().astype(numpy_dtype(leaf.dtype))


def _sums(leaf: Leaf, bound: float) -> tuple[Array, str]:
    """Return weighted sums over runs and columns, and a digest of the places they leave out.

    Outliers have sums of their own, so that they neither hide the rest nor go unchecked.
    """
    limits = float_format(leaf.dtype)
    width = leaf.shape[-1]
    assert limits is not None
    run_length, runs, columns = _layout(leaf.shape, leaf.dtype)
    wide = np.promote_types(arithmetic_dtype(leaf.dtype), np.float64)
    sums = _Sums((runs + columns) * (1 + (bound < math.inf)), wide)
    left_out = xxhash.xxh3_128()
    offset = 0
    for block in leaf.blocks():
        values = block.astype(wide)
        places = np.arange(offset, offset + len(block))
        odd = ~(np.abs(values) < limits.largest)
        kinds = np.where(
            np.isnan(values[odd]), 0, np.copysign(1 + np.isinf(values[odd]), values[odd].real)
        )
        left_out.update(np.stack([places[odd], kinds], axis=1).astype("<i8").data)
        values[odd] = 0
        section = (np.abs(values) > bound) * (runs + columns)
        factors = weights(offset, len(block))
        sums.add(section + places // run_length, values, factors)
        sums.add(section + runs + places % width % columns, values, factors)
        offset += len(block)
    return sums.table(), left_out.hexdigest()


def _layout(shape: Shape, dtype: str) -> tuple[int, int, int]:
    """Return the length of a run, and how many runs and columns have a sum."""
    size = math.prod(shape)
    limits = float_format(dtype)
    per_sum = _ELEMENTS_PER_NARROW_SUM if limits and limits.eps > 1e-4 else _ELEMENTS_PER_SUM
    most = min(max(size // per_sum, _FEWEST_SUMS), _MOST_SUMS)
    run_length = -(-size // most)
    return run_length, -(-size // run_length), min(shape[-1], most)


def lone_error(actual: Source, expected: Source, allowed: float) -> float | None:
    """Return the error of a single wrong element, which the scale of the sums would hide.

    Such an element moves the sum of its run and that of its column by the very same amount, and no
    other. `allowed` is the allowance of any element.
    """
    assert expected.sketch_of is not None
    shape = expected.sketch_of.shape
    size = math.prod(expected.sketch_of.shape)
    run_length, runs, columns = _layout(shape, expected.dtype)
    now, was = (gather(x)[2 * _RANGES :, 0].astype(complex) for x in (actual, expected))
    if len(was) != runs + columns or columns < _FEWEST_COLUMNS or actual.dtype != expected.dtype:
        return None
    gaps = now - was
    errors = []
    noises = []
    for start, part in ((0, gaps[:runs]), (runs, gaps[runs:])):
        worst = int(np.abs(part).argmax())
        if start:
            places = np.add.outer(
                np.arange(0, size, shape[-1]), np.arange(worst, shape[-1], columns)
            )
        else:
            places = np.arange(worst * run_length, min(size, (worst + 1) * run_length))
        factors = _weights()[places.ravel() % _WEIGHT_PERIOD]
        scale = min(np.abs(factors).sum(), _DEVIATIONS * np.linalg.norm(factors))
        errors.append(part[worst] * scale)
        rounding = np.abs(was[start + worst]) * getattr(float_format(expected.dtype), "eps", 0)
        noises.append(scale * max(np.sqrt(np.mean(np.abs(np.delete(part, worst)) ** 2)), rounding))
    error = abs(errors[0])
    noise = max(noises)
    least = max(
        _STANDS_OUT * noise, allowed * max(math.sqrt(run_length), 2 * run_length / columns + 2)
    )
    return float(error) if error > least and abs(errors[0] - errors[1]) <= 5 * noise else None


class _Sums:
    """Accumulates weighted sums, each scaled so that errors within a tolerance keep it within.

    That is certain for a short sum. For a long one it would take errors that follow the signs of
    the weights: by Hoeffding's bound, the chance of that is below 1 in 10^10.
    """

    def __init__(self, count: int, dtype: np.dtype[Any]) -> None:
        self._totals = np.zeros(count, dtype)
        self._weights = np.zeros(count)
        self._squared_weights = np.zeros(count)
        self._norms, self._sizes = np.zeros((2, count), np.zeros(0, dtype).real.dtype)

    def add(self, groups: Array, values: Array, factors: Array) -> None:
        terms = values * (factors * _HEADROOM)
        np.add.at(self._totals, groups, terms)
        np.add.at(self._weights, groups, np.abs(factors))
        np.add.at(self._squared_weights, groups, factors**2)
        # Squares may overflow or underflow, so they are taken relative to each group's largest.
        sizes = np.abs(terms)
        peaks = np.zeros_like(self._norms)
        np.add.at(self._sizes, groups, sizes)
        np.maximum.at(peaks, groups, sizes)
        squares = np.zeros_like(peaks)
        np.add.at(squares, groups, np.nan_to_num(sizes / peaks[groups]) ** 2)
        self._norms = np.hypot(self._norms, peaks * np.sqrt(squares))

    def table(self) -> Array:
        """Return each sum beside the size of its terms."""
        weight, length = np.fmax([self._weights, np.sqrt(self._squared_weights)], 0.5)
        sums = self._totals / np.minimum(weight, _DEVIATIONS * length)
        sizes = np.maximum(self._sizes / weight, self._norms / length)
        table: Array = np.stack([sums, sizes], axis=1) / _HEADROOM
        return table


def weights(offset: int, count: int) -> Array:
    """Return the weights for `count` elements from the position `offset`."""
    return _weights()[offset % _WEIGHT_PERIOD :][:count]


@cache
def _weights() -> Array:
    """Return irregular weights of size 0.5 to 1.5. Equal ones would hide a swap of elements."""
    bits = scrambled(_WEIGHT_PERIOD)
    sizes = 0.5 + (bits << np.uint64(1) >> np.uint64(40)) / 2**24
    return np.resize(np.where(bits >> np.uint64(63), sizes, -sizes), _WEIGHT_PERIOD + BLOCK_SIZE)


def scrambled(count: int) -> Array:
    """Return integers that look random, and that no release of NumPy can change."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    scrambled: Array = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return scrambled
