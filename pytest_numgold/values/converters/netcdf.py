"""This module converts the groups and variables of netCDF."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from pytest_numgold.values.converters.containers import group, on_disk, require_open, require_size
from pytest_numgold.values.converters.converter import Along, Table, subclass_of
from pytest_numgold.values.leaf import Exact


def _group(owner: Any) -> dict[str, Any]:
    require_open(owner.parent or owner.isopen())
    dimensions = {
        name: f"unlimited, now {len(size)}" if size.isunlimited() else str(len(size))
        for name, size in owner.dimensions.items()
    }
    types = {name: str(kind.dtype) for name, kind in (owner.cmptypes | owner.vltypes).items()}
    types |= {name: kind.enum_dict for name, kind in owner.enumtypes.items()}
    return group(
        owner.variables | owner.groups,
        attrs=_attributes(owner),
        dimensions=dimensions,
        types=types and Exact(types),
    )


def _attributes(owner: Any) -> dict[str, Any]:
    # Latin-1 keeps every byte, where netCDF4's own decoding replaces those that aren't UTF-8.
    return {name: _decoded(owner.getncattr(name, "latin-1")) for name in owner.ncattrs()}


def _decoded(attribute: Any) -> Any:
    if isinstance(attribute, list):
        return list(map(_decoded, attribute))
    if isinstance(attribute, str):
        return attribute.encode("latin-1").decode("utf-8", "surrogateescape")
    return attribute


def _variable(variable: Any) -> Table:
    """Return the data as netCDF4 masks and scales it by default, and all that this hides."""
    require_size(variable)
    data = _read(variable, is_raw=False)
    dims = variable.dimensions
    parts = {"dims": Exact(list(dims)), "data": Along(data, dims)}
    parts |= {name: Along(hidden, dims) for name, hidden in _hidden(variable, data)}
    kind = variable.datatype
    if hasattr(kind, "enum_dict"):
        parts["type"] = Exact({kind.name: kind.enum_dict})
    return Table(group(parts, attrs=_attributes(variable)))


def _read(variable: Any, *, is_raw: bool) -> Any:
    """Read a variable, and leave its switches as the test has set them."""
    mask, scale, always_mask = variable.mask, variable.scale, variable.always_mask
    variable.set_auto_maskandscale(not is_raw)
    variable.set_always_mask(True)
    try:
        data = variable[...]
    finally:
        variable.set_auto_mask(mask)
        variable.set_auto_scale(scale)
        variable.set_always_mask(always_mask)
    return data


@np.errstate(all="ignore")
def _hidden(variable: Any, data: Any) -> Iterator[tuple[str, Any]]:
    """Yield the raw values that can't be told from the masked and scaled ones."""
    attributes = _attributes(variable)
    is_scaled = "scale_factor" in attributes or "add_offset" in attributes
    if not np.ma.isMaskedArray(data) or data.dtype.names or not (is_scaled or data.mask.any()):
        return
    raw, mask = np.asarray(_read(variable, is_raw=True)), np.ma.getmaskarray(data)
    zero = np.zeros((), raw.dtype)
    default_fill = sys.modules["netCDF4"].default_fillvals.get(raw.dtype.str[1:])
    is_other = mask & ~_is_among(raw, attributes.get("_FillValue", default_fill))
    is_missing = is_other & _is_among(raw, attributes.get("missing_value"))
    if is_missing.any():
        yield "missing", Exact(np.where(is_missing, raw, zero))
    if (is_other & ~is_missing).any():
        # These lie beyond the valid range, and would swamp the magnitude of the others.
        yield "invalid", np.ma.masked_array(raw, ~is_other | is_missing)
    if is_scaled:
        offset, factor = attributes.get("add_offset", 0), attributes.get("scale_factor", 1)
        repacked = np.round((data.data.astype(float) - offset) / factor)
        if raw.dtype.kind == "f" or (repacked != raw)[~mask].any():
            yield "packed", np.where(mask, zero, raw)


def _is_among(raw: Any, markers: Any) -> Any:
    if markers is None or (isinstance(markers, str) and raw.dtype.kind != "S"):
        return np.zeros(raw.shape, bool)
    markers = np.array(markers).astype(raw.dtype)
    return np.isin(raw, markers) | ((raw != raw) & (markers != markers).any())


CONVERTERS = (
    on_disk(subclass_of("netCDF4", "Dataset"), _group),
    on_disk(subclass_of("netCDF4", "Variable"), _variable),
)
