"""A detector takes the `Evidence` of a mismatch, and may return a `Diagnosis`."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.differences import Difference, Pattern
from pytest_numgold.compare.equivalences import BuiltIn
from pytest_numgold.compare.rounding import usual_rounding
from pytest_numgold.compare.rule import Rule
from pytest_numgold.values.dtypes import Array, float_format
from pytest_numgold.values.leaf import Source, paired_blocks, partition


class Diagnosis(NamedTuple):
    """A diagnosis names a pattern in a mismatch, and perhaps an argument that accepts it."""

    pattern: Pattern
    text: str
    cure: BuiltIn | Rule | None = None  # It has yet to be tried on the whole value.


class Evidence:
    """Gives a detector two arrays that differ, and the two values that they are part of.

    The arrays come a block at a time, so that a detector can stop at the first block against it.
    """

    def __init__(
        self,
        pair: Pair,
        found: Difference,
        actual: Mapping[str, Source],
        reference: Mapping[str, Source],
    ) -> None:
        self.pair = pair
        self.found = found
        self.actual = actual
        self.reference = reference
        self.shape = pair.actual.shape
        self.size = math.prod(self.shape)
        self.limits = float_format(pair.dtype)
        self.same_dtype = pair.actual.dtype == pair.expected.dtype
        self.eps = self.limits.eps if self.limits else 0.0
        self.has_few_bits = self.eps >= np.finfo(np.float16).eps
        self.noise = usual_rounding(pair.dtype) * found.magnitude
        # Errors that barely clear the noise are the tail of a spread, whatever pattern they form.
        self.is_clear_of_noise = 4 * self.noise <= found.largest_error < math.inf

    def raw_blocks(self) -> Iterator[tuple[int, Array, Array]]:
        """Yield the offset and both sides of each block that differs, in their own dtype."""
        return paired_blocks(self.pair.actual, self.pair.expected, self.pair.changed_blocks)

    def changed_blocks(self) -> Iterator[tuple[int, Array, Array]]:
        """Yield the blocks that differ, in a dtype that is fit for arithmetic."""
        for offset, actual, expected in self.raw_blocks():
            yield offset, *self.pair.widen(actual, expected)

    def all_blocks(self) -> Iterator[tuple[int, Array, Array]]:
        """Yield all blocks. Those that differ come first, since they are what rules a cause out."""
        yield from self.changed_blocks()
        equal = {start for start, _, _ in partition(self.shape)} - self.pair.changed_blocks
        for offset, actual, expected in paired_blocks(self.pair.actual, self.pair.expected, equal):
            yield offset, *self.pair.widen(actual, expected)

    def finite_blocks(self) -> Iterator[tuple[Array, Array]]:
        """Yield all blocks as floats, except where the reference is a mask or not finite."""
        for _, actual, expected in self.all_blocks():
            if not self.limits:
                yield actual.astype(np.float64), expected.astype(np.float64)
                continue
            keep = np.abs(expected) < self.limits.largest
            if keep.all():
                yield actual, expected
            elif keep.any():
                yield actual[keep], expected[keep]

    def clearly_wrong(self, actual: Array, expected: Array) -> Array:
        """Mark the places where two blocks differ by more than rounding."""
        wrong: Array = np.abs(actual - expected) > self.noise if self.limits else actual != expected
        return wrong
