"""This finds where in an array the error lies."""

import math

import numpy as np

from pytest_numgold.noise.accuracy import Assessment, Fault
from pytest_numgold.report.accuracy import Place
from pytest_numgold.values.dtypes import Array

_FEW = 8  # elements, which a message lists
_USUAL_SCORE = 2  # a slice of right elements stays below this root mean square
_MOST_OF_AXIS = 0.75  # with more of its slices, the error is everywhere


@np.errstate(all="ignore")
def place_of(scores: Array, is_beyond: Array, assessed: Assessment) -> Place:
    """Return the smallest description that covers the errors."""
    if assessed.fault is Fault.NOT_FINITE:
        is_beyond = np.isinf(scores)
    indices = np.argwhere(is_beyond.reshape(scores.shape))
    if assessed.is_factor:
        return Place(factor=1 + assessed.factor)
    if assessed.fault is not Fault.OVERALL and 0 < len(indices) <= _FEW:
        return Place(elements=[tuple(index) for index in indices.tolist()])
    best = Place(scattered=len(indices) if assessed.fault is not Fault.OVERALL else 0)
    least = _MOST_OF_AXIS
    for axis, length in enumerate(scores.shape):
        others = tuple(x for x in range(scores.ndim) if x != axis)
        is_off = np.sqrt(np.square(scores).mean(others)) > _USUAL_SCORE
        is_off[indices[:, axis]] = True
        share = float(is_off.mean()) if length > 1 else math.inf
        if 0 < share <= least:
            best, least = Place(axis=axis, slices=np.flatnonzero(is_off).tolist()), share
    return best
