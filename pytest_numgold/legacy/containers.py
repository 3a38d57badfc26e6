"""This is how format 3 read images, and the groups and arrays of HDF5, netCDF, FITS and zarr."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from pytest_numgold.values.converters.containers import require_open, require_size
from pytest_numgold.values.converters.converter import Along, Converter, Parts, Table, subclass_of
from pytest_numgold.values.converters.pillow import frames_of
from pytest_numgold.values.leaf import Exact
from pytest_numgold.values.libraries import is_instance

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
    require_size(array)
    return Parts(data=read(), attrs=dict(attributes)) if attributes else read()


def _hdf5_attributes(owner: Any) -> dict[str, Any]:
    return {name: owner.attrs[name] for name in owner.attrs if name not in _HDF5_LINKS}


def _hdf5_group(group: Any) -> dict[str, Any]:
    require_open(bool(group))
    members = {}
    for name in group:
        link = group.get(name, getlink=True)
        is_hard = is_instance(link, "h5py", "HardLink")
        file = PurePath(getattr(link, "filename", "")).name  # its folder may be a temporary one
        members[name] = group[name] if is_hard else f"a link to {file}{link.path}"
    return _group(members, _hdf5_attributes(group))


def _hdf5_dataset(dataset: Any) -> Any:
    require_open(bool(dataset))
    return _array(dataset, lambda: dataset[()], _hdf5_attributes(dataset))


def _netcdf_attributes(owner: Any) -> dict[str, Any]:
    return {name: owner.getncattr(name) for name in owner.ncattrs()}


def _netcdf_group(group: Any) -> dict[str, Any]:
    require_open(group.parent or group.isopen())
    return _group({**group.variables, **group.groups}, _netcdf_attributes(group))


def _netcdf_variable(variable: Any) -> Table:
    """Read it masked and scaled as netCDF4 does by default, whatever the test has switched."""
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
    """Read a header as it would be written, which shortens its floats."""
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


def _frame(image: Any) -> dict[str, Any]:
    pixels = np.asarray(image)
    parts = Parts(data=pixels, mode=Exact(image.mode))
    if image.mode in ("P", "PA"):
        colours = np.array(image.getpalette("RGBA") or [], np.uint8).reshape(-1, 4)
        parts |= {"data": Exact(pixels), "palette": Exact(colours)}
    if "transparency" in image.info:
        parts["transparency"] = Exact(image.info["transparency"])
    return parts


IMAGE = Converter(subclass_of("PIL.Image", "Image"), lambda image: frames_of(image, _frame))
CONVERTERS = (
    Converter(subclass_of("h5py", "Group"), _hdf5_group),
    Converter(subclass_of("h5py", "Dataset"), _hdf5_dataset),
    Converter(subclass_of("h5py", "Empty", "Datatype"), lambda x: f"no data of {x.dtype}"),
    Converter(subclass_of("h5py", "Reference"), lambda _: "a reference"),
    Converter(subclass_of("netCDF4", "Dataset"), _netcdf_group),
    Converter(subclass_of("netCDF4", "Variable"), _netcdf_variable),
    Converter(subclass_of("astropy.io.fits", "HDUList"), _fits_file),
    Converter(subclass_of("astropy.io.fits.hdu.base", "_BaseHDU"), _fits_unit),
    Converter(subclass_of("astropy.io.fits", "Header"), _fits_header),
    Converter(subclass_of("astropy.io.fits", "FITS_rec"), _fits_table),
    Converter(subclass_of("zarr", "Group"), _zarr_group),
    Converter(subclass_of("zarr", "Array"), _zarr_array),
)
