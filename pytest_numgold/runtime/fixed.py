"""Handles pools that take their width from a variable, once. It imports no such library."""

import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from pytest_numgold.runtime.variables import (
    SHORT_SPIN,
    started_xla_backends,
    usable_cores,
    width_from_variables,
)

_NUMBA = "NUMBA_NUM_THREADS"
# These are too large to search for Rayon in every run.
_NOT_SEARCHED = ("numpy", "scipy", "torch", "pandas", "sklearn", "jaxlib", "pyarrow", "tensorflow")
# These have a Rayon pool, but it computes no floats.
_NO_FLOATS = ("tokenizers", "hf_xet")


class FixedPool(NamedTuple):
    """Describes a pool whose width is fixed once its library has loaded."""

    name: str
    variable: str
    is_loaded: Callable[[], bool]
    # This maps the variable's width, or the number of cores, to the pool's own.
    real_width: Callable[[int], int] = int


def numpy_blas() -> str:
    """Name the BLAS that NumPy was built for, or return "" before NumPy has loaded."""
    config = getattr(sys.modules.get("numpy.__config__"), "CONFIG", {})
    return str(config.get("Build Dependencies", {}).get("blas", {}).get("name", "")).lower()


def _having(module: str, attribute: str) -> Callable[[], bool]:
    return lambda: hasattr(sys.modules.get(module), attribute)


def _xla_width(_: int) -> int:
    devices = sys.modules["jax"].local_device_count("cpu")
    return max(width_from_variables("PJRT_NPROC", "NPROC"), int(devices))


def _tensorflow_width(usual: int) -> int:
    threading = sys.modules["tensorflow"].config.threading
    return int(threading.get_intra_op_parallelism_threads() or usual)


@lru_cache(maxsize=1)
def _has_rayon(module_count: int) -> bool:
    """Tell whether a loaded extension links Rayon, which shows only by its variable's name."""
    passed_over = {*sys.stdlib_module_names, *_NOT_SEARCHED, *_NO_FLOATS}
    files = (
        getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in passed_over and "polars" not in name
    )
    return any(_mentions_rayon(x) for x in files if str(x).endswith(tuple(EXTENSION_SUFFIXES)))


@cache
def _mentions_rayon(path: str) -> bool:
    with (
        suppress(OSError, ValueError),
        open(path, "rb") as file,  # noqa: PTH123
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(b"RAYON_NUM_THREADS") >= 0
    return False


_POOLS = (
    FixedPool("xla", "PJRT_NPROC", lambda: "cpu" in started_xla_backends(), _xla_width),
    FixedPool(
        "polars",
        "POLARS_MAX_THREADS",
        _having("polars", "thread_pool_size"),
        lambda _: int(sys.modules["polars"].thread_pool_size()),
    ),
    FixedPool("rayon", "RAYON_NUM_THREADS", lambda: _has_rayon(len(sys.modules))),
    FixedPool(
        "tensorflow", "TF_NUM_INTRAOP_THREADS", _having("tensorflow", "config"), _tensorflow_width
    ),
    FixedPool("accelerate", "VECLIB_MAXIMUM_THREADS", lambda: "accelerate" in numpy_blas()),
)
NAMES = tuple(pool.name for pool in _POOLS)


def fixed_widths() -> dict[str, int]:
    """Return the width of each fixed pool that is loaded."""
    return {pool.name: _width(pool) for pool in _POOLS if pool.is_loaded()}


@cache
def _width(pool: FixedPool) -> int:
    return pool.real_width(width_from_variables(pool.variable))


def numba_limit() -> int | None:
    """Return the width that numba had at its import. Its pool can shrink, but never grow."""
    return getattr(getattr(sys.modules.get("numba"), "config", None), _NUMBA, None)


def can_follow(width: int) -> bool:
    """Tell whether this process can still run every pool at `width`."""
    return width <= (numba_limit() or width) and all(x == width for x in fixed_widths().values())


def _unread_variables(width: int, numba_width: int) -> dict[str, str]:
    """Return the variables of the pools that have yet to load.

    Changing one after its library has loaded would misreport that pool, and breaks numba.
    """
    variables = {pool.variable: str(width) for pool in _POOLS if not pool.is_loaded()}
    if "numba" not in sys.modules:
        variables[_NUMBA] = str(numba_width)
    return variables


def variables_for_new_process(width: int) -> dict[str, str]:
    """Return the variables that a child must start with.

    Another plugin may import a library there before ours can set them.
    """
    return {pool.variable: str(width) for pool in _POOLS} | {_NUMBA: str(width)}


def startup_variables(widths: Sequence[int]) -> dict[str, str]:
    """Return what to set before any library loads, for a process that will run at these widths."""
    variables = _unread_variables(widths[0], max(widths))
    if max(widths) > usable_cores():
        variables |= {name: os.environ.get(name, value) for name, value in SHORT_SPIN.items()}
    return variables


@contextmanager
def starting_at(width: int) -> Iterator[None]:
    """Give `width` for good to any pool that loads in the block, here or in a child process."""
    variables = _unread_variables(width, width)
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in before.keys() & _unread_variables(width, width):
            value = before[name]
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
