"""Sums up where an array's errors lie and how large they are, small enough to draw."""

import math
import re

import numpy as np

from pytest_numgold.compare.arrays import Pair, block_errors, ulp
from pytest_numgold.compare.differences import Difference, Picture
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.statistics import summarize
from pytest_numgold.compare.tolerance import resolve
from pytest_numgold.values.dtypes import Array, dtype_name, float_format
from pytest_numgold.values.leaf import Leaf, Source, paired_blocks

# A report holds a picture for each failure, so a picture has few cells or points.
_GRID_SIDE = 32
_CURVE_POINTS = 128
_ULP_EDGES = np.array([0, *(4.0**power for power in range(12))])
# A last axis this short holds the colours of an image, as in RGBA.
_MOST_CHANNELS = 4
# An axis with another name, such as "time", is sliced however short it is.
_COLOURS = re.compile(r"axis \d|c$|chan|band|colou?r|rgb", re.IGNORECASE)
_SPATIAL = re.compile(r"lat\w*|lon\w*|[xy]|height|width|south_north|west_east", re.IGNORECASE)


def spatial_axes(source: Source) -> list[int]:
    """Return up to two axes to draw: by their names, or else the last before any colours."""
    axes = [axis for axis, side in enumerate(source.shape) if side > 1]
    named = [axis for axis in axes if _SPATIAL.fullmatch(_name_of(source, axis))]
    if len(named) >= 2:
        return named[-2:]
    has_channels = len(axes) > 2 and source.shape[axes[-1]] <= _MOST_CHANNELS
    return axes[-3:-1] if has_channels else axes[-2:]


def _holds_colours(source: Source, axis: int) -> bool:
    return source.shape[axis] <= _MOST_CHANNELS and bool(_COLOURS.match(_name_of(source, axis)))


def _name_of(source: Source, axis: int) -> str:
    names = (source.axes.names if isinstance(source, Leaf) and source.axes else None) or ()
    return names[axis] if axis < len(names) and not names[axis].isdecimal() else f"axis {axis}"


@np.errstate(all="ignore")
def draw(pair: Pair, found: Difference) -> Picture:
    """Draw the plane that holds the worst element, in all colours. Integers count 1 as an ulp."""
    assert found.worst and found.allowance
    shape = pair.actual.shape
    plane = spatial_axes(pair.actual)
    worst = found.worst.index
    height, width = [1, *(shape[axis] for axis in plane)][-2:]
    rows = min(height, _GRID_SIDE)
    columns = min(width, _CURVE_POINTS if rows == 1 else _GRID_SIDE)
    grid = np.zeros((rows, columns))
    non_finite = np.zeros((rows, columns), bool)
    beyond = np.zeros((rows, columns), bool)
    counts = np.zeros(len(_ULP_EDGES) + 1, np.int64)
    is_uniform = True
    others = [axis for axis, side in enumerate(shape) if side > 1 and axis not in plane]
    colours = [axis for axis in others if _holds_colours(pair.actual, axis)]
    others = [axis for axis in others if axis not in colours]
    for offset, *blocks in paired_blocks(pair.actual, pair.expected, pair.changed_blocks):
        actual, expected = pair.widen(*blocks)
        errors = block_errors(actual, expected, pair.dtype)[0].astype(np.float64)
        limits = pair.limits(found.allowance, offset, expected)
        places = np.flatnonzero(errors)
        is_uniform &= not limits.ndim
        steps = 1
        if float_format(pair.dtype):
            steps = ulp(np.abs(expected[places]), found.computed_in or pair.dtype)
        counts += np.bincount(
            np.searchsorted(_ULP_EDGES, errors[places] / steps), minlength=len(counts)
        )
        for axis in others:
            places = places[np.unravel_index(offset + places, shape)[axis] == worst[axis]]
        index = np.unravel_index(offset + places, shape)
        down, across = [np.zeros_like(places), *(index[axis] for axis in plane)][-2:]
        cells = (down * rows // height, across * columns // width)
        is_finite = np.isfinite(errors[places])
        np.maximum.at(grid, cells, np.where(is_finite, errors[places], 0))
        np.logical_or.at(non_finite, cells, ~is_finite)
        np.logical_or.at(beyond, cells, (errors > limits)[places])
    counts[0] = math.prod(shape) - counts[1:].sum()
    return Picture(
        errors=grid.tolist(),
        ulps=counts.tolist(),
        non_finite=_cells(non_finite),
        beyond=_cells(beyond),
        limit=found.worst.allowed if is_uniform else None,
        axes=[(_name_of(pair.actual, axis), shape[axis]) for axis in plane],
        at=", ".join(f"{_name_of(pair.actual, axis)} = {worst[axis]}" for axis in others),
        over=" and ".join(_name_of(pair.actual, axis) for axis in colours),
    )


def drawn_difference(actual: Array, expected: Array, defaults: Defaults) -> Difference | None:
    """Compare two arrays of one shape by the default tolerance, and draw their errors."""
    if any(array.dtype.kind in "OmM" for array in (actual, expected)):
        return None
    new, old = (Leaf(array, dtype_name(array.dtype)) for array in (actual, expected))
    pair, magnitude = Pair(new, old), summarize(old).magnitude
    found = pair.measure("", resolve(pair.dtype, magnitude, {}, defaults), magnitude)
    if found.worst and spatial_axes(pair.actual):
        found.picture = draw(pair, found)
    return found


def _cells(marked: Array) -> list[tuple[int, int]]:
    return [(row, column) for row, column in np.argwhere(marked).tolist()]
