"""This module reads the formats that hold named arrays: NumPy's, safetensors and MATLAB's."""

import io
import zipfile
import zlib
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from pytest_numgold.values.converters.containers import MOST_BYTES, Deferred, group, numbered
from pytest_numgold.values.converters.converter import Parts
from pytest_numgold.values.dtypes import numpy_dtype
from pytest_numgold.values.files.hierarchies import read_hdf5
from pytest_numgold.values.files.packages import library
from pytest_numgold.values.leaf import Exact

_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_MATLAB_HEADER = 128  # bytes
# These are the mark of version 7.3, and the type of a compressed element, in both byte orders.
_MATLAB_HDF5 = (b"\0\x02IM", b"\x02\0MI")
_MATLAB_COMPRESSED = (b"\x0f\0\0\0", b"\0\0\0\x0f")
_MATLAB_FLOATS = {"double": np.float64, "single": np.float32}


def read_numpy(path: Path, stack: ExitStack) -> Any:
    file = stack.enter_context(path.open("rb"))
    if file.peek(2)[:2] != b"PK":
        return _saved_arrays(file)
    archive = stack.enter_context(zipfile.ZipFile(file))
    members = numbered(
        (member.filename.removesuffix(".npy"), Deferred(partial(_member, archive, member)))
        for member in archive.infolist()
    )
    return group(members, comment=archive.comment)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.file_size > MOST_BYTES:
        raise ValueError(f"{member.filename} unpacks to more than {MOST_BYTES >> 30} GiB")
    with archive.open(member) as file:
        return _saved_arrays(file) if member.filename.endswith(".npy") else file.read()


def _saved_arrays(file: IO[bytes]) -> Any:
    """Read to the end, since `np.save` may be called on one file again and again."""
    arrays = [np.lib.format.read_array(file, allow_pickle=False)]
    while file.peek(1):  # type: ignore[attr-defined]
        arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    return dict(enumerate(arrays)) if len(arrays) > 1 else arrays[0]


def read_safetensors(path: Path, stack: ExitStack) -> Any:
    safetensors = library("safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    # Its loader for NumPy knows no float8, so we take the bytes.
    tensors = safetensors.deserialize(path.read_bytes())
    return group({name: _tensor(**fields) for name, fields in tensors}, attrs=metadata)


def _tensor(dtype: str, shape: list[int], data: bytes) -> Any:
    if dtype in _SAFETENSORS_DTYPES:
        return np.frombuffer(data, numpy_dtype(_SAFETENSORS_DTYPES[dtype])).reshape(shape)
    # Formats of 4 and 6 bits pack several numbers into a byte.
    return Exact(Parts(dtype=dtype, shape=shape, data=np.frombuffer(data, np.uint8)))


def read_matlab(path: Path, stack: ExitStack) -> Any:
    """Read the variables, without the header's line of text, which is a time stamp."""
    file = stack.enter_context(path.open("rb"))
    header = file.read(_MATLAB_HEADER)
    if not header.startswith(b"MATLAB"):
        return NotImplemented  # Octave and others give this suffix to text
    if header.endswith(_MATLAB_HDF5):
        return read_hdf5(path, stack)
    matlab = library("scipy.io.matlab")
    # One at a time, since loadmat keeps only the last of two with the same name.
    return numbered(
        (name, Deferred(partial(_variable, matlab, piece)))
        for name, piece in matlab.varmats_from_mat(file)
    )


def _variable(matlab: Any, piece: io.BytesIO) -> Any:
    """Read a file that holds one variable."""
    # SciPy tests the checksum only after parsing, and damaged data can crash its parser.
    element = piece.getvalue()[_MATLAB_HEADER:]
    if element[:4] in _MATLAB_COMPRESSED:
        zlib.decompress(element[8:])
    [(name, _, kind)] = matlab.whosmat(piece)
    loaded = matlab.loadmat(piece)
    value = loaded[name]
    if isinstance(value, str):  # SciPy gives the cause in the place of what it can't read
        raise ValueError(f"{name}: {value}")
    # MATLAB stores whole doubles in the smallest type that holds them.
    if kind in _MATLAB_FLOATS and value.dtype.kind in "iu":
        value = value.astype(_MATLAB_FLOATS[kind])
    return Parts(data=value, type=Exact(f"global {kind}" if loaded["__globals__"] else kind))
