"""Where an array's errors lie and how large they are, small enough to draw."""

import math

import numpy as np

from pytest_numgold.compare.arrays import Pair, block_errors, ulp
from pytest_numgold.compare.differences import Picture
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import paired_blocks

_GRID_SIDE = 32
_CURVE_POINTS = 128
_ULP_EDGES = np.array([0, *(4.0**power for power in range(12))])


@np.errstate(all="ignore")
def draw(pair: Pair) -> Picture:
    """The last axis runs across and all the others run down. Integers count 1 as an ulp."""
    sides = [side for side in pair.actual.shape if side > 1] or [1]
    height, width = math.prod(sides[:-1]), sides[-1]
    rows = min(height, _GRID_SIDE)
    columns = min(width, _CURVE_POINTS if rows == 1 else _GRID_SIDE)
    grid, non_finite = np.zeros((rows, columns)), np.zeros((rows, columns), bool)
    counts = np.zeros(len(_ULP_EDGES) + 1, np.int64)
    for offset, *blocks in paired_blocks(pair.actual, pair.expected, pair.changed_blocks):
        actual, expected = pair.widen(*blocks)
        errors = block_errors(actual, expected, pair.dtype)[0].astype(np.float64)
        places = np.flatnonzero(errors)
        errors = errors[places]
        down, across = np.divmod(offset + places, width)
        cells, is_finite = (down * rows // height, across * columns // width), np.isfinite(errors)
        np.maximum.at(grid, cells, np.where(is_finite, errors, 0))
        np.logical_or.at(non_finite, cells, ~is_finite)
        if float_format(pair.dtype):
            errors = errors / ulp(np.abs(expected[places]), pair.dtype)
        counts += np.bincount(np.searchsorted(_ULP_EDGES, errors), minlength=len(counts))
    counts[0] = height * width - counts[1:].sum()
    marked = [(row, column) for row, column in np.argwhere(non_finite).tolist()]
    return Picture(grid.tolist(), counts.tolist(), marked)
