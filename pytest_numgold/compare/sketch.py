"""A few numbers that stand for a large array. What they are is part of the stored format."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import xxhash

from pytest_numgold.compare.statistics import outlier_bound, summarize
from pytest_numgold.values.dtypes import Array, arithmetic_dtype, float_format, is_number
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.leaf import BLOCK_SIZE, Leaf, Outline

_LARGEST_WHOLE_FLOATS = 768
_LARGEST_WHOLE_INTEGERS = 1 << 15  # so that token ids show where they fork
_RANGES = 128
_FEWEST_SUMS, _MOST_SUMS, _ELEMENTS_PER_SUM = 256, 4096, 512
_WEIGHT_PERIOD = 65521  # a prime, so that rows don't repeat each other's weights


def stays_whole(leaf: Leaf) -> bool:
    largest = _LARGEST_WHOLE_FLOATS if float_format(leaf.dtype) else _LARGEST_WHOLE_INTEGERS
    return leaf.array.size <= largest or not is_number(leaf.dtype)


def sketch(leaf: Leaf) -> Leaf:
    if stays_whole(leaf):
        return leaf
    with np.errstate(all="ignore"):
        if float_format(leaf.dtype) and not leaf.exact:
            sums, pattern = _sums(leaf)
            numbers = np.concatenate([_ranges(leaf), sums])
        else:
            numbers, pattern = _ranges(leaf), digest(leaf)
    return replace(leaf, array=numbers, sketch_of=Outline(leaf.shape, pattern))


def _ranges(leaf: Leaf) -> Array:
    """The least and greatest of each run of elements."""
    dtype, ends = arithmetic_dtype(leaf.dtype), []
    for run in np.array_split(leaf.array.ravel(), _RANGES):
        reals = run.astype(dtype).real  # complex numbers have no order that rounding leaves alone
        ends += [reals.min(), reals.max()]
    return np.array(ends).astype(leaf.array.dtype)


def _sums(leaf: Leaf) -> tuple[Array, str]:
    """Weighted sums over runs and over columns, and a digest of the places that they leave out.

    A sum is scaled so that rounding noise keeps its size, which lets the tolerance of the whole
    array serve for its sketch.
    """
    size, width, limits = leaf.array.size, leaf.shape[-1], float_format(leaf.dtype)
    assert limits is not None
    most = min(max(size // _ELEMENTS_PER_SUM, _FEWEST_SUMS), _MOST_SUMS)
    run_length, columns = -(-size // most), min(width, most)
    wide = np.promote_types(arithmetic_dtype(leaf.dtype), np.float64)
    by_run, by_column = np.zeros(-(-size // run_length), wide), np.zeros(columns, wide)
    statistics = summarize(leaf)
    bound = outlier_bound(statistics.magnitude, statistics.has_outliers)
    left_out, offset = xxhash.xxh3_128(), 0
    for block in leaf.blocks():
        values, places = block.astype(wide), np.arange(offset, offset + len(block))
        sizes = np.abs(values)
        odd = ~((sizes < limits.largest) & (sizes <= bound))
        left_out.update(np.stack([places[odd], _kinds(values[odd])], axis=1).astype("<i8").data)
        values[odd] = 0
        values *= _weights()[offset % _WEIGHT_PERIOD :][: len(block)]
        np.add.at(by_run, places // run_length, values / math.sqrt(run_length))
        np.add.at(by_column, places % width % columns, values / math.sqrt(size / columns))
        offset += len(block)
    sums = np.concatenate([by_run, by_column])
    if wide.kind == "f":
        sums = sums.clip(-limits.largest, limits.largest)
    return sums.astype(leaf.array.dtype), left_out.hexdigest()


def _kinds(values: Array) -> Array:
    """A number that tells NaN, each infinity, and outliers of each sign and decade apart."""
    decades = np.nan_to_num(np.log10(np.abs(values)).round(), posinf=9999)
    kinds: Array = np.where(np.isnan(values), 0, np.copysign(decades, values.real))
    return kinds.astype(np.int64)


@cache
def _weights() -> Array:
    """Irregular, and from 0.5 to 1.5 in size: equal weights would let two elements swap unseen."""
    bits = scrambled(_WEIGHT_PERIOD)
    sizes = 0.5 + (bits << np.uint64(1) >> np.uint64(40)) / 2**24
    return np.resize(np.where(bits >> np.uint64(63), sizes, -sizes), _WEIGHT_PERIOD + BLOCK_SIZE)


def scrambled(count: int) -> Array:
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    scrambled: Array = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return scrambled
