"""A trace as a value: named points in execution order, and the small sketches stored of them."""

import math

import numpy as np

from pytest_numgold.values.dtypes import Array, arithmetic_dtype, float_format, is_number
from pytest_numgold.values.leaf import Leaf, Leaves

BUCKETS = 256
_LARGEST_WHOLE_FLOATS = 3 * BUCKETS
_LARGEST_WHOLE_INTEGERS = 1 << 15  # so that token ids show where they fork


class Points:
    """Named leaves whose order means something, unlike a mapping's."""

    def __init__(self) -> None:
        self.points: dict[str, Leaves] = {}


def sketch(leaf: Leaf) -> Leaf:
    """The minimum, maximum and a signed sum of each of 256 runs of elements; small leaves whole.

    Every element reaches its run's sum. The sum is scaled so that rounding noise keeps its size,
    which lets the tolerance of the whole array serve for its sketch.
    """
    limits = float_format(leaf.dtype)
    largest_whole = _LARGEST_WHOLE_FLOATS if limits else _LARGEST_WHOLE_INTEGERS
    if leaf.array.size <= largest_whole or not is_number(leaf.dtype):
        return leaf
    rows = []
    all_signs = _signs(leaf.array.size // BUCKETS + 1)
    with np.errstate(all="ignore"):
        for run in np.array_split(leaf.array.ravel(), BUCKETS):
            run = run.astype(arithmetic_dtype(leaf.dtype))
            signs = all_signs[: len(run)]
            if limits:
                terms = np.where(np.abs(run) < limits.largest, run, 0) * signs.astype(float)
                total = terms.sum() / math.sqrt(len(run))
            else:
                total = (run.astype(np.int64) * signs * np.arange(1, 2 * len(run), 2)).sum()
            # Complex numbers have no order that rounding leaves alone.
            rows.append((run.real.min(), run.real.max(), total))
        columns = [np.array(column).astype(leaf.array.dtype) for column in zip(*rows, strict=True)]
    return Leaf(np.stack(columns, axis=1), leaf.dtype, leaf.device)


def _signs(count: int) -> Array:
    """A fixed irregular pattern of 1 and -1. It is part of the stored format."""
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.where(mixed >> np.uint64(63), 1, -1)
