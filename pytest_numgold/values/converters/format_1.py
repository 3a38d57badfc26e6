"""The shorter table by which goldens of format 1 were recorded. Its results must never change."""

import dataclasses
from functools import lru_cache, partial

import numpy as np

from pytest_numgold.values.converters import pandas, scipy, tensors, times
from pytest_numgold.values.converters.converter import Converter, subclass_of

_TABLE = (
    *tensors.CONVERTERS,
    *scipy.CONVERTERS,
    Converter(subclass_of("jax", "Array"), np.asarray),
    Converter(subclass_of("datetime", "date", "timedelta"), times.as_numpy_time),
    Converter(
        pandas.is_labelled,
        partial(pandas.labelled, convert_column=partial(pandas.column, as_format_1=True)),
    ),
)


@lru_cache(maxsize=1024)
def find(cls: type) -> Converter | None:
    if dataclasses.is_dataclass(cls):
        return None
    return next((row for row in _TABLE if row.accepts(cls)), None)
