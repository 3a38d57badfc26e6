"""These converters read Arrow's and polars' tables by column. polars is read without pyarrow."""

import json
import sys
from collections.abc import Callable, Iterable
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
from pytest_numgold.values.converters.pandas import categorical
from pytest_numgold.values.converters.times import zoned
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Exact


def _table(names: list[str], columns: list[Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    keys = names if len(set(names)) == len(names) else range(len(names))
    data = dict(zip(keys, map(convert, columns), strict=True))
    return Table(columns=Along(Exact(names), ()), data=Along(data))


def _with_nulls(present: Any, mask: Array) -> Any:
    """Fill in the rows that are null, so that no integer becomes a float to hold a NaN."""
    if not mask.any():
        return present
    if not isinstance(present, np.ndarray):
        return Parts(data=Along(present, None), mask=mask)
    data = np.zeros(len(mask), present.dtype)
    data[~mask] = present
    return np.ma.masked_array(data, mask)


def _lists(lengths: Array, items: Any) -> dict[str, Any]:
    return Parts(lengths=Exact(lengths.astype(np.int64)), data=Along(items, None))


def _arrow_table(table: Any) -> dict[str, Any]:
    nest = _table(table.schema.names, table.columns, _arrow_column)
    metadata = _metadata(table.schema, table.schema)
    if "pandas" in metadata:
        metadata["pandas"] = _pandas_metadata(metadata["pandas"])
    nest["attrs"] = Attributes({key: item for key, item in metadata.items() if item != {}})
    return nest


def _metadata(owner: Any, fields: Iterable[Any]) -> dict[str, Any]:
    """Return the metadata of a schema or a field, with that of the fields below it."""
    metadata: dict[str, Any] = {
        key.decode(errors="backslashreplace"): text.decode(errors="backslashreplace")
        for key, text in (owner.metadata or {}).items()
    }
    for field in fields:
        children = map(field.type.field, range(field.type.num_fields))
        if own := _metadata(field, children):
            metadata[f"field {field.name}"] = own
    return metadata


def _pandas_metadata(text: str) -> dict[str, Any]:
    """Return the index and the `attrs` that pandas has noted, without its versions and types."""
    noted = json.loads(text)
    # A range from zero without a name only counts the rows.
    indexes = [
        index
        for index in noted.get("index_columns", ())
        if type(index) is not dict or (index["name"], index["start"], index["step"]) != (None, 0, 1)
    ]
    return {x: y for x, y in (("index", indexes), ("attrs", noted.get("attributes"))) if y}


def _arrow_column(column: Any) -> Any:
    arrow = sys.modules["pyarrow"]
    if isinstance(column, arrow.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, arrow.ExtensionArray):
        return Parts(type=Exact(str(column.type)), data=column.storage)
    if not column.null_count:
        return _arrow_present(column)
    if str(column.type) in ("null", "string", "large_string", "string_view"):
        return column.to_pylist()
    mask = column.is_null().to_numpy(zero_copy_only=False)
    return _with_nulls(_arrow_present(column.drop_null()), mask)


def _arrow_present(column: Any) -> Any:
    arrow = sys.modules["pyarrow"]
    kind = column.type
    types = arrow.types
    if types.is_dictionary(kind):
        return categorical(column.indices.cast("int64"), column.dictionary, kind.ordered)
    if types.is_struct(kind):
        return _table([field.name for field in kind], column.flatten(), _arrow_column)
    if types.is_map(kind):
        column = column.cast(arrow.list_(arrow.struct([kind.key_field, kind.item_field])))
    if hasattr(column, "value_lengths"):
        return _lists(column.value_lengths().to_numpy(), column.flatten())
    if types.is_time(kind):
        return column.cast(arrow.time64("ns")).cast("int64").to_numpy().view("m8[ns]")
    if types.is_primitive(kind) and not types.is_interval(kind):
        return zoned(column.to_numpy(zero_copy_only=False), getattr(kind, "tz", None))
    return column.to_pylist()


def _polars_frame(frame: Any) -> dict[str, Any]:
    return _table(frame.columns, frame.get_columns(), _polars_column)


def _polars_series(series: Any) -> dict[str, Any]:
    return Table(name=Exact(series.name), data=Along(_polars_column(series)))


def _polars_column(series: Any) -> Any:
    polars = sys.modules["polars"]
    # The codes of a Categorical depend on what else the process has read.
    if series.dtype in (polars.String, polars.Categorical, polars.Null):
        return series.to_list()
    return _with_nulls(_polars_present(series.drop_nulls()), series.is_null().to_numpy())


def _polars_present(series: Any) -> Any:
    polars = sys.modules["polars"]
    kind = series.dtype
    if kind == polars.Enum:
        codes = series.to_physical().to_numpy().astype(np.int64)
        return categorical(codes, list(kind.categories), ordered=True)
    if kind == polars.Struct:
        return _polars_frame(series.struct.unnest())
    if kind in (polars.List, polars.Array):
        series = series.arr.to_list() if kind == polars.Array else series
        lengths = series.list.len()
        # Exploding would make a null of each empty list.
        return _lists(lengths.to_numpy(), _polars_column(series.filter(lengths > 0).explode()))
    if kind == polars.Time:
        return series.to_physical().to_numpy().view("m8[ns]")
    is_number = kind.is_float() or (kind.is_integer() and not str(kind).endswith("128"))
    if is_number or kind.is_temporal() or kind == polars.Boolean:
        return zoned(series.to_numpy(), getattr(kind, "time_zone", None))
    return series.to_list()


CONVERTERS = (
    Converter(subclass_of("pyarrow", "Table", "RecordBatch"), _arrow_table),
    Converter(subclass_of("pyarrow", "Array", "ChunkedArray"), _arrow_column),
    Converter(subclass_of("pyarrow", "Scalar"), lambda x: sys.modules["pyarrow"].repeat(x, 1)),
    Converter(subclass_of("polars", "DataFrame"), _polars_frame),
    Converter(subclass_of("polars", "Series"), _polars_series),
)
