"""Setting every thread pool to one width, including those that load meanwhile."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache

from pytest_numgold.errors import GoldenError, GoldenWarning
from pytest_numgold.runtime.imports import on_import
from pytest_numgold.runtime.pools import Pool, loaded_pools
from pytest_numgold.runtime.variables import (
    POOL_VARIABLES,
    SHORT_SPIN,
    checked_width,
    usable_cores,
    variables_set,
    width_from_variables,
)

__tracebackhide__ = True

_BRING_POOLS = ("numpy", "scipy.linalg", "scipy.special", "sklearn", "torch", "numba")


@contextmanager
def thread_width(n: int) -> Iterator[None]:
    """Run the block with torch, OpenMP, the BLAS libraries and numba at `n` threads.

    Each pool is restored afterwards. A pool that can't be set draws a warning that names it.
    """
    with pools_at(checked_width(n)):
        yield
        if stragglers := pools_not_at(n):
            warnings.warn(f"thread_width({n}) didn't reach {stragglers}", GoldenWarning, 3)


def pools_not_at(width: int, others: Mapping[str, int] = {}) -> str:
    """Names the pools, loaded or among `others`, that have another width; empty if none does."""
    widths = {**{pool.name: pool.read() for pool in loaded_pools()}, **others}
    return ", ".join(
        f"{name} (at {other})" if other else f"{name} (at an unknown width)"
        for name, other in widths.items()
        if other != width
    )


@contextmanager
def pools_at(width: int) -> Iterator[None]:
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
        # In reverse, since torch also sets OpenMP, whose own width may have differed.
        for pool in reversed(loaded_pools()):
            if pool.resize:
                pool.resize(before.get(pool.identity, usual))

    with ExitStack() as stack:
        stack.callback(restore)
        stack.enter_context(variables_set(dict.fromkeys(POOL_VARIABLES, str(width))))
        resize_new_pools()
        stack.enter_context(on_import(_BRING_POOLS, resize_new_pools))
        yield


def _prepare(pool: Pool, width: int, stack: ExitStack) -> None:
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
    """For an OpenBLAS that loaded before the width was known: reread, and restart its threads."""
    pool = next(
        each for each in loaded_pools() if each.library and each.library.filepath == filepath
    )
    if pool.call("openblas_thread_timeout") == 0 and SHORT_SPIN.keys().isdisjoint(os.environ):
        with variables_set(SHORT_SPIN):
            pool.call("openblas_read_env")
        pool.call("blas_thread_shutdown_")
