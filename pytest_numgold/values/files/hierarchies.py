"""This module opens HDF5, netCDF and FITS files, whose open objects have converters."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from pytest_numgold.values.converters.containers import annotated
from pytest_numgold.values.files.packages import library

# The bytes of an element of each type of classic netCDF, by the type's number.
_NETCDF_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))


def read_hdf5(path: Path, stack: ExitStack) -> Any:
    return stack.enter_context(library("h5py").File(path, "r"))


def read_fits(path: Path, stack: ExitStack) -> Any:
    fits = library("astropy.io.fits")
    return stack.enter_context(fits.open(path, memmap=False))


def read_netcdf(path: Path, stack: ExitStack) -> Any:
    netcdf = library("netCDF4")
    with path.open("rb") as file:
        rest = _after_classic_data(file, path.stat().st_size) if file.read(3) == b"CDF" else b""
    return annotated(stack.enter_context(netcdf.Dataset(path)), rest=rest)


def _after_classic_data(file: IO[bytes], size: int) -> bytes:
    """Return what follows the last variable. Refuse a cut file, which netCDF4 fills with zeros."""
    end = _ClassicHeader(file, size).end_of_data()
    if end > size:
        raise ValueError(f"it is cut short, and has {size:,} of its {end:,} bytes")
    file.seek(end + -end % 4)
    return file.read().rstrip(b"\0")


class _ClassicHeader:
    """Reads the header of a classic netCDF file, for the offsets that netCDF4 doesn't give."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._size = size
        version = self._integer(1)
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def end_of_data(self) -> int:
        records = self._count()
        lengths = []
        for _ in self._list():
            self._skip(self._count())  # the name
            lengths.append(self._count())
        self._skip_attributes()
        variables = [self._variable(lengths) for _ in self._list()]
        ends = [begin + size for begin, size, has_records in variables if not has_records]
        slices = [(begin, size) for begin, size, has_records in variables if has_records]
        # A record holds a slice of each variable, and they are padded only if there are several.
        stride = sum(size + (-size % 4 if len(slices) > 1 else 0) for _, size in slices)
        ends += [begin + (records - 1) * stride + size for begin, size in slices if records]
        return max([self._file.tell(), *ends])

    def _variable(self, lengths: list[int]) -> tuple[int, int, bool]:
        """Return its offset, its bytes or those of one record, and whether it has records."""
        self._skip(self._count())  # the name
        shape = [lengths[self._count()] for _ in range(self._count())]
        self._skip_attributes()
        size = self._element_size() * math.prod(length or 1 for length in shape)
        self._count()  # the size again, which overflows for a large variable
        return self._integer(self._offset_bytes), size, 0 in shape

    def _skip_attributes(self) -> None:
        for _ in self._list():
            self._skip(self._count())  # the name
            self._skip(self._element_size() * self._count())

    def _list(self) -> range:
        self._integer(4)  # a tag that says what is listed
        return range(self._count())

    def _element_size(self) -> int:
        if (kind := self._integer(4)) not in _NETCDF_SIZES:
            raise ValueError(f"its header names the unknown type {kind}")
        return _NETCDF_SIZES[kind]

    def _count(self) -> int:
        return self._integer(self._count_bytes)

    def _integer(self, size: int) -> int:
        self._require(size)
        return int.from_bytes(self._file.read(size), "big")

    def _skip(self, size: int) -> None:
        self._require(size)
        self._file.seek(size + -size % 4, 1)

    def _require(self, size: int) -> None:
        if self._file.tell() + size > self._size:
            raise ValueError("it is cut short in its header")
