"""Guesses from an error's size alone whether it is rounding, for when no rerun can measure that.

The guess has two bounds, both as shares of an array's magnitude. An error below the first looks
like rounding, and one above the second can't be. Between them, only a measurement can tell.
"""

import math

from pytest_numgold.values.dtypes import float_format

# Summing in another order moves an ordinary result by a few eps. This leaves room for long sums.
_USUAL_EPS = 64
# One layer of a network has a single sum, so it needs less of that room.
_ONE_LAYER_EPS = 16
# Results of 16 bits are summed in float32 and rounded once, so they move far fewer of their steps.
_USUAL_EPS_IN_16_BITS = 2
_FLOAT16_EPS = 2.0**-10
# A wider result has usually passed through float64 on its way.
_FLOAT64_EPS = 2.0**-52


def usual_rounding(dtype: str) -> float:
    """Return how far rounding moves an ordinary result. It doesn't move integers."""
    limits = float_format(dtype)
    if limits is None:
        return 0.0
    if limits.eps >= _FLOAT16_EPS:
        return _USUAL_EPS_IN_16_BITS * limits.eps
    return _USUAL_EPS * max(limits.eps, _FLOAT64_EPS)


def clear_of_rounding(dtype: str) -> float:
    """Return an error that the rounding of one layer seldom reaches."""
    limits = float_format(dtype)
    eps = max(limits.eps, _FLOAT64_EPS) if limits else 0.0
    return min(usual_rounding(dtype), _ONE_LAYER_EPS * eps)


def most_rounding(dtype: str) -> float:
    """Return the most that another order of summation explains, which is half of the digits."""
    limits = float_format(dtype)
    return math.sqrt(limits.eps) if limits else 0.0


def looks_like_rounding(error: float, magnitude: float, dtype: str) -> bool:
    """Tell whether an error is so small that a search for a cause should look elsewhere first."""
    return bool(error <= usual_rounding(dtype) * magnitude)


def could_be_rounding(error: float, magnitude: float, dtype: str) -> bool:
    """Tell whether an error is too small to be called a bug without a measurement."""
    return bool(error <= most_rounding(dtype) * magnitude)
