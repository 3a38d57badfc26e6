"""The thread pools loaded in this process, and the width that each really has."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from pytest_numgold.runtime import fixed

UNKNOWN_WIDTH = 0


@dataclass(frozen=True)
class Pool:
    name: str
    read: Callable[[], int]
    resize: Callable[[int], object] | None = None  # None for a pool that can't be set
    library: Any = None  # threadpoolctl's controller

    @property
    def identity(self) -> str:
        """Two libraries outside any wheel may have one name."""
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
    libraries = sorted(ThreadpoolController().lib_controllers, key=lambda each: each.filepath)
    # On Windows torch also loads a stub of Intel's OpenMP, which has no threads and reports 1.
    pools = [_native(x) for x in libraries if "stubs" not in Path(x.filepath).name]
    # threadpoolctl doesn't see the MKL that is linked into torch.
    if hasattr(torch := sys.modules.get("torch"), "set_num_threads") and torch:
        torch.get_num_threads()  # torch's first call sizes OpenMP; get that over with
        pools.append(Pool("torch", torch.get_num_threads, torch.set_num_threads))
    if hasattr(numba := sys.modules.get("numba"), "set_num_threads"):
        pools.append(Pool("numba", partial(_read_numba, numba), partial(_resize_numba, numba)))
    if "onnxruntime" in sys.modules:  # its width is an option of each session
        pools.append(Pool("onnxruntime", lambda: UNKNOWN_WIDTH))
    has_blas = any(x.user_api == "blas" for x in libraries) or "accelerate" in fixed.numpy_blas()
    if "numpy" in sys.modules and not has_blas:
        pools.append(Pool("numpy.blas", lambda: UNKNOWN_WIDTH))
    return tuple(pools)


def _native(library: Any) -> Pool:
    """Named after the wheel that ships it, since NumPy and SciPy each bring an OpenBLAS."""
    parts = Path(library.filepath).parts
    inside = [i for i, part in enumerate(parts) if part in ("site-packages", "dist-packages")]
    owner = parts[inside[-1] + 1].partition(".")[0] if inside else "system"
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
