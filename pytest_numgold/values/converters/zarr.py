"""This module converts the groups and arrays of zarr."""

import sys
from typing import Any

import numpy as np

from pytest_numgold.values.converters.containers import annotated, group, on_disk, require_size
from pytest_numgold.values.converters.converter import subclass_of
from pytest_numgold.values.leaf import Exact


def _group(owner: Any) -> dict[str, Any]:
    if getattr(getattr(owner, "metadata", None), "consolidated_metadata", None):
        # That list of its members lacks those that were added since.
        owner = sys.modules["zarr"].open_group(
            owner.store, path=owner.path, mode="r", use_consolidated=False
        )
    return group(dict([*owner.arrays(), *owner.groups()]), attrs=owner.attrs.asdict())


def _array(array: Any) -> Any:
    require_size(array)
    dims = getattr(getattr(array, "metadata", None), "dimension_names", None)
    # Readers take the fill value for missing data, so it counts even if every chunk is written.
    has_fill = bool(np.any(array.fill_value)) if array.dtype.kind in "biufc" else False
    return annotated(
        array[...],
        attrs=array.attrs.asdict(),
        dims=dims and Exact(list(dims)),
        fill=[array.fill_value] if has_fill else [],
    )


CONVERTERS = (
    on_disk(subclass_of("zarr", "Group"), _group),
    on_disk(subclass_of("zarr", "Array"), _array),
)
