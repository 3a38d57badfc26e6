"""Noise that keeps to a few elements, and so needn't loosen the tolerance of the others."""

import math

import numpy as np
from msgspec.structs import replace

from pytest_numgold.calibration import noise
from pytest_numgold.compare.records import Allowance, Region
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Source, gather

_MOST_ELEMENTS = 1 << 22
_MOST_INDICES = 64
# A region is worth its place in the manifest if it makes the rest this much tighter.
_LEAST_GAIN = 100


@np.errstate(all="ignore")
def confined(
    runs: noise.Runs, scale: noise.Scale, whole: Allowance, usual: float
) -> Allowance | None:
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
    rest = noise.widened(noise.measure_noise(runs, scale, region), usual)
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
