"""These are the tables of converters with which formats 1 to 3 were recorded."""

import dataclasses
from functools import lru_cache, partial
from typing import Any

import numpy as np

from pytest_numgold.legacy import containers
from pytest_numgold.values import converters
from pytest_numgold.values.converters import (
    arrow,
    distributed,
    jax,
    objects,
    pandas,
    scipy,
    tensors,
    times,
    transformers,
    units,
    xarray,
)
from pytest_numgold.values.converters.converter import Attributes, Converter, Parts, subclass_of
from pytest_numgold.values.libraries import is_instance


def _without_metadata(row: Converter) -> Converter:
    def convert(value: Any) -> Any:
        nest = row.convert(value)
        if isinstance(nest, Parts) and isinstance(nest.get("attrs"), Attributes):
            del nest["attrs"]
        return nest

    return row._replace(convert=convert)


_FORMAT_3 = (
    *distributed.CONVERTERS,
    *containers.CONVERTERS,
    *tensors.CONVERTERS,
    *scipy.CONVERTERS,
    *map(_without_metadata, pandas.CONVERTERS),
    *xarray.CONVERTERS,
    *map(_without_metadata, units.CONVERTERS),
    *map(_without_metadata, arrow.CONVERTERS),
    containers.IMAGE,
    *transformers.CONVERTERS,
    *times.CONVERTERS,
    *objects.CONVERTERS,
    *jax.CONVERTERS,
)

# Format 2 read these classes as bare numbers or as mappings, if at all.
_NEW_IN_FORMAT_3 = (
    distributed.is_dask,
    subclass_of("awkward", "Array"),
    subclass_of("numpy.random", "BitGenerator"),
    *(row.accepts for row in containers.CONVERTERS),
)


def _column_1(values: Any) -> Any:
    """Convert a column of pandas, with its zone as pandas prints it and unordered categories."""
    dtype = values.dtype
    array = getattr(values, "array", values)
    if is_instance(dtype, "pandas", "DatetimeTZDtype"):
        return times.zoned(values.to_numpy(f"datetime64[{dtype.unit}]"), str(dtype.tz))
    if is_instance(dtype, "pandas", "IntervalDtype"):
        return Parts(left=_column_1(array.left), right=_column_1(array.right), closed=array.closed)
    if is_instance(dtype, "pandas", "CategoricalDtype"):
        return pandas.categorical(array.codes, _column_1(dtype.categories), ordered=False)
    return pandas.column(values)


_FORMAT_1 = (
    *tensors.CONVERTERS,
    *scipy.CONVERTERS,
    Converter(subclass_of("jax", "Array"), np.asarray),
    Converter(subclass_of("datetime", "date", "timedelta"), times.as_numpy_time),
    Converter(pandas.is_labelled, partial(pandas.labelled, convert_column=_column_1)),
)


def find_3(cls: type) -> Converter | None:
    """Return the converter that format 3 used for a class."""
    return converters.registered(cls) or _built_in_3(cls)


def find_2(cls: type) -> Converter | None:
    """Return the converter that format 2 used for a class."""
    return converters.registered(cls) or _built_in_2(cls)


@lru_cache(maxsize=1024)
def find_1(cls: type) -> Converter | None:
    """Return the converter that format 1 used for a class. It had no `register_type`."""
    if dataclasses.is_dataclass(cls):
        return None
    return next((row for row in _FORMAT_1 if row.accepts(cls)), None)


@lru_cache(maxsize=1024)
def _built_in_3(cls: type) -> Converter | None:
    if cls in converters.PLAIN_TYPES:
        return None
    return next((row for row in _FORMAT_3 if row.accepts(cls)), None)


@lru_cache(maxsize=1024)
def _built_in_2(cls: type) -> Converter | None:
    if any(accepts(cls) for accepts in _NEW_IN_FORMAT_3):
        return None
    return _built_in_3(cls)
