"""From reruns of a test to the tolerance that its rounding noise calls for."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pytest_numgold.compare.arrays import Pair, in_region
from pytest_numgold.compare.differences import Allowance, Region
from pytest_numgold.compare.tolerance import EXACT, round_up
from pytest_numgold.values.dtypes import Array, FloatFormat, arithmetic_dtype
from pytest_numgold.values.leaf import Source, gather

SOURCE = "calibration"

# The largest of many errors varies little between environments; a single error varies a lot.
_MARGIN_FOR_MANY = 4
_MARGIN_FOR_ONE = 12
_IN_STEP = 0.9  # a correlation
_DWARFED = 100
# Tightening rests on each element's own few samples, so it keeps a wider margin.
_TIGHT_MARGIN = 16
# An element this close to the allowance could be 1% wrong unseen.
_BLIND_RATIO = 100
# 16-bit types are rounded in software, which the rounding mode doesn't reach.
_UNSEEN_STEPS = 16

_MOST_ELEMENTS = 1 << 22
_MOST_INDICES = 64
# A region is worth its place in the manifest if it makes the rest this much tighter.
_LEAST_GAIN = 100

_LABEL_NAME = re.compile(
    r"(?<![a-z])(label|token|id|class|ind(ex|ices)|idx|arg(m|s)|sequence|pred|cluster|categor"
    r"|segment|mask|status|code|rank|order)",
    re.IGNORECASE,
)
_COUNT_NAME = re.compile(
    r"iter|step|count|eval|calls|hist|(?<![a-z])n(it|[fjh]ev|lu)", re.IGNORECASE
)
_FEWEST_LEVELS = 64
_MOST_PIXEL_STEPS = 2
_MARGIN = 3


class Noise(NamedTuple):
    """Largest movements over the array's ordinary elements."""

    centred: float  # of the mean of the two directed runs, or of a random one
    lean: float  # of any probe
    spread: float  # between the runs that rounded to nearest
    relative: float  # any movement, over its element's size
    residue: float  # any movement that the default tolerance, taken elementwise, doesn't cover
    smallest: float  # the least nonzero size
    moving: int  # how many elements moved
    is_one_mode: bool  # all moved in step, as when one error is amplified: a single sample
    jumping: int  # how many were left out, since a branch flipped for them


class Runs(NamedTuple):
    """One array from each run. There is a pair of directed probes, or of random ones, or both."""

    first: Source
    baseline: Source  # rounded to nearest, and on one thread like the probes if any run was
    directed: Sequence[Source]
    random: Sequence[Source]
    others: Sequence[Source]  # at the other widths, and repeated


class Scale(NamedTuple):
    limits: FloatFormat
    tol: float
    magnitude: float


@np.errstate(all="ignore")
def measure_noise(runs: Runs, scale: Scale, outside: Region | None = None) -> Noise:
    limits, tol, magnitude = scale
    wide = np.promote_types(arithmetic_dtype(runs.first.dtype), np.float64)
    peaks, smallest, moving, jumping, offset = np.zeros(5), math.inf, 0, 0, 0
    products = np.zeros((2, 2))
    # Half of the digits; but a result near zero may be all noise, with no digit to lose.
    far = max(math.sqrt(limits.eps) * magnitude, limits.eps ** (2 / 3))
    sources = (runs.first, runs.baseline, *runs.directed, *runs.random, *runs.others)
    for blocks in zip(*(source.blocks() for source in sources), strict=True):
        values = [block.astype(wide) for block in blocks]
        keep = np.abs(values[0]) < limits.largest
        if outside:
            keep &= ~in_region(outside, runs.first.shape, offset, len(keep))
        offset += len(keep)
        ref, serial, *rest = (value[keep] for value in values)
        moves = np.array([run - serial for run in rest[: len(runs.directed) + len(runs.random)]])
        directed, random = moves[: len(runs.directed)], np.abs(moves[len(runs.directed) :])
        # Directed errors all lean one way and add up; their mean leaves what nearest would lose.
        centred = np.maximum(np.abs((directed / 2).sum(axis=0)), random.max(axis=0, initial=0))
        lean = np.abs(moves).max(axis=0)
        lesser = np.max([np.abs(x).min(axis=0) for x in (directed, random) if len(x) == 2], axis=0)
        spread = np.max([np.abs(run - ref) for run in (serial, *rest[len(moves) :])], axis=0)
        # Noise moves an element in both runs of a pair. A far move in one alone is a flipped
        # branch, such as int(1 / 0.1) rounded down, and no other machine would take it.
        jumps = (far < lean) & (lean < math.inf) & (np.maximum(lesser, spread) <= tol * magnitude)
        centred[jumps] = lean[jumps] = 0
        jumping += int(np.count_nonzero(jumps))
        if len(directed):
            # The mean and the lean of independent errors have nothing to do with each other.
            pair = np.array([directed[0] + directed[1], directed[0] - directed[1]])[:, ~jumps]
            products += (pair @ pair.conj().T).real
        moved, sizes = np.maximum(lean, spread), np.abs(ref)
        normal = moved > limits.tiny
        relative = moved[normal] / sizes[normal]
        residue = moved[_TIGHT_MARGIN * moved > tol * sizes]
        peaks = np.maximum(peaks, [_peak(x) for x in (centred, lean, spread, relative, residue)])
        smallest = min(smallest, float(sizes[sizes > 0].min(initial=math.inf)))
        moving += int(np.count_nonzero(moved))
    return Noise._make([*map(float, peaks), smallest, moving, _are_in_step(products), jumping])


def _are_in_step(products: Array) -> bool:
    """From the inner products of the sum and the difference of the two directed moves."""
    (of_sum, mixed), (_, of_difference) = products
    lesser, greater = (of_sum + of_difference + sign * 2 * abs(mixed) for sign in (-1, 1))
    # If one dwarfs the other, as when a solver takes another path, both are that one move.
    is_one_sided = lesser * _DWARFED**2 < greater
    return bool(mixed**2 > _IN_STEP**2 * of_sum * of_difference and not is_one_sided)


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
    samples = 1 if noise.is_one_mode else max(1, noise.moving)
    return max(_MARGIN_FOR_MANY, _MARGIN_FOR_ONE / float(samples**0.25))


@np.errstate(all="ignore")
def confined(runs: Runs, scale: Scale, whole: Allowance, usual: float) -> Allowance | None:
    """`whole` is what the noisiest elements need."""
    if whole.atol < _LEAST_GAIN * usual or not 2 <= math.prod(runs.first.shape) <= _MOST_ELEMENTS:
        return None
    first = _wide(runs.first)
    probes = (*runs.directed, *runs.random, runs.baseline)
    moves = np.sort([np.nan_to_num(np.abs(_wide(x) - first)) for x in probes], axis=0)
    # An element that only one probe moved may be any element on another machine.
    noisy = moves[-2] > max(usual, _LEAST_GAIN**1.5 * float(np.quantile(moves[-1], 0.4)))
    if not (region := _box(noisy)):
        return None
    rest = widened(measure_noise(runs, scale, region), usual)
    if rest.atol * _LEAST_GAIN > whole.atol:
        return None
    return replace(rest, region=region, region_atol=whole.atol)


def _wide(source: Source) -> Array:
    return gather(source).astype(complex if "complex" in source.dtype else float)


def _box(noisy: Array) -> Region | None:
    """The rows and columns that hold the noisy elements, if those are few and fill them."""
    if not noisy.any():
        return None
    sides = [np.unique(along) for along in np.nonzero(noisy)]
    region = tuple(
        tuple(side.tolist()) if len(side) <= min(length / 2, _MOST_INDICES) else None
        for side, length in zip(sides, noisy.shape, strict=True)
    )
    size = math.prod(len(x) if x else n for x, n in zip(region, noisy.shape, strict=True))
    return region if 2 * size <= noisy.size and size <= 4 * noisy.sum() else None


class CountNoise(NamedTuple):
    moved: float
    allowed: float = 0.0


def measure_count(
    first: Source, probed: Sequence[Source], others: Sequence[Source], name: str
) -> CountNoise:
    """Only what the probes move is noise. `others` ran at other widths, or a second time."""
    by_probes, by_others = (
        max((Pair(x, first).measure("", EXACT, 0.0).largest_error for x in runs), default=0.0)
        for runs in (probed, others)
    )
    if not by_probes or first.sketch_of or _LABEL_NAME.search(name):
        return CountNoise(by_probes)
    values, moved = gather(first), max(by_probes, min(by_others, _MARGIN * by_probes))
    is_image = first.dtype in ("uint8", "int8") and len(np.unique(values)) >= _FEWEST_LEVELS
    if is_image and moved <= _MOST_PIXEL_STEPS:
        return CountNoise(moved, moved)
    # A near tie has two outcomes, so a third one close by shows a count.
    outcomes = {gather(x).item() for x in (first, *probed, *others)} if values.size == 1 else set()
    if (_COUNT_NAME.search(name) or len(outcomes) > 2) and _MARGIN * moved < values.max():
        return CountNoise(moved, _MARGIN * moved)
    return CountNoise(moved)
