"""Some results vary from run to run, as under atomic additions. This measures by how much."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pytest_numgold.compare.rounding import most_rounding
from pytest_numgold.noise.backends import rms
from pytest_numgold.noise.gaps import (
    flat_numbers,
    format_of,
    gaps_between,
    has_form_of,
    scale_of,
)
from pytest_numgold.noise.measure import Scale
from pytest_numgold.noise.tolerance import UNSEEDED_SHARE
from pytest_numgold.values.dtypes import EPS32, Array

# Two more runs differ by at most so many times the largest gap so far. With eight runs of each
# version, a single normal error passes that about once in 100,000.
_MARGIN = 4
# Adding a million terms in another order moves their sum by some hundred eps.
_ORDER_EPS = 10_000
# A training run amplifies the variation of float32. In float64, more than this is rather a timing.
_MOST_IN_FLOAT64 = 1e-4


@dataclass(frozen=True, eq=False)
class Variation:
    """This is how far the runs of one version lie apart, in one array."""

    scale: Scale
    sizes: Array  # of the elements, flat
    gaps: Array  # the largest that each element showed
    rms: float  # of the gaps between the two runs that differed most
    is_float: bool

    @property
    def largest(self) -> float:
        return float(self.gaps.max(initial=0))

    @property
    def is_by_order(self) -> bool:
        """Tell whether another order of summation explains it, with no amplification."""
        limits, magnitude, _ = self.scale
        share = min(most_rounding(limits.name), _ORDER_EPS * limits.eps)
        return self.is_float and self.largest <= share * magnitude

    @property
    def may_be_rounding(self) -> bool:
        """Tell it from the variation of a clock, or of an unseeded generator."""
        limits, magnitude, _ = self.scale
        share = UNSEEDED_SHARE if limits.eps >= EPS32 else _MOST_IN_FLOAT64
        return self.is_float and self.largest <= share * magnitude

    @np.errstate(all="ignore")
    def covers(self, first: Array, second: Array) -> bool:
        """Tell whether two more runs lie no further apart than those of one version may."""
        if not has_form_of(first, second) or first.dtype != second.dtype:
            return False
        gaps = gaps_between(*flat_numbers(first, second))
        if gaps.shape != self.gaps.shape:
            return False
        # An element may have repeated by chance. It then varies like the others, for its size.
        relative = np.nanmax(np.append(self.gaps / self.sizes, 0))
        usual = np.fmin(self.largest, relative * self.sizes)
        is_near = (gaps <= _MARGIN * np.maximum(self.gaps, usual)).all()
        return bool(is_near and rms(gaps) <= _MARGIN * max(self.rms, self._rms_of_one_step))

    @property
    def _rms_of_one_step(self) -> float:
        """Return the least to allow, since a rare race may have shown in one element only."""
        return min(self.largest, self.scale.limits.eps * rms(self.sizes))


def measure_variation(*versions: Iterable[Array | None]) -> Variation | None:
    """Measure one array, from its runs on each version. They are read one at a time.

    Return None if a run lacks it, or has another shape or other NaNs.
    """
    firsts: list[Array] = []
    gaps: Array = np.zeros(())
    largest_rms = 0.0
    for runs in versions:
        for place, array in enumerate(runs):
            if array is None or not has_form_of(array, firsts[0] if firsts else array):
                return None
            if place == 0:
                firsts.append(array)
            own = gaps_between(*flat_numbers(firsts[-1], array))
            gaps = np.maximum(gaps, own)
            largest_rms = max(largest_rms, rms(own))
    if not math.isfinite(largest_rms):
        return None
    sizes = np.nan_to_num(np.abs(flat_numbers(firsts[0])[0]), posinf=0)
    scale = scale_of(firsts[0], firsts[-1])
    return Variation(scale, sizes, gaps, largest_rms, format_of(firsts[0]) is not None)
