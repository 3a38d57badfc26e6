"""These tolerances are for chaotic results: paths whose noise grows, and their statistics."""

import math
from collections.abc import Iterable
from itertools import islice
from statistics import NormalDist

import numpy as np
from msgspec.structs import replace

from pytest_numgold.compare.diagnosis.causes import coarsest_fit
from pytest_numgold.compare.differences import Allowance, Growth
from pytest_numgold.compare.tolerance import round_up
from pytest_numgold.noise.measure import Noise
from pytest_numgold.noise.tolerance import SOURCE
from pytest_numgold.values.dtypes import Array, float_format
from pytest_numgold.values.leaf import Shape, Source

# With so many samples, the allowance is about 5 standard errors at the rate of false alarms below.
SAMPLES = 24
FALSE_ALARMS = 1 / 1000  # for each array, if its noise is normal
# An array of more elements gives samples enough in one run.
MOST_SAMPLED = 4096

# Student's t is too wide to be of use with fewer samples that differ.
_FEWEST_SAMPLES = 5
# An array of no more elements may list several statistics, each with its own noise.
_FEW_STATISTICS = 32
# A sample that is so many median deviations out has flipped a branch.
_WILD = 12
# If the noise of so many elements is as large as they are, no sample can help.
_LARGE = 100
# Elements are in step if one mode has this share of their variance.
_ONE_MODE = 0.9
# Noise counts as chaotic from half of the digits, but never below these shares of the magnitude:
# ill-conditioned solves reach the first, and tiny results often reach the second.
LEAST_SHARE = 1e-6
_LEAST_SHARE_IF_TINY = 1e-4
# A shorter axis lists components and not steps.
_SHORTEST_AXIS = 8
# Noise that grows by fewer decades is a single jump, which may lie elsewhere on another machine.
_FEWEST_DECADES = 3
# The noise of a step is a single sample, and it is amplified.
_GROWTH_MARGIN = 16
# Noise grows in bursts, which another run may meet earlier. So each step allows for the noise this
# share of the axis later, or an eighth of the steps in which it grows if that is less.
_LOOK_AHEAD = 0.02


def coarsest_eps(sources: Iterable[Source]) -> float:
    """Return the eps of a 16-bit type that any array fits, as under autocast, or else 0.

    The noise of that type reaches the other arrays too.
    """
    eps = 0.0
    for source in sources:
        if float_format(source.dtype) and not source.sketch_of:
            fit = coarsest_fit(islice(source.blocks({0}), 1), source.dtype)
            limits = float_format(fit or source.dtype)
            if limits and limits.is_narrow:
                eps = max(eps, limits.eps)
    return eps


def is_chaotic(noise: Noise, coarsest: float) -> bool:
    """Tell whether two runs each took half of an array's digits.

    Its noise is then no longer a sum of small errors, so a few probes say little about it.
    """
    if noise.elements is None or noise.runs is None or noise.runs.shape[1] > MOST_SAMPLED:
        return False
    limits, magnitude, _ = noise.scale
    farthest = noise.elements.farthest.max(initial=0)
    if noise.scale.may_be_zero and not farthest < magnitude / 10:
        return False
    if noise.runs.shape[1] >= _LARGE and not farthest < magnitude / 2:
        return False
    floor = _LEAST_SHARE_IF_TINY if noise.scale.may_be_zero else LEAST_SHARE
    least = max(math.sqrt(max(limits.eps, coarsest)), floor) * magnitude
    return bool(noise.elements.second_farthest.max(initial=0) > least)


@np.errstate(all="ignore")
def sampled(noise: Noise, usual: float) -> Allowance | None:
    """Return what two more runs would differ by, at the rate of FALSE_ALARMS.

    The directed probes count as samples too, since a chaotic result forgets how it was pushed.
    Return None if too few runs differ.
    """
    assert noise.runs is not None
    runs = np.unique(
        np.where(np.abs(noise.runs) < noise.scale.limits.largest, noise.runs, 0), axis=0
    )
    if len(runs) > SAMPLES / 2:
        distances = np.abs(runs - np.median(runs.real, axis=0)).max(axis=1)
        runs = runs[distances <= _WILD * np.median(distances)]
    if len(runs) < _FEWEST_SAMPLES:
        return None
    deviations = runs.std(axis=0, ddof=1)
    # Only the noisiest elements can come near the allowance, and those in step count once.
    noisy = runs[:, deviations >= deviations.max() / 2]
    modes = np.linalg.svd(noisy - noisy.mean(axis=0), compute_uv=False) ** 2
    count = noisy.shape[1] if modes[0] < _ONE_MODE * modes.sum() else 1
    needed = _student(FALSE_ALARMS / count, len(runs) - 1) * math.sqrt(2) * deviations.max()
    whole = Allowance(SOURCE, round_up(max(usual, needed)))
    if len(deviations) > _FEW_STATISTICS:
        return whole
    # Each gets twice its share, since the noise of a rare event is far from normal. That of one
    # which was ever zero may not have shown at all.
    own = np.where(runs.all(axis=0), 2 * needed * deviations / deviations.max(), math.inf)
    atols = tuple(min(whole.atol, round_up(max(usual, x))) for x in own.clip(max=needed).tolist())
    return replace(whole, atols=atols) if min(atols) < whole.atol else whole


def _student(chance: float, freedom: int) -> float:
    """Return the size that Student's t passes with that chance, by Mickey's approximation."""
    normal = NormalDist().inv_cdf(1 - chance / 2)
    return math.sqrt(freedom * math.expm1(normal**2 * (freedom - 1.5) / (freedom - 1) ** 2))


@np.errstate(all="ignore")
def growing(noise: Noise, shape: Shape, whole: Allowance, usual: float) -> Allowance | None:
    """Return `whole` with tighter limits for the start of an axis, if the noise grows along one."""
    assert noise.elements is not None
    moves = np.nan_to_num(noise.elements.farthest, nan=math.inf).reshape(shape)
    axes = [axis for axis, length in enumerate(shape) if length >= _SHORTEST_AXIS]
    growths = filter(None, (_along(axis, moves, whole.atol, usual) for axis in axes))
    growth = max(growths, key=lambda x: x.stops[-1] / shape[x.axis], default=None)
    return replace(whole, growth=growth, atols=()) if growth else None


def _along(axis: int, moves: Array, whole: float, usual: float) -> Growth | None:
    by_step = np.moveaxis(moves, axis, 0).reshape(moves.shape[axis], -1).max(axis=1)
    so_far = _GROWTH_MARGIN * np.maximum.accumulate(by_step)
    look_ahead = min(_LOOK_AHEAD * len(by_step), np.count_nonzero(so_far < whole) / 8)
    needed = so_far.take(np.arange(len(by_step)) + math.ceil(look_ahead), mode="clip")
    decades = np.ceil(np.log10(np.fmax(needed / usual, 1)))
    levels, counts = np.unique(decades[usual * 10**decades < whole], return_counts=True)
    if len(levels) < _FEWEST_DECADES:
        return None
    atols = tuple(round_up(usual * 10**level) for level in levels)
    return Growth(axis, tuple(counts.cumsum().tolist()), atols)
