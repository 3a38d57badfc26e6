"""From reruns of a test to the tolerance that its rounding noise calls for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_numgold.compare.records import Allowance
from pytest_numgold.compare.tolerance import round_up
from pytest_numgold.values.dtypes import Array, FloatFormat, arithmetic_dtype
from pytest_numgold.values.leaf import Source

SOURCE = "calibration"

# The largest of many errors varies little between environments; a single error varies a lot.
_MARGIN_FOR_MANY = 4
_MARGIN_FOR_ONE = 12
# Tightening rests on each element's own few samples, so it keeps a wider margin.
_TIGHT_MARGIN = 16
# An element this close to the allowance could be 1% wrong unseen.
_BLIND_RATIO = 100
# 16-bit types are rounded in software, which the rounding mode doesn't reach.
_UNSEEN_STEPS = 16


class Noise(NamedTuple):
    """Largest movements over the array's ordinary elements."""

    centred: float  # of the mean of the two directed runs
    lean: float  # of either directed run
    spread: float  # between the runs that rounded to nearest
    relative: float  # any movement, over its element's size
    residue: float  # any movement that the default tolerance, taken elementwise, doesn't cover
    smallest: float  # the least nonzero size
    moving: int  # how many elements moved
    jumping: int  # how many were left out, since a branch flipped for them


@np.errstate(all="ignore")
def measure_noise(
    reference: Source,
    down: Source,
    up: Source,
    nearest: Sequence[Source],
    limits: FloatFormat,
    tol: float,
    magnitude: float,
) -> Noise:
    """`nearest[0]` ran on one thread like `down` and `up`, so no threading bug parts the three."""
    wide = np.promote_types(arithmetic_dtype(reference.dtype), np.float64)
    peaks, smallest, moving, jumping = np.zeros(5), math.inf, 0, 0
    # Half of the digits; but a result near zero may be all noise, with no digit to lose.
    far = max(math.sqrt(limits.eps) * magnitude, limits.eps ** (2 / 3))
    sources = (reference, down, up, *nearest)
    for blocks in zip(*(source.blocks() for source in sources), strict=True):
        values = [block.astype(wide) for block in blocks]
        keep = np.abs(values[0]) < limits.largest
        ref, low, high, serial, *others = (value[keep] for value in values)
        # Directed errors all lean one way and add up; their mean leaves what nearest would lose.
        centred = np.abs((low - serial) / 2 + (high - serial) / 2)
        lesser, lean = np.sort([np.abs(low - serial), np.abs(high - serial)], axis=0)
        spread = np.max([np.abs(run - ref) for run in (serial, *others)], axis=0)
        # Noise moves an element in every run. A far move in one direction alone is a flipped
        # branch, such as int(1 / 0.1) rounded down, and no other machine would take it.
        jumps = (far < lean) & (lean < math.inf) & (np.maximum(lesser, spread) <= tol * magnitude)
        centred[jumps] = lean[jumps] = 0
        jumping += int(np.count_nonzero(jumps))
        moved, sizes = np.maximum(lean, spread), np.abs(ref)
        normal = moved > limits.tiny
        relative = moved[normal] / sizes[normal]
        residue = moved[_TIGHT_MARGIN * moved > tol * sizes]
        peaks = np.maximum(peaks, [_peak(x) for x in (centred, lean, spread, relative, residue)])
        smallest = min(smallest, float(sizes[sizes > 0].min(initial=math.inf)))
        moving += int(np.count_nonzero(moved))
    return Noise._make([*map(float, peaks), smallest, moving, jumping])


def _peak(values: Array) -> float:
    return float(values.max(initial=0))


def explained_spread(noise: Noise, usual: float, limits: FloatFormat, magnitude: float) -> float:
    """The most that rounding can part two widths by. `usual` is the default allowance."""
    unseen = min(_UNSEEN_STEPS * limits.eps, math.sqrt(limits.eps)) * magnitude
    return max(usual, unseen, 2 * _margin(noise) * noise.centred, _bad_luck(noise))


def widened(noise: Noise, usual: float) -> Allowance:
    """The default allowance, or more where the noise calls for it."""
    needed = max(_margin(noise) * max(noise.centred, noise.spread), _bad_luck(noise))
    return Allowance(SOURCE, round_up(max(usual, needed)))


def tightened(noise: Noise, scaled: Allowance, limits: FloatFormat, tol: float) -> Allowance:
    """An elementwise allowance where `scaled` is blind to small elements that held steady."""
    if not noise.lean or noise.jumping or noise.smallest > _BLIND_RATIO * scaled.atol:
        return scaled
    flushed = _TIGHT_MARGIN * limits.tiny
    rtol = max(tol, _TIGHT_MARGIN * noise.relative)
    if rtol <= math.sqrt(tol):
        return Allowance(SOURCE, round_up(flushed), round_up(rtol), scaled.atol)
    atol = max(flushed, _TIGHT_MARGIN * noise.residue)
    if atol * _BLIND_RATIO <= scaled.atol:
        return Allowance(SOURCE, round_up(atol), tol, scaled.atol)
    return scaled


def _bad_luck(noise: Noise) -> float:
    """With few elements, `centred` may be far too small by chance, or cancel outright."""
    cancelled = noise.centred <= noise.lean * 1e-5
    bound = noise.lean if cancelled else min(noise.lean, 100 * noise.centred)
    return bound / max(1, noise.moving) ** 2


def _margin(noise: Noise) -> float:
    return max(_MARGIN_FOR_MANY, _MARGIN_FOR_ONE / max(1, noise.moving) ** 0.25)
