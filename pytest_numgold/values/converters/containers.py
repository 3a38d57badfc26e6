"""The groups and arrays of HDF5, netCDF, FITS and zarr, each with its attributes."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import Along, Converter, Parts, Table, subclass_of
from pytest_numgold.values.leaf import Exact
from pytest_numgold.values.libraries import is_instance

MOST_BYTES = 4 << 30

# They hold addresses inside the file.
_HDF5_LINKS = ("DIMENSION_LIST", "REFERENCE_LIST")
# They follow from the data, and a file and the object that it was written from differ in them.
_FITS_LAYOUT = re.compile(
    r"SIMPLE|BITPIX|NAXIS\d*|EXTEND|XTENSION|[PG]COUNT|BSCALE|BZERO|CHECKSUM|DATASUM|TFORM\d+|"
)


def _group(members: dict[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    name = "@attrs" if "attrs" in members else "attrs"
    return members | {name: dict(attributes)} if attributes else members


def _array(array: Any, read: Callable[[], Any], attributes: Mapping[str, Any]) -> Any:
    """A small file may declare, or decompress to, a huge array."""
    size = np.prod(array.shape or (), dtype=float) * getattr(array.dtype, "itemsize", 8)
    if size > MOST_BYTES:
        raise ValueError(
            f"an array of the shape {array.shape} is larger than {MOST_BYTES >> 30} GiB"
        )
    return Parts(data=read(), attrs=dict(attributes)) if attributes else read()


def _require_open(is_open: bool) -> None:
    if not is_open:
        raise ValueError("the value's file is closed. Assert it while it is open, or pass its Path")


def _hdf5_attributes(owner: Any) -> dict[str, Any]:
    return {name: owner.attrs[name] for name in owner.attrs if name not in _HDF5_LINKS}


def _hdf5_group(group: Any) -> dict[str, Any]:
    _require_open(bool(group))
    members = {}
    for name in group:
        link = group.get(name, getlink=True)
        is_hard = is_instance(link, "h5py", "HardLink")
        file = PurePath(getattr(link, "filename", "")).name  # its folder may be a temporary one
        members[name] = group[name] if is_hard else f"a link to {file}{link.path}"
    return _group(members, _hdf5_attributes(group))


def _hdf5_dataset(dataset: Any) -> Any:
    _require_open(bool(dataset))
    return _array(dataset, lambda: dataset[()], _hdf5_attributes(dataset))


def _netcdf_attributes(owner: Any) -> dict[str, Any]:
    return {name: owner.getncattr(name) for name in owner.ncattrs()}


def _netcdf_group(group: Any) -> dict[str, Any]:
    _require_open(group.parent or group.isopen())
    return _group({**group.variables, **group.groups}, _netcdf_attributes(group))


def _netcdf_variable(variable: Any) -> Table:
    """Masked and scaled as netCDF4 does by default, whatever the test has switched."""
    switches = variable.mask, variable.scale, variable.always_mask
    variable.set_auto_maskandscale(True)
    variable.set_always_mask(True)
    try:
        data = _array(variable, lambda: variable[...], {})
    finally:
        variable.set_auto_mask(switches[0])
        variable.set_auto_scale(switches[1])
        variable.set_always_mask(switches[2])
    dims = variable.dimensions
    parts = {"dims": Exact(list(dims)), "data": Along(data, dims)}
    return Table(_group(parts, _netcdf_attributes(variable)))


def _fits_file(units: Any) -> dict[str, Any]:
    """Extensions that share a name are numbered in their order."""
    counts, seen, named = Counter(unit.name for unit in units), Counter[str](), {}
    for unit in units:
        seen[unit.name] += 1
        is_unique = unit.name and counts[unit.name] == 1
        named[unit.name if is_unique else f"{unit.name}#{seen[unit.name]}"] = unit
    return named


def _fits_unit(unit: Any) -> Parts:
    return Parts(data=unit.data, header=unit.header)


def _fits_header(header: Any) -> dict[str, Any]:
    """As it would be written, which shortens its floats."""
    values: dict[str, list[Any]] = {}
    for card in sys.modules["astropy.io.fits"].Header.fromstring(header.tostring()).cards:
        if not _FITS_LAYOUT.fullmatch(card.keyword):
            is_set = isinstance(card.value, str | int | float | complex)
            values.setdefault(card.keyword, []).append(card.value if is_set else None)
    return {keyword: own if own[1:] else own[0] for keyword, own in values.items()}


def _fits_table(rows: Any) -> Table:
    def column(name: str) -> Any:
        array = np.asarray(rows[name])
        return np.char.rstrip(array.astype(str)) if array.dtype.kind in "SU" else array

    return Table(data=Along({name: column(name) for name in rows.names}))


def _zarr_group(group: Any) -> dict[str, Any]:
    return _group(dict([*group.arrays(), *group.groups()]), group.attrs.asdict())


def _zarr_array(array: Any) -> Any:
    return _array(array, lambda: array[...], array.attrs.asdict())


def _on_disk(accepts: Callable[[type], bool], convert: Callable[[Any], Any]) -> Converter:
    return Converter(accepts, convert, is_lazy=lambda value: True)


CONVERTERS = (
    _on_disk(subclass_of("h5py", "Group"), _hdf5_group),
    _on_disk(subclass_of("h5py", "Dataset"), _hdf5_dataset),
    _on_disk(subclass_of("h5py", "Empty", "Datatype"), lambda x: f"no data of {x.dtype}"),
    _on_disk(subclass_of("h5py", "Reference"), lambda _: "a reference"),
    _on_disk(subclass_of("netCDF4", "Dataset"), _netcdf_group),
    _on_disk(subclass_of("netCDF4", "Variable"), _netcdf_variable),
    _on_disk(subclass_of("astropy.io.fits", "HDUList"), _fits_file),
    _on_disk(subclass_of("astropy.io.fits.hdu.base", "_BaseHDU"), _fits_unit),
    _on_disk(subclass_of("astropy.io.fits", "Header"), _fits_header),
    _on_disk(subclass_of("astropy.io.fits", "FITS_rec"), _fits_table),
    _on_disk(subclass_of("zarr", "Group"), _zarr_group),
    _on_disk(subclass_of("zarr", "Array"), _zarr_array),
)
