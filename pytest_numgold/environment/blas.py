"""Which BLAS NumPy calls. conda and Debian swap it under an unchanged NumPy."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module

from pytest_numgold.runtime.pools import loaded_pools

UNKNOWN = "unknown"  # one with no pool to be seen, such as netlib's


@cache
def linked_blas() -> str:
    """Not just any that is loaded, since which others are depends on the tests so far."""
    pools = [x for x in loaded_pools() if x.library and x.library.user_api == "blas"]
    if sys.platform == "win32":
        # There a library doesn't lead to the symbols of those that it links.
        names = {pool.name: str(pool.library.internal_api) for pool in pools}
        return names.get("numpy.blas") or names.get("system.blas", UNKNOWN)
    preloaded = re.findall(r"[^\s:]+", os.environ.get("LD_PRELOAD", ""))
    extension = import_module("numpy._core._multiarray_umath").__file__
    return next((x for file in (*preloaded, extension) if (x := blas_behind(str(file)))), UNKNOWN)


def blas_behind(file: str) -> str | None:
    """The BLAS that a loaded shared library is, or links."""
    with suppress(OSError):
        shared = ctypes.CDLL(file, mode=os.RTLD_NOLOAD)
        for library in (x.library for x in loaded_pools() if x.library and not x.is_openmp):
            if any(hasattr(shared, symbol) for symbol in library.check_symbols):
                return str(library.internal_api)
    return None
