"""This finds many small elements that are all too small, or all too large.

In 16 bits, the allowance that the largest element sets is often larger than most of the others.
Rounding moves those both ways, so a clear majority in one direction is no rounding.
"""

import math

import numpy as np

from pytest_numgold.values.dtypes import Array, FloatFormat

# An element counts from this change of its size, which is 13 steps of bfloat16.
SHIFT = 0.1
# One head in eight, or one tile of rows, is this share of an array.
USUAL_SHARE = 0.1
# Below this share of the magnitude, an element may be the residue of a sum in float32.
_RESIDUE = 1e-6
_DEVIATIONS = 6  # of the balance of so many coin tosses


def applies_to(limits: FloatFormat | None) -> bool:
    """Tell the types of 16 bits. In 8, a single step is such a change."""
    return limits is not None and limits.is_narrow and limits.eps < SHIFT / 10


class Shifts:
    """This counts the elements of an array that have clearly changed their size."""

    def __init__(self, limits: FloatFormat, magnitude: float) -> None:
        self._least = max(_RESIDUE * magnitude, limits.tiny)
        self._larger = self._smaller = self._flipped = 0

    def add(self, actual: Array, expected: Array, errors: Array) -> None:
        sizes = np.abs(expected)
        chosen = (errors > SHIFT * sizes) & (sizes > self._least) & np.isfinite(errors)
        ratios = (actual[chosen] / expected[chosen]).real
        self._flipped += int(np.count_nonzero(ratios < 0))
        self._smaller += int(np.count_nonzero((ratios >= 0) & (ratios < 1 - SHIFT)))
        self._larger += int(np.count_nonzero(ratios > 1 / (1 - SHIFT)))

    def excess(self, size: int, share: float) -> int:
        """Return how many more are larger than smaller, or 0 if chance could explain that."""
        balance = self._larger - self._smaller
        # Noise that is larger than an element makes it larger as often as it flips its sign.
        clear = abs(balance) - self._flipped
        by_chance = _DEVIATIONS * math.sqrt(self._larger + self._smaller + self._flipped)
        return balance if clear > max(share * size, by_chance) else 0
