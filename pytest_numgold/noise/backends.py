"""These functions take NumPy's arrays and torch's alike, so that a GPU reduces its own results."""

import math
import sys
from typing import Any

import numpy as np

from pytest_numgold.values.dtypes import Array

# This is an array of float64 or of bools, on the host or on a GPU.
Numbers = Any


def library_of(array: Numbers) -> Any:
    """Return NumPy or torch, for the functions that both have under one name."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def on_host(array: Numbers) -> Array:
    host: Array = array if library_of(array) is np else array.cpu().numpy()
    return host


def count_of(array: Numbers) -> int:
    return math.prod(array.shape)


def largest(sizes: Numbers) -> float:
    return float(sizes.max()) if count_of(sizes) else 0.0


def mean(array: Numbers) -> float:
    return float(array.mean()) if count_of(array) else 0.0


def norm(sizes: Numbers) -> float:
    """Return the Euclidean norm of some sizes, also where their squares would overflow."""
    top = largest(sizes)
    if not 0 < top < math.inf:
        return top
    return top * math.sqrt(float(((sizes / top) ** 2).sum()))


def rms(sizes: Numbers) -> float:
    return norm(sizes) / math.sqrt(count_of(sizes) or 1)
