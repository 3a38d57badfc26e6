"""These converters are for SciPy's sparse matrices and results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import Along, Converter, Table, subclass_of
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Exact

SPARSE = "stored entry"  # the name of the axis of its values


def sparse(shape: Any, indices: Array, values: Any) -> dict[str, Any]:
    sides = np.array(shape, np.int64)
    places = indices.astype(np.int64)
    return Table(shape=Exact(sides), indices=Exact(places), data=Along(values, (SPARSE,)))


def _matrix(matrix: Any) -> dict[str, Any]:
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    return sparse(entries.shape, np.array(entries.coords), entries.data)


def _is_result_object(cls: type) -> bool:
    """Tell whether it is a result of SciPy that is no dict, tuple or dataclass."""
    is_nest = issubclass(cls, Mapping | Sequence) or dataclasses.is_dataclass(cls)
    return cls.__module__.startswith("scipy.") and cls.__name__.endswith("Result") and not is_nest


def _public_attributes(result: Any) -> dict[str, Any]:
    return {name: item for name, item in vars(result).items() if not name.startswith("_")}


CONVERTERS = (
    Converter(subclass_of("scipy.sparse", "sparray", "spmatrix"), _matrix),
    Converter(subclass_of("scipy.optimize", "LbfgsInvHessProduct"), lambda x: x.todense()),
    Converter(_is_result_object, _public_attributes, is_record=True),
)
