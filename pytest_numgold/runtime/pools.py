"""Reads the real width of each thread pool of this process, and sets them all to one."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from pytest_numgold.errors import GoldenError, GoldenWarning
from pytest_numgold.runtime import fixed
from pytest_numgold.runtime.imports import installed_path, on_import
from pytest_numgold.runtime.subprocesses import fork_server_for
from pytest_numgold.runtime.variables import (
    POOL_VARIABLES,
    SHORT_SPIN,
    checked_width,
    usable_cores,
    variables_set,
    width_from_variables,
)

UNKNOWN_WIDTH = 0

__tracebackhide__ = True

# Importing one of these modules may load a new pool.
_BRING_POOLS = ("numpy", "scipy.linalg", "scipy.special", "sklearn", "torch", "numba")


@dataclass(frozen=True)
class Pool:
    """A pool is the threads of one library, with the means to read and set their number."""

    name: str
    read: Callable[[], int]
    resize: Callable[[int], object] | None = None  # None for a pool that can't be set
    library: Any = None  # threadpoolctl's controller

    @property
    def identity(self) -> str:
        """Return what tells this pool from others. Two outside any wheel may have one name."""
        return str(self.library.filepath) if self.library else self.name

    @property
    def is_openmp(self) -> bool:
        return self.library is not None and self.library.user_api == "openmp"

    def call(self, symbol: str, *arguments: int) -> Any:
        """Call a function of the pool's shared library; None if it isn't exported."""
        function = getattr(self.library.dynlib, symbol, None)
        return function and function(*arguments)


def loaded_pools() -> tuple[Pool, ...]:
    # A scan takes milliseconds, and new pools arrive with new modules.
    pools = _scan(len(sys.modules))
    return (*pools, *(Pool(name, partial(int, x)) for name, x in fixed.fixed_widths().items()))


@lru_cache(maxsize=1)
def _scan(module_count: int) -> tuple[Pool, ...]:
    """Find the pools that aren't fixed. `module_count` is the cache's key."""
    libraries = sorted(ThreadpoolController().lib_controllers, key=lambda each: each.filepath)
    # On Windows torch also loads a stub of Intel's OpenMP, which has no threads and reports 1.
    pools = [_native(x) for x in libraries if "stubs" not in Path(x.filepath).name]
    # threadpoolctl doesn't see the MKL that is linked into torch.
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "set_num_threads"):
        torch.get_num_threads()  # torch's first call sizes OpenMP; get that over with
        pools.append(Pool("torch", torch.get_num_threads, torch.set_num_threads))
    numba = sys.modules.get("numba")
    if hasattr(numba, "set_num_threads"):
        pools.append(Pool("numba", partial(_read_numba, numba), partial(_resize_numba, numba)))
    if "onnxruntime" in sys.modules:  # its width is an option of each session
        pools.append(Pool("onnxruntime", lambda: UNKNOWN_WIDTH))
    has_blas = any(x.user_api == "blas" for x in libraries) or "accelerate" in fixed.numpy_blas()
    if "numpy" in sys.modules and not has_blas:
        pools.append(Pool("numpy.blas", lambda: UNKNOWN_WIDTH))
    return tuple(pools)


def _native(library: Any) -> Pool:
    """Make a pool of a shared library that threadpoolctl has found.

    It is named after the wheel that ships it, since NumPy and SciPy each bring an OpenBLAS.
    """
    installed = installed_path(Path(library.filepath))
    owner = installed.parts[0].partition(".")[0] if installed else "system"
    kind = library.prefix if library.user_api == "openmp" else library.user_api

    def read() -> int:
        width = int(library.get_num_threads() or 1)
        limit = pool.call("omp_get_thread_limit") if pool.is_openmp else None
        return min(width, limit or width)

    pool = Pool(f"{owner}.{kind}", read, library.set_num_threads, library)
    return pool


def _read_numba(numba: Any) -> int:
    # Asking numba would launch its threads.
    launched = getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False)
    return int(numba.get_num_threads() if launched else numba.config.NUMBA_NUM_THREADS)


def _resize_numba(numba: Any, width: int) -> None:
    if width != _read_numba(numba) and width <= numba.config.NUMBA_NUM_THREADS:
        # Launching numba's threads sets the width of an OpenMP that it shares with torch.
        shared = [(pool.library, pool.read()) for pool in loaded_pools() if pool.is_openmp]
        numba.set_num_threads(width)
        for library, own_width in shared:
            library.set_num_threads(own_width)


@contextmanager
def thread_width(n: int) -> Iterator[None]:
    """Run the block with torch, OpenMP, the BLAS libraries and numba at `n` threads.

    Each pool is restored afterwards. A pool that can't be set draws a warning that names it.
    """
    with pools_at(checked_width(n)):
        yield
        if unresized_pools := pools_not_at(n):
            warnings.warn(f"thread_width({n}) didn't reach {unresized_pools}", GoldenWarning, 3)


def pools_not_at(width: int, others: Mapping[str, int] = {}) -> str:
    """Name the pools, loaded or among `others`, that have another width, if any do."""
    widths = {**{pool.name: pool.read() for pool in loaded_pools()}, **others}
    return ", ".join(
        f"{name} (at {other})" if other else f"{name} (at an unknown width)"
        for name, other in widths.items()
        if other != width
    )


@contextmanager
def pools_at(width: int) -> Iterator[None]:
    """Set every pool to `width` for a block, also those that load within it."""
    # A library that loads inside the block reads our variables, so its own width is unknown.
    usual = width_from_variables("OMP_NUM_THREADS")
    before = {pool.identity: pool.read() for pool in loaded_pools()}
    resized: set[str] = set()

    def resize_new_pools() -> None:
        # Resizing one may load another, as numba loads its OpenMP.
        while new := [pool for pool in loaded_pools() if pool.identity not in resized]:
            for pool in new:
                resized.add(pool.identity)
                if pool.resize:
                    _prepare(pool, width, stack)
                    pool.resize(width)

    def restore() -> None:
        # Go in reverse, since torch also sets OpenMP, whose own width may have differed.
        for pool in reversed(loaded_pools()):
            if pool.resize:
                pool.resize(before.get(pool.identity, usual))

    with ExitStack() as stack:
        stack.callback(restore)
        stack.enter_context(variables_set(dict.fromkeys(POOL_VARIABLES, str(width))))
        stack.enter_context(fork_server_for(width))
        resize_new_pools()
        stack.enter_context(on_import(_BRING_POOLS, resize_new_pools))
        yield


def _prepare(pool: Pool, width: int, stack: ExitStack) -> None:
    """Clear away what would keep a pool from running well at `width`, until `stack` closes."""
    if pool.is_openmp:
        # Under either setting torch reports `width`, gets fewer threads, and may hang.
        limit = pool.call("omp_get_thread_limit")
        if limit and limit < width:
            raise GoldenError(f"OMP_THREAD_LIMIT={limit} forbids width {width}: unset it")
        if pool.call("omp_get_dynamic"):
            pool.call("omp_set_dynamic", 0)
            stack.callback(pool.call, "omp_set_dynamic", 1)
    elif pool.library and pool.library.internal_api == "openblas" and width > usable_cores():
        _shorten_spin(pool.library.filepath)


@cache
def _shorten_spin(filepath: str) -> None:
    """Restart, with a short spin, an OpenBLAS that loaded before the width was known."""
    pool = next(
        each for each in loaded_pools() if each.library and each.library.filepath == filepath
    )
    if pool.call("openblas_thread_timeout") == 0 and SHORT_SPIN.keys().isdisjoint(os.environ):
        with variables_set(SHORT_SPIN):
            pool.call("openblas_read_env")
        pool.call("blas_thread_shutdown_")
