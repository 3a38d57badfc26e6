"""These functions turn the noise of an array into the error that another machine may make."""

import math
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from pytest_numgold.compare import shifts
from pytest_numgold.compare.arrays import in_region
from pytest_numgold.compare.differences import Allowance, Region
from pytest_numgold.compare.tolerance import round_up
from pytest_numgold.noise.measure import MARGIN_BY_ELEMENT, Noise
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Shape

SOURCE = "calibration"
# No kernel's order of summation varies a result by this share of its magnitude.
UNSEEDED_SHARE = 0.05
# Noise by element takes several copies of an array, so only one of up to so many gets it.
MOST_ELEMENTS = 1 << 22
# An allowance by region or by step is worth its place in the manifest from this gain on.
LEAST_GAIN = 100

# An element this close to the allowance could be 1% wrong unseen.
_BLIND_RATIO = 100
# 16-bit types are rounded in software, where only torch's probe reaches, by up to so many steps.
_UNSEEN_STEPS = 16
# One error in a hundred is this much smaller than is usual, by chance.
_LUCK = 100
# A manifest lists no more rows or columns of a region.
_MOST_INDICES = 64
# The quiet elements set the usual noise. A region holds at most half, so this quantile is outside.
_QUIET_QUANTILE = 0.4
# The gap between two values is a sample of both their errors, so it needs no wider margin.
_ADVISED_MARGIN = 4
# Another machine may move twice as many elements clearly as the probes moved half as far.
_MORE_SHAKY = 2
# An array that is zero but for rounding needs a floor, once its own tolerance would pass 0.1%.
_LARGEST_ADVISED_TOL = 1e-3


def explained_spread(noise: Noise, usual: float) -> float:
    """Return the most that rounding can part two widths by. `usual` is the default allowance."""
    limits, magnitude, _ = noise.scale
    unseen = min(_UNSEEN_STEPS * limits.eps, math.sqrt(limits.eps)) * magnitude
    return max(usual, unseen, 2 * noise.margin * noise.centred, _bad_luck(noise))


def widened(noise: Noise, usual: float) -> Allowance:
    """Return the default allowance, or more where the noise calls for it."""
    needed = max(noise.margin * max(noise.centred, noise.spread), _bad_luck(noise))
    return Allowance(SOURCE, round_up(max(usual, needed)))


def tightened(noise: Noise, scaled: Allowance) -> Allowance:
    """Return an allowance by element, where `scaled` is blind to small ones that held steady."""
    if noise.unreached or noise.jumping or not noise.lean:
        return scaled
    if noise.smallest > _BLIND_RATIO * scaled.atol:
        return scaled
    limits, _, tol = noise.scale
    flushed = MARGIN_BY_ELEMENT * limits.tiny
    rtol = max(tol, MARGIN_BY_ELEMENT * noise.relative)
    if rtol <= math.sqrt(tol):
        return Allowance(SOURCE, round_up(flushed), round_up(rtol), scaled.atol)
    atol = max(flushed, MARGIN_BY_ELEMENT * noise.residue)
    if atol * _BLIND_RATIO <= scaled.atol:
        return Allowance(SOURCE, round_up(atol), tol, scaled.atol)
    return scaled


def of_unmoved(noise: Noise, usual: float) -> Allowance | None:
    """Return an allowance by element for an array that every probe reached and none moved.

    Return None if its elements are so alike in size that the default does as well.
    """
    limits, _, tol = noise.scale
    has_small_elements = LEAST_GAIN * tol * noise.smallest <= usual
    if noise.unreached or noise.jumping or not has_small_elements:
        return None
    # A zero has no size of its own, so it is held to what the smallest element is.
    atol = max(MARGIN_BY_ELEMENT * limits.tiny, tol * noise.smallest)
    return Allowance(SOURCE, round_up(atol), tol, round_up(usual))


def with_shifts(noise: Noise, allowance: Allowance) -> Allowance:
    """Let no more elements change their size in one direction than its noise could account for."""
    share = max(shifts.USUAL_SHARE, round_up(_MORE_SHAKY * noise.shaky))
    if not shifts.applies_to(noise.scale.limits) or share >= 1 or allowance.near_zero:
        return allowance
    return replace(allowance, most_shifted=share)


def _bad_luck(noise: Noise) -> float:
    """Return a bound for few elements, whose `centred` may be far too small by chance."""
    bound = noise.lean
    if not noise.has_cancelled:
        bound = min(bound, _LUCK * noise.centred)
    return bound / max(1, noise.moving) ** 2


def confined(noise: Noise, shape: Shape, whole: Allowance, usual: float) -> Allowance | None:
    """Return an allowance that is `whole` only in the few rows or columns that need it."""
    assert noise.elements is not None
    # An element that only one run moved may be any element on another machine.
    quiet = float(np.quantile(noise.elements.farthest, _QUIET_QUANTILE))
    noisy = noise.elements.second_farthest > max(usual, LEAST_GAIN**1.5 * quiet)
    region = _box(noisy.reshape(shape))
    if not region:
        return None
    rest = widened(noise.within(~in_region(region, shape, 0, noisy.size)), usual)
    if rest.atol * LEAST_GAIN > whole.atol:
        return None
    return replace(rest, region=region, region_atol=whole.atol)


def _box(noisy: Array) -> Region | None:
    """Return the rows and columns that hold the noisy elements, if those are few and fill them."""
    if not noisy.any():
        return None
    region: list[tuple[int, ...] | None] = []
    size = 1
    for along, length in zip(np.nonzero(noisy), noisy.shape, strict=True):
        indices = tuple(np.unique(along).tolist())
        is_few = len(indices) <= min(length / 2, _MOST_INDICES)
        region.append(indices if is_few else None)
        size *= len(indices) if is_few else length
    if size > noisy.size / 2 or noisy.sum() < size / 4:
        return None
    return tuple(region)


def agreement_tolerance(arrays: Iterable[tuple[float, Noise, Noise]]) -> tuple[float, float | None]:
    """Return the `tol` and the `floor` with which two values agree on any machine.

    Each array comes with the largest gap between the two, and the noise of the expected and of the
    actual one.
    """
    errors = []
    for gap, expected, actual in arrays:
        error = _ADVISED_MARGIN * max(gap, expected.centred, actual.centred)
        errors.append((error, expected.scale))
    floor = float(f"{max(scale.magnitude for _, scale in errors):.2g}") or 1.0
    scaled = max(error / max(scale.magnitude, scale.limits.tiny) for error, scale in errors)
    floored = max(error for error, _ in errors) / floor
    if scaled > max(_ADVISED_MARGIN * _LARGEST_ADVISED_TOL, 10 * floored):
        return round_up(floored), floor
    return round_up(scaled), None
