"""A mismatch, as the tests of its cause see it."""

import math
from collections.abc import Iterator

import numpy as np

from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.differences import Difference, noise_of
from pytest_numgold.values.dtypes import Array, float_format
from pytest_numgold.values.leaf import paired_blocks, partition


class Evidence:
    def __init__(self, pair: Pair, found: Difference, tf32: bool) -> None:
        self.pair, self.found, self.tf32 = pair, found, tf32
        self.shape = pair.actual.shape
        self.size = math.prod(self.shape)
        self.limits = float_format(pair.dtype)
        self.same_dtype = pair.actual.dtype == pair.expected.dtype
        self.eps = self.limits.eps if self.limits else 0.0
        self.noise = noise_of(pair.dtype) * found.magnitude

    def curable(self, text: str, cure: object) -> str:
        """The diagnosis, for which a rule or a tolerance is to be tried."""
        self.found.cure = cure
        return text

    def raw_blocks(self) -> Iterator[tuple[int, Array, Array]]:
        """The blocks that differ, in their own dtype."""
        return paired_blocks(self.pair.actual, self.pair.expected, self.pair.changed_blocks)

    def changed_blocks(self) -> Iterator[tuple[int, Array, Array]]:
        for offset, actual, expected in self.raw_blocks():
            yield offset, *self.pair.widen(actual, expected)

    def all_blocks(self) -> Iterator[tuple[int, Array, Array]]:
        """Those that differ first, since they are what rules a cause out."""
        yield from self.changed_blocks()
        equal = {start for start, _, _ in partition(self.shape)} - self.pair.changed_blocks
        for offset, actual, expected in paired_blocks(self.pair.actual, self.pair.expected, equal):
            yield offset, *self.pair.widen(actual, expected)

    def finite_blocks(self) -> Iterator[tuple[Array, Array]]:
        """All blocks as floats, without the places where the reference is a mask or not finite."""
        for _, actual, expected in self.all_blocks():
            if not self.limits:
                yield actual.astype(np.float64), expected.astype(np.float64)
            elif (keep := np.abs(expected) < self.limits.largest).all():
                yield actual, expected
            elif keep.any():
                yield actual[keep], expected[keep]

    def clearly_wrong(self, actual: Array, expected: Array) -> Array:
        """Where two blocks differ by more than rounding."""
        wrong: Array = np.abs(actual - expected) > self.noise if self.limits else actual != expected
        return wrong
