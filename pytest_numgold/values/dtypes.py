"""This module knows dtypes by the names that manifests use."""

import math
import warnings
from functools import cache
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

# Held as arrays of Python objects, since NumPy's own strings drop trailing NULs.
OBJECT_DTYPES = frozenset({"str", "bytes", "bigint", "none"})

# NumPy calls x86's padded 80-bit float "float128", which on Arm is another format.
X87_NAMES = (
    {"float80": np.dtype(np.longdouble), "complex160": np.dtype(np.clongdouble)}
    if np.finfo(np.longdouble).nmant == 63
    else {}
)

EPS32 = 2.0**-23


class FloatFormat(NamedTuple):
    """These are the limits of a floating-point dtype, or of each part of a complex one."""

    name: str
    eps: float
    tiny: float
    largest: float

    @property
    def is_narrow(self) -> bool:
        """Tell a type of 16 bits or fewer, whose eps is about 1e-3 or more, from float32."""
        return self.eps > 1e-4


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    native = dtype.newbyteorder("=")
    return next((name for name, x87 in X87_NAMES.items() if x87.char == native.char), native.name)


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype that holds `name` in memory. An unknown name raises TypeError."""
    if name in OBJECT_DTYPES:
        return np.dtype(object)
    if name in X87_NAMES:
        return X87_NAMES[name]
    if name.partition("[")[0] not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  # teaches NumPy the names of bfloat16 and float8

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dtype = np.dtype(name)
    if dtype_name(dtype) != name or dtype.kind in "OSUT" or dtype.type is np.void:
        raise TypeError(f"data type {name!r} not understood")
    return dtype


def is_extension(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__.startswith("ml_dtypes")


@cache
def float_format(name: str) -> FloatFormat | None:
    """Return the limits of a dtype, or None for one that is compared exactly."""
    if "float" not in name and "complex" not in name:
        return None
    dtype = numpy_dtype(name)
    info: Any
    if is_extension(dtype):
        import ml_dtypes

        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    else:
        info = np.finfo(dtype)
    limits = (float(limit) for limit in (info.eps, info.smallest_normal, info.max))
    return FloatFormat(dtype_name(info.dtype), *limits)


def largest_value(name: str) -> float:
    """Return the largest value of a floating-point dtype. Any other counts as unbounded."""
    limits = float_format(name)
    return limits.largest if limits else math.inf


def is_integer(name: str) -> bool:
    return name.startswith(("int", "uint"))


def is_number(name: str) -> bool:
    return name == "bool" or is_integer(name) or float_format(name) is not None


@cache
def arithmetic_dtype(name: str) -> np.dtype[Any]:
    """Return a dtype that holds every value of `name`, and that NumPy computes fast in."""
    dtype = numpy_dtype(name)
    if float_format(name):
        narrowest = np.dtype(np.complex64 if "complex" in name else np.float32)
        return narrowest if dtype.itemsize < narrowest.itemsize else dtype
    return np.dtype(np.int8) if name == "bool" or is_extension(dtype) else dtype


def real_parts(block: Array) -> Array:
    """Return a flat contiguous block with each complex number as two reals."""
    return block.view(block.real.dtype) if block.dtype.kind == "c" else block
