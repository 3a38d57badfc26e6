"""These converters are for pandas' frames, series, indexes, arrays and scalars."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import (
    Along,
    Attributes,
    Converter,
    Parts,
    Table,
    subclass_of,
)
from pytest_numgold.values.converters.times import zoned
from pytest_numgold.values.leaf import Coordinates, Exact
from pytest_numgold.values.libraries import is_array, is_instance, stored_attributes

is_labelled = subclass_of("pandas", "DataFrame", "Series", "Index")


def labelled(value: Any, convert_column: Callable[[Any], Any]) -> Any:
    """Convert a frame, a series or an index to its labels and its data."""
    if is_instance(value, "pandas", "Index"):
        levels = [convert_column(value.get_level_values(n)) for n in range(value.nlevels)]
        if is_instance(value, "pandas", "RangeIndex"):  # it only counts the rows
            levels = [Along(levels[0], ())]
        labels = levels[0] if len(levels) == 1 else dict(enumerate(levels))
        return Parts(names=Along(Exact(list(value.names)), ()), labels=Coordinates(labels))
    index = Along(value.index)
    if is_instance(value, "pandas", "Series"):
        return Table(name=Exact(value.name), index=index, data=Along(convert_column(value)))
    labels = value.columns.tolist()
    plain = value.columns.is_unique and all(isinstance(label, str) for label in labels)
    columns = _columns(value, convert_column)
    data = dict(zip(labels, columns, strict=True) if plain else enumerate(columns))
    return Table(index=index, columns=value.columns, data=Along(data))


def _columns(frame: Any, convert_column: Callable[[Any], Any]) -> list[Any]:
    """Convert each column. A wide frame of objects goes in one piece, since a series is slow."""
    rows, columns = frame.shape
    if columns > rows and all(dtype == np.dtype(object) for dtype in frame.dtypes):
        return list(frame.to_numpy(object, na_value=None).T)
    return [convert_column(series) for _, series in frame.items()]


def column(values: Any) -> Any:
    """Convert the data of a series, an index or an array."""
    dtype = values.dtype
    array = getattr(values, "array", values)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return values.to_numpy()
    if is_instance(dtype, "pandas", "DatetimeTZDtype"):
        utc = values.to_numpy(f"datetime64[{dtype.unit}]")
        return zoned(utc, dtype.tz)
    if is_instance(dtype, "pandas", "PeriodDtype"):
        return Exact(Parts(ordinals=array.asi8, period=dtype.name))
    if is_instance(dtype, "pandas", "IntervalDtype"):
        return Parts(left=column(array.left), right=column(array.right), closed=array.closed)
    if is_instance(dtype, "pandas", "CategoricalDtype"):
        return categorical(array.codes, column(dtype.categories), dtype.ordered)
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        filled = values.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return np.ma.masked_array(filled, np.asarray(values.isna()))
    return array.to_numpy(object, na_value=None)  # which is far quicker than a series at this


def categorical(codes: Any, categories: Any, ordered: bool) -> Exact:
    order = {"ordered": True} if ordered else {}
    return Exact(Parts(codes=codes, categories=Along(categories, ()), **order))


def _with_attributes(value: Any) -> Any:
    """Convert a frame or a series with its `attrs`, and with what a subclass or a user has set."""
    nest = labelled(value, column)
    if is_instance(value, "pandas", "Index"):
        return nest
    nest["attrs"] = Attributes(_own_attributes(value) | value.attrs)
    return nest


def _own_attributes(value: Any) -> dict[str, Any]:
    own = {name: getattr(value, name, None) for name in value._metadata if name != "_name"}
    for name, item in stored_attributes(value).items():
        # pandas keeps the accessors that were used, such as `str`, beside the user's attributes.
        is_public = not name.startswith("_") and not hasattr(type(value), name)
        if is_public or is_array(item) or isinstance(item, float):
            own[name] = item
    return {name: item for name, item in own.items() if item is not None}


def _wrapped(array: Any) -> Any:
    return column(array) if array.dtype.kind == "O" else array.to_numpy()


def _interval(interval: Any) -> dict[str, Any]:
    return {"left": interval.left, "right": interval.right, "closed": Exact(interval.closed)}


CONVERTERS = (
    Converter(is_labelled, _with_attributes),
    Converter(subclass_of("pandas.arrays", "NumpyExtensionArray"), _wrapped),
    Converter(subclass_of("pandas.api.extensions", "ExtensionArray"), column),
    Converter(subclass_of("pandas", "Period"), lambda x: f"Period('{x}', '{x.freqstr}')"),
    Converter(subclass_of("pandas", "Interval"), _interval, stacks=True),
    Converter(subclass_of("pandas.api.typing", "NAType"), lambda _: None),
)
