"""These are the sketches that formats 1 and 2 kept of large arrays."""

import dataclasses
import math

import numpy as np
import xxhash

from pytest_numgold.compare.sketch import ranges, scrambled, weights
from pytest_numgold.compare.statistics import outlier_bound, summarize
from pytest_numgold.values.dtypes import Array, arithmetic_dtype, float_format
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.leaf import Leaf, Outline


@np.errstate(all="ignore")
def sketch_as(version: int, leaf: Leaf) -> Leaf | None:
    """Return the sketch of an array in a format, or None if that had today's sketches."""
    if version == 1:
        numbers = _sketch_1(leaf)
        pattern = None
    elif version == 2:
        numbers, pattern = _sketch_2(leaf)
    else:
        return None
    return dataclasses.replace(leaf, data=numbers, sketch_of=Outline(leaf.shape, pattern))


def _sketch_1(leaf: Leaf) -> Array:
    """Return the minimum, maximum and a signed sum of each of 256 runs."""
    limits = float_format(leaf.dtype)
    rows = []
    all_signs = np.where(scrambled(leaf.size // 256 + 1) >> np.uint64(63), 1, -1)
    for run in np.array_split(leaf.array.ravel(), 256):
        run = run.astype(arithmetic_dtype(leaf.dtype))
        signs = all_signs[: len(run)]
        if limits:
            terms = np.where(np.abs(run) < limits.largest, run, 0) * signs.astype(float)
            total = terms.sum() / math.sqrt(len(run))
        else:
            total = (run.astype(np.int64) * signs * np.arange(1, 2 * len(run), 2)).sum()
        rows.append((run.real.min(), run.real.max(), total))
    columns = [np.array(column).astype(leaf.array.dtype) for column in zip(*rows, strict=True)]
    return np.stack(columns, axis=1)


def _sketch_2(leaf: Leaf) -> tuple[Array, str]:
    if not float_format(leaf.dtype) or leaf.exact:
        return ranges(leaf), digest(leaf)
    sums, pattern = _sums_2(leaf)
    return np.concatenate([ranges(leaf), sums]), pattern


def _sums_2(leaf: Leaf) -> tuple[Array, str]:
    """Return weighted sums over runs and columns, and a digest of the places that they omit."""
    size = leaf.size
    width = leaf.shape[-1]
    limits = float_format(leaf.dtype)
    assert limits is not None
    most = min(max(size // 512, 256), 4096)
    run_length = -(-size // most)
    columns = min(width, most)
    wide = np.promote_types(arithmetic_dtype(leaf.dtype), np.float64)
    by_run, by_column = np.zeros(-(-size // run_length), wide), np.zeros(columns, wide)
    statistics = summarize(leaf)
    bound = outlier_bound(statistics.magnitude, statistics.has_outliers)
    left_out = xxhash.xxh3_128()
    offset = 0
    for block in leaf.blocks():
        values = block.astype(wide)
        places = np.arange(offset, offset + len(block))
        sizes = np.abs(values)
        odd = ~((sizes < limits.largest) & (sizes <= bound))
        left_out.update(np.stack([places[odd], _kinds(values[odd])], axis=1).astype("<i8").data)
        values[odd] = 0
        values *= weights(offset, len(block))
        np.add.at(by_run, places // run_length, values / math.sqrt(run_length))
        np.add.at(by_column, places % width % columns, values / math.sqrt(size / columns))
        offset += len(block)
    sums = np.concatenate([by_run, by_column])
    if wide.kind == "f":
        sums = sums.clip(-limits.largest, limits.largest)
    return sums.astype(leaf.array.dtype), left_out.hexdigest()


def _kinds(values: Array) -> Array:
    """Return numbers that tell NaN, each infinity, and outliers of each sign and decade apart."""
    decades = np.nan_to_num(np.log10(np.abs(values)).round(), posinf=9999)
    kinds: Array = np.where(np.isnan(values), 0, np.copysign(decades, values.real))
    return kinds.astype(np.int64)
