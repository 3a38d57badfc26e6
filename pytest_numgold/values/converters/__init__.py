"""This is the one table that says which nest stands for a value of each type."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from pytest_numgold.values.converters import (
    arrow,
    containers,
    distributed,
    fits,
    fitted,
    hdf5,
    jax,
    netcdf,
    objects,
    pandas,
    pillow,
    scipy,
    tensors,
    times,
    transformers,
    units,
    xarray,
    zarr,
)
from pytest_numgold.values.converters.converter import Converter

__tracebackhide__ = True

T = TypeVar("T")

# The walk's own types, which every converter's result ends in.
PLAIN_TYPES = frozenset(
    {np.ndarray, dict, list, tuple, bool, int, float, complex, str, bytes, type(None)}
)

# The first row that accepts a class converts it, so the general ones come last.
_TABLE = (
    *distributed.CONVERTERS,
    *containers.CONVERTERS,
    *hdf5.CONVERTERS,
    *netcdf.CONVERTERS,
    *fits.CONVERTERS,
    *zarr.CONVERTERS,
    *tensors.CONVERTERS,
    *scipy.CONVERTERS,
    *fitted.CONVERTERS,
    *pandas.CONVERTERS,
    *xarray.CONVERTERS,
    *units.CONVERTERS,
    *arrow.CONVERTERS,
    *pillow.CONVERTERS,
    *transformers.CONVERTERS,
    *times.CONVERTERS,
    *objects.CONVERTERS,
    *jax.CONVERTERS,
)

_registered: dict[type, Callable[[Any], Any]] = {}


def register_type(cls: type[T], function: Callable[[T], object]) -> None:
    """Store each instance of `cls`, or of a subclass, as the nest that `function(value)` returns.

    It replaces the built-in conversion of the class, and an earlier registration.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class first, not {cls!r}")
    if cls in PLAIN_TYPES or cls is object:
        raise ValueError(
            f"{cls.__name__} can't be registered, because values are made of it. "
            "Register a class of your own."
        )
    if not callable(function):
        raise TypeError(f"register_type takes a function of one value second, not {function!r}")
    _registered[cls] = function
    find.cache_clear()


@lru_cache(maxsize=1024)
def find(cls: type) -> Converter | None:
    """Return the converter of a class, if it has one."""
    if cls in PLAIN_TYPES:
        return None
    return registered(cls) or next((row for row in _TABLE if row.accepts(cls)), None)


def registered(cls: type) -> Converter | None:
    """Return the converter that the user has registered for a class or for its nearest base."""
    if not _registered or cls in PLAIN_TYPES:
        return None
    # An abstract class may claim a class without being among its bases.
    for base in (*cls.__mro__, *_registered):
        if base in _registered and issubclass(cls, base):
            return Converter(lambda _: True, partial(_call_registered, _registered[base]))
    return None


def _call_registered(function: Callable[[Any], Any], value: object) -> Any:
    nest = function(value)
    if nest is None or type(nest) is type(value):
        raise TypeError(
            f"the function registered for {type(value).__qualname__} returned "
            f"{'None' if nest is None else 'the same type'}. "
            "It must return arrays, numbers, lists or a dict that stand for the value."
        )
    return nest
