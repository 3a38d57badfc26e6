"""These functions say whether an array's error is like the noise of its reference.

The error is held against that noise overall, in each element, and in its trends. Each limit lets
about one right array in 10,000 fail, and the reference itself never does. The limits narrow as more
runs measure the noise.
"""

import math
from enum import Enum, auto
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from pytest_numgold.noise.backends import Numbers, largest, library_of, mean, on_host, rms
from pytest_numgold.noise.measure import Errors, Noise
from pytest_numgold.noise.running import Trends
from pytest_numgold.values.dtypes import EPS32, Array, FloatFormat

MOST_RUNS = 32  # with which the limits are within a third of those for a noise that is known
_ODDS = 10_000
# Twice the reference's error is one bit, or what four times as many roundings give.
_OVERALL = 2.0
# Where one rounding moves all elements, as that of a mean does, the error of a run is a single
# draw. The runs then vary by half their mean, and one in 10,000 is about eight times another.
_PER_VARIATION = 6.0
# A right function may err this many times as far as the reference's plain run happened to.
_OVER_PLAIN = 2.0
# A kernel sums in float32 in any order. Adding n terms in turn errs about sqrt(n / 3) times as much
# as one rounding, and a few times less than that over adding them in pairs. It is a single draw, so
# it gets a margin. Fast forms of exp and log take up to the least of these factors.
_LEAST_ORDER = 16
_MOST_ORDER = 256  # which is for 65,536 terms
_IN_PAIRS = 3
# A backward kernel starts from saved results, which were rounded. So its error lies in other
# elements than the reference's, as that of torch's own log_softmax does.
_FOR_GRADIENTS = 4
# An element counts for no more than this overall, since it has a limit of its own.
_CLIPPED = 6.0
# Eight runs overstate a scatter by more than half in one case of 40, so this share asks for more.
_CLOSE = 0.67
_CLEAR_OF_NOISE = 0.1  # a plain run with less error than this share shows that the values count
_MOST_SAMPLED = 10_000  # elements, for a median


class Fault(Enum):
    """This says in which way an error is unlike the noise."""

    NOT_FINITE = auto()
    SATURATED = auto()  # the reference's noise is as large as its values
    OVERALL = auto()
    ELEMENTS = auto()
    TREND = auto()


class Assessment(NamedTuple):
    """This compares the error of one flat array with that of its reference."""

    fault: Fault | None
    ratio: float  # of the two root mean square errors
    scores: Numbers  # each element's error over the deviation that is usual there
    allowed: Numbers  # the error that each element may have
    factor: float  # the array is about 1 + this times the exact one
    is_factor: bool = False  # the error is nothing else
    is_close: bool = False  # it passes, but more runs might show that it shouldn't


class Reference(NamedTuple):
    """This is what the reference gave for one flat array."""

    exact: Numbers
    plain: Numbers
    limits: FloatFormat
    trends: Trends
    shape: tuple[int, ...]
    longest_sum: int  # the most terms that an element may be made of
    has_narrow_inputs: bool  # of 16 bits or fewer
    is_gradient: bool = False


@np.errstate(all="ignore")
def ratio_within_rounding(actual: Numbers, reference: Reference) -> float | None:
    """Return the ratio of the errors if an array would pass whatever the noise is, or else None.

    Most kernels round only once or twice, and this spares them the runs that measure the noise.
    """
    sizes, errors = abs(reference.exact), actual - reference.exact
    rounding = _rounding(sizes, reference.limits)
    order = _order_term(reference, sizes, None)
    floor = rounding + order
    scores = abs(errors) / floor
    if not (largest(scores) <= _bound(1, MOST_RUNS) and rms(scores) <= _OVERALL):
        return None
    by_chance = reference.trends.by_chance(floor) * math.sqrt(_repeats(sizes))
    margin = _CLOSE * _bound(1, MOST_RUNS) * by_chance + reference.trends.at_most(order)
    usual = max(rms(abs(reference.plain - reference.exact)), rms(rounding))
    if (abs(reference.trends.of(errors)) > margin).any() or not usual < _CLEAR_OF_NOISE * rms(
        sizes
    ):
        return None
    return rms(abs(errors)) / usual


@np.errstate(all="ignore")
def assess(actual: Numbers, reference: Reference, noise: Noise, rounded: Numbers) -> Assessment:
    """Judge an array. `rounded` is the exact result in its dtype, which may overflow."""
    exact, plain = reference.exact, reference.plain
    assert noise.errors is not None
    xp = library_of(exact)
    is_finite = xp.isfinite(rounded)
    errors, own = actual - exact, plain - exact
    if not (is_finite.all() and xp.isfinite(actual).all() and xp.isfinite(plain).all()):
        are_alike = (actual == rounded) | (xp.isnan(actual) & xp.isnan(rounded))
        is_wrong = xp.where(is_finite, ~xp.isfinite(actual), ~are_alike)
        if is_wrong.any():
            infinite = xp.full_like(exact, math.inf)
            scores = xp.where(is_wrong, infinite, 0)
            return Assessment(Fault.NOT_FINITE, math.inf, scores, infinite, 0)
        exact, errors = (xp.where(is_finite, x, 0) for x in (exact, errors))
        own = xp.where(is_finite & xp.isfinite(own), own, 0)
    limits = _Limits(reference._replace(exact=exact), noise.errors, own)
    runs = noise.errors.runs
    fault = limits.fault(errors, runs)
    usual = max(rms(abs(own)), rms(noise.errors.deviation), limits.least)
    total = float(abs(exact).sum())
    factor = float(reference.trends.of(errors)[0]) / total if total else 0.0
    is_factor = bool(fault and len(exact) > 1 and not limits.fault(errors - factor * exact, runs))
    if not fault and noise.rms and usual >= rms(abs(exact)):
        fault = Fault.SATURATED
    return Assessment(
        fault=fault,
        ratio=rms(abs(errors)) / usual if usual else 0.0,
        scores=abs(errors) / limits.pooled,
        allowed=limits.allowed(runs),
        factor=factor,
        is_factor=is_factor,
        is_close=not fault and runs < MOST_RUNS and bool(limits.fault(errors, MOST_RUNS, _CLOSE)),
    )


class _Limits:
    """This holds how far a right array may be off, given the errors of the plain reference."""

    def __init__(self, reference: Reference, errors: Errors, own: Numbers) -> None:
        self._errors = errors
        self._xp = xp = library_of(own)
        sizes, trends = abs(reference.exact), reference.trends
        rounding = _rounding(sizes, reference.limits)
        order = _order_term(reference, sizes, errors.deviation)
        floor = rounding + order
        self.least = rms(rounding)
        self.deviation = xp.maximum(errors.deviation, floor)
        self.pooled = xp.maximum(_pooled(errors.deviation, sizes, reference.shape), floor)
        self._trends = trends
        self._scatter = np.maximum(
            errors.scatter, trends.by_chance(floor) * math.sqrt(_repeats(sizes))
        )
        if not errors.variation:  # as where no input is a float, so that all runs were one
            self.deviation = self.pooled
            self._scatter = np.maximum(trends.by_chance(self.pooled), abs(errors.bias))
        self._leeway = _FOR_GRADIENTS if reference.is_gradient else 1
        # The order of a sum may err in one direction, and so may a constant in float32.
        self._drift = trends.at_most(order)
        plain, own = trends.of(own), abs(own)
        self._trends_of_plain = np.minimum(plain, 0), np.maximum(plain, 0)
        self._overall = max(
            _OVERALL * (1 + _PER_VARIATION * errors.variation), _OVER_PLAIN * self._score(own)
        )
        self._least_pooled = _OVER_PLAIN * largest(own / self.pooled)
        self._least_own = _OVER_PLAIN * largest((own / self.deviation)[errors.has_erred])

    def allowed(self, runs: int) -> Numbers:
        """Return the largest error of each element, where so many runs have measured it."""
        count = max(len(self.pooled), 1)
        # One more deviation allows for tails that are heavier than normal ones.
        pooled = max(_bound(count, runs * count) + 1, self._least_pooled)
        allowed = pooled * self.pooled
        own = max(_bound(count, runs) + 1, self._least_own) * self.deviation
        # An element that some run gave exactly was clamped there, so its own noise says little.
        return self._leeway * self._xp.where(self._errors.has_erred & (own < allowed), own, allowed)

    def _score(self, sizes: Numbers) -> float:
        """Return the root mean square of errors over their deviations, with rare ones clipped."""
        return rms((sizes / self.deviation).clip(max=_CLIPPED))

    def fault(self, errors: Numbers, runs: int, share: float = 1) -> Fault | None:
        """Return how errors pass a `share` of the limits for so many runs, if they do."""
        sizes = abs(errors)
        if self._score(sizes) > self._overall:
            return Fault.OVERALL
        if (sizes > self.allowed(runs)).any():
            return Fault.ELEMENTS
        # A function may share the reference's bias, or lack it.
        margin = share * self._leeway * _bound(1, runs) * self._scatter + self._drift
        bias, (lowest, highest) = self._errors.bias, self._trends_of_plain
        low = np.minimum(np.minimum(share * bias, 0) - margin, lowest - self._drift)
        high = np.maximum(np.maximum(share * bias, 0) + margin, highest + self._drift)
        trends = self._trends.of(errors)
        return Fault.TREND if ((trends < low) | (trends > high)).any() else None


def _rounding(sizes: Numbers, limits: FloatFormat) -> Numbers:
    """Return the deviation of one rounding, which is uniform over a step."""
    normal = sizes.clip(min=limits.tiny)
    fractions, _ = library_of(sizes).frexp(normal)
    # This is each size with its fraction cut to a half, which is the next lower power of two.
    return normal / (2 * fractions) * (limits.eps / math.sqrt(12))


def _order_term(reference: Reference, sizes: Numbers, deviation: Numbers | None) -> Numbers:
    """Return the error that another order of summation in float32 may add to each element."""
    factor = min(math.sqrt(reference.longest_sum), _MOST_ORDER)
    term = sizes * (max(factor, _LEAST_ORDER) * EPS32 / 5)
    if deviation is not None and not (reference.has_narrow_inputs or reference.limits.is_narrow):
        term = library_of(term).maximum(term, max(factor / _IN_PAIRS, _LEAST_ORDER) * deviation)
    # A small element may be a sum of terms of the usual size. The median is no large element's.
    sampled = _sample_of(term)
    return term.clip(min=float(np.median(sampled[sampled > 0])) if sampled.any() else 0.0)


def _sample_of(array: Numbers) -> Array:
    return on_host(array[:: len(array) // _MOST_SAMPLED + 1])


def _repeats(sizes: Numbers) -> float:
    """Return how many elements share a value, and so its error, as in a function of 16 bits."""
    sampled = _sample_of(sizes)
    counts = np.unique(sampled[sampled > 0], return_counts=True)[1]
    pairs = sampled.size * (sampled.size - 1)
    return 1 + (len(sizes) - 1) * float(counts @ (counts - 1)) / pairs if pairs else 1.0


def _pooled(deviation: Numbers, sizes: Numbers, shape: tuple[int, ...]) -> Numbers:
    """Return each deviation, or that of its row, its column or its size if that is larger.

    A few runs may show far too little of one element's noise, but not of so many.
    """
    if not len(deviation):
        return deviation
    xp = library_of(deviation)
    pooled = xp.maximum(deviation, sizes * (mean(deviation) / (mean(sizes) or 1)))
    lengths = [length for length in shape if length > 1] or [1]
    rows, by_row = (x.reshape(-1, lengths[-1]) for x in (deviation, pooled))
    xp.maximum(by_row, rows.mean(1)[:, None], out=by_row)
    xp.maximum(by_row, rows.mean(0), out=by_row)
    return pooled


def _bound(count: int, runs: int) -> float:
    """Return how many deviations the largest of so many errors stays within.

    Each deviation rests on a few runs, so this approximates a quantile of Student's t.
    """
    normal = NormalDist().inv_cdf(1 / (2 * count * _ODDS))
    freedom = max(runs - 1, 2)
    return math.sqrt(freedom * math.expm1(normal**2 * (freedom - 1.5) / (freedom - 1) ** 2))
