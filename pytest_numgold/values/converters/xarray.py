"""These converters are for xarray's variables, arrays, datasets and trees."""

from collections.abc import Container
from typing import Any

from pytest_numgold.values.converters.converter import (
    Along,
    Attributes,
    Converter,
    Table,
    subclass_of,
)
from pytest_numgold.values.leaf import Coordinates, Exact
from pytest_numgold.values.libraries import is_instance

# These say what the numbers are, so no tolerance applies to them.
_ATTRIBUTES = ("units", "calendar", "scale_factor", "add_offset")


def _variable(variable: Any) -> dict[str, Any]:
    labels = {name: Exact(variable.attrs[name]) for name in _ATTRIBUTES if name in variable.attrs}
    dims = tuple(map(str, variable.dims))
    others = _attributes(variable, labels)
    data = Along(_data(variable), dims)
    return Table(dims=Exact(list(dims)), data=data, attrs=others, **labels)


def _attributes(value: Any, known: Container[str] = ()) -> Attributes:
    return Attributes({name: x for name, x in value.attrs.items() if name not in known})


def _data(variable: Any) -> Any:
    if is_instance(variable, "xarray", "IndexVariable"):
        index = variable.to_index()
        if index.nlevels > 1:
            return Along(list(map(str, index.names)), ())  # each level is a coordinate of its own
        if is_instance(index.dtype, "pandas.api.extensions", "ExtensionDtype"):
            return index.array
    # What it wraps may have units or a mask. A lazy array only has to be computed.
    return variable.values if variable.chunks is not None else variable.data


def _coordinates(value: Any) -> dict[str, Any]:
    variables = {name: coordinate.variable for name, coordinate in value.coords.items()}
    return {"coords": Coordinates(variables)} if variables else {}


def _array(array: Any) -> dict[str, Any]:
    return Table(name=Exact(array.name), **_variable(array.variable), **_coordinates(array))


def _dataset(dataset: Any) -> dict[str, Any]:
    data = {name: array.variable for name, array in dataset.data_vars.items()}
    return Table(data=data, attrs=_attributes(dataset), **_coordinates(dataset))


def _tree(tree: Any) -> dict[str, Any]:
    children = {"children": dict(tree.children)} if tree.children else {}
    return Table(**_dataset(tree.to_dataset()), **children)


CONVERTERS = (
    Converter(subclass_of("xarray", "Variable"), _variable, is_lazy=lambda x: not x._in_memory),
    Converter(subclass_of("xarray", "DataArray"), _array),
    Converter(subclass_of("xarray", "Dataset"), _dataset),
    Converter(subclass_of("xarray", "DataTree"), _tree),
)
