"""Detects errors that have a simple form: one factor, one offset, or one place."""

import math

import numpy as np

from pytest_numgold.compare.diagnosis.evidence import Diagnosis, Evidence
from pytest_numgold.compare.diagnosis.picture import spatial_axes
from pytest_numgold.compare.differences import Pattern
from pytest_numgold.values.dtypes import Array

# Fewer elements than this fit a factor or an offset by chance.
_FEWEST = 3
# An error is confined if it lies within one of this many equal parts of an axis.
_PARTS_OF_AN_AXIS = 8
# In a smaller plane, most elements lie on the border.
_SHORTEST_WITH_BORDER = 6


def constant_factor(evidence: Evidence) -> Diagnosis | None:
    """Fit a factor to the first block that isn't zero, and require it to fit all the others."""
    factor = None
    fitted = 0
    for actual, expected in evidence.finite_blocks():
        if factor is None and expected.any():
            scale = np.abs(expected).max()
            direction = np.conj(expected / scale).astype(np.promote_types(actual.dtype, "f8"))
            factor = ((direction * actual).sum() / (direction * expected).sum()).item()
        misfit = np.abs(actual - (factor or 0) * expected).max()
        if not misfit <= _fit_limit(evidence, max(1, abs(factor or 0))):
            return None
        if fitted < _FEWEST:
            fitted += int(np.count_nonzero(expected != 0))
    if factor is None or fitted < _FEWEST:
        return None
    if factor == 0:
        return Diagnosis(Pattern.FACTOR, "a constant factor of 0: every value is now zero")
    # A factor close to 1 needs more digits to show how it differs from 1.
    digits = 4 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)))
    text = f"a constant factor: the values are {factor:.{digits}g} times the reference"
    return Diagnosis(Pattern.FACTOR, text)


def constant_offset(evidence: Evidence) -> Diagnosis | None:
    """Fit an offset to the first block, and require it to fit all the others."""
    offset = None
    for actual, expected in evidence.finite_blocks():
        gaps = actual - expected
        if offset is None:
            offset = gaps.mean().item()
        if not np.abs(gaps - offset).max() <= _fit_limit(evidence, 1) + evidence.eps * abs(offset):
            return None
    if not offset or evidence.size < _FEWEST:
        return None
    text = f"a constant offset: the values are the reference plus {offset:.4g}"
    return Diagnosis(Pattern.OFFSET, text)


def _fit_limit(evidence: Evidence, growth: float) -> float:
    """Return the misfit allowed. A fit must leave only rounding, and little of the error."""
    found = evidence.found
    if not evidence.noise < found.largest_error < math.inf:
        return -1.0  # Nothing fits. A step of one ulp would look like an offset.
    # Integers have no rounding of their own, but they are fitted in float64.
    rounding = evidence.noise * growth if evidence.limits else 1e-9 * found.magnitude
    return min(rounding, found.largest_error / 4)


def confined(evidence: Evidence) -> Diagnosis | None:
    """Detect errors that all lie in a narrow slice, or on the border of the spatial plane."""
    shape = evidence.shape
    if evidence.size < _PARTS_OF_AN_AXIS or not evidence.is_clear_of_noise:
        return None
    plane = spatial_axes(evidence.pair.actual)
    only_border = len(plane) == 2 and min(shape[axis] for axis in plane) >= _SHORTEST_WITH_BORDER
    # These are the corners of the box around the errors so far.
    low, high = list(shape), [-1] * len(shape)
    has_errors = False
    for offset, actual, expected in evidence.changed_blocks():
        places = np.flatnonzero(evidence.clearly_wrong(actual, expected))
        if not places.size:
            continue
        has_errors = True
        index = np.unravel_index(offset + places, shape)
        low = [min(old, int(along.min())) for old, along in zip(low, index, strict=True)]
        high = [max(old, int(along.max())) for old, along in zip(high, index, strict=True)]
        if only_border:
            edges = [_is_near_an_end(index[axis], shape[axis]) for axis in plane]
            only_border = bool((edges[0] | edges[1]).all())
        if not only_border and not _narrow_axes(low, high, shape):
            return None
    if not has_errors:
        return None
    if narrow := _narrow_axes(low, high, shape):
        spans = ", ".join(map(_span, low, high, shape))
        is_edge = any(low[axis] == 0 or high[axis] == shape[axis] - 1 for axis in narrow)
        place = f"{'the edge' if is_edge else 'one'} slice [{spans}]"
    elif plane[0] == len(shape) - 2:
        place = "the edges of the last two axes, as from padding"
    else:
        place = f"the edges of axes {plane[0]} and {plane[1]}, as from padding"
    return Diagnosis(Pattern.CONFINED, f"an error confined to {place}")


def _is_near_an_end(places: Array, side: int) -> Array:
    """Mark the indices near either end of an axis. A wide stencil reaches several cells in."""
    depth = max(1, side // 16)
    return (places < depth) | (places >= side - depth)


def _narrow_axes(low: list[int], high: list[int], shape: tuple[int, ...]) -> list[int]:
    return [
        axis
        for axis, side in enumerate(shape)
        if side > 1 and high[axis] - low[axis] + 1 <= max(1, side // _PARTS_OF_AN_AXIS)
    ]


def _span(first: int, last: int, side: int) -> str:
    """Write a range of indices as a slice. More than half of an axis counts as all of it."""
    if 2 * (last - first + 1) > side:
        return ":"
    return str(first) if first == last else f"{first}:{last + 1}"
