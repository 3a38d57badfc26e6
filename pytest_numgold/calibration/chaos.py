"""Results that rounding scrambles: paths whose noise grows, and statistics of such paths."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import NormalDist

import numpy as np
from msgspec.structs import replace

from pytest_numgold.calibration.noise import SOURCE, Runs
from pytest_numgold.compare.diagnosis.causes import coarsest_fit
from pytest_numgold.compare.differences import Allowance, Growth
from pytest_numgold.compare.tolerance import round_up
from pytest_numgold.values.dtypes import Array, float_format
from pytest_numgold.values.leaf import Source, gather

SAMPLES = 24
FALSE_ALARMS = 1 / 1000  # for each array, if its noise is normal

_MOST_ELEMENTS = 1 << 22
_FEWEST_SAMPLES = 5  # that differ
_FEW_STATISTICS = 32  # an array of no more may list several, each with its own noise
_WILD = 12  # median deviations; a sample that far out has flipped a branch
_MOST_SAMPLED = 4096  # elements; a larger array gives samples enough in one run
_LARGE = 100  # elements. If their noise is as large as they are, no sample can help
_SHORTEST_AXIS, _FEWEST_DECADES = 8, 3
_GROWTH_MARGIN = 16
# Of the axis, or an eighth of the steps in which the noise grows if that is less. It grows in
# bursts, which another run may meet earlier.
_LOOK_AHEAD = 0.02


def coarsest_eps(sources: Iterable[Source]) -> float:
    """Of a 16-bit type that any array fits, as under autocast. Its noise reaches the rest."""
    floats = (x for x in sources if float_format(x.dtype) and not x.sketch_of)
    names = (coarsest_fit(islice(x.blocks({0}), 1), x.dtype) or x.dtype for x in floats)
    return max((x.eps for x in map(float_format, names) if x and x.eps > 1e-4), default=0.0)


@np.errstate(all="ignore")
def is_scrambled(first: Source, probes: Sequence[Source], coarsest: float) -> bool:
    """Whether every probe took half of its digits. Noise is then no longer a sum of small errors,
    so a few probes say little about it.
    """
    limits = float_format(first.dtype)
    if not limits or first.exact or first.sketch_of or len(probes) < 2:
        return False
    if not 0 < (size := math.prod(first.shape)) <= _MOST_SAMPLED:
        return False
    values, *others = map(_numbers, (first, *probes))
    magnitude, moves = np.abs(values).max(), [np.abs(x - values).max() for x in others]
    is_tiny = magnitude <= min(math.sqrt(limits.eps), 1e-3)
    if is_tiny and not max(moves) < magnitude / 10:  # it may be zero but for rounding
        return False
    least = max(math.sqrt(max(limits.eps, coarsest)), 1e-4 if is_tiny else 1e-6) * magnitude
    return bool(sorted(moves)[-2] > least and (size < _LARGE or max(moves) < magnitude / 2))


@np.errstate(all="ignore")
def sampled(first: Source, samples: Sequence[Source], usual: float) -> Allowance | None:
    """What two more draws would differ by, at the rate of FALSE_ALARMS. None with too few."""
    runs = np.unique([_numbers(x).ravel() for x in (first, *samples)], axis=0)
    distances = np.abs(runs - np.median(runs.real, axis=0)).max(axis=1)
    runs = runs[distances <= _WILD * np.median(distances)] if len(runs) > SAMPLES / 2 else runs
    if len(runs) < _FEWEST_SAMPLES:
        return None
    deviations = runs.std(axis=0, ddof=1)
    # Only the noisiest elements can come near the allowance, and those in step count once.
    noisy = runs[:, deviations >= deviations.max() / 2]
    some = noisy[:, :: noisy.shape[1] // 4096 + 1]
    modes = np.linalg.svd(some - some.mean(axis=0), compute_uv=False) ** 2
    count = noisy.shape[1] if modes[0] < 0.9 * modes.sum() else 1
    needed = _student(FALSE_ALARMS / count, len(runs) - 1) * math.sqrt(2) * deviations.max()
    whole = Allowance(SOURCE, round_up(max(usual, needed)))
    if len(deviations) > _FEW_STATISTICS:
        return whole
    # With a margin, since the noise of a rare event is far from normal, or hasn't shown at all.
    own = np.where(runs.all(axis=0), 2 * needed * deviations / deviations.max(), math.inf)
    atols = tuple(min(whole.atol, round_up(max(usual, x))) for x in own.clip(max=needed).tolist())
    return replace(whole, atols=atols) if min(atols) < whole.atol else whole


def _student(chance: float, freedom: int) -> float:
    """The size that Student's t passes with that chance, by Mickey's approximation."""
    normal = NormalDist().inv_cdf(1 - chance / 2)
    return math.sqrt(freedom * math.expm1(normal**2 * (freedom - 1.5) / (freedom - 1) ** 2))


@np.errstate(all="ignore")
def growing(
    runs: Runs, samples: Sequence[Source], whole: Allowance, usual: float
) -> Allowance | None:
    """`whole` with tighter limits for the start of an axis, if the noise grows along one."""
    if (
        whole.atol < 100 * usual
        or runs.first.sketch_of
        or math.prod(runs.first.shape) > _MOST_ELEMENTS
    ):
        return None
    first = _numbers(runs.first)
    moves = np.zeros(first.shape)
    for other in (runs.baseline, *runs.directed, *runs.random, *runs.others, *samples):
        moves = np.maximum(moves, np.abs(_numbers(other) - first))
    axes = (x for x, side in enumerate(first.shape) if side >= _SHORTEST_AXIS)
    found = filter(None, (_along(axis, moves, whole.atol, usual) for axis in axes))
    growth = max(found, key=lambda x: x.stops[-1] / first.shape[x.axis], default=None)
    return replace(whole, growth=growth, atols=()) if growth else None


def _along(axis: int, moves: Array, whole: float, usual: float) -> Growth | None:
    by_step = np.moveaxis(moves, axis, 0).reshape(moves.shape[axis], -1).max(axis=1)
    so_far = _GROWTH_MARGIN * np.maximum.accumulate(by_step)
    look_ahead = min(_LOOK_AHEAD * len(by_step), np.count_nonzero(so_far < whole) / 8)
    needed = so_far.take(np.arange(len(by_step)) + math.ceil(look_ahead), mode="clip")
    decades = np.ceil(np.log10(np.fmax(needed / usual, 1)))
    levels, counts = np.unique(decades[usual * 10**decades < whole], return_counts=True)
    # A single jump may lie elsewhere on another machine.
    if len(levels) < _FEWEST_DECADES:
        return None
    return Growth(
        axis, tuple(counts.cumsum().tolist()), tuple(round_up(usual * 10**x) for x in levels)
    )


def _numbers(source: Source) -> Array:
    array = gather(source).astype(complex if "complex" in source.dtype else float)
    return np.asarray(np.where(np.abs(array) < 1e300, array, 0))
