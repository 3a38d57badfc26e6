"""Handles the variables that libraries read as they load. It imports none of them."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral

__tracebackhide__ = True

MAX_WIDTH = 256
# This ends the id of a test that runs at a width.
WIDTH_SUFFIX = re.compile(r"\[width=(\d+)\]$")

# Libraries read these as they load, scikit-learn at each call, and child processes at their start.
POOL_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")

# Idle OpenBLAS threads spin for 2**n cycles, which starves the busy ones when cores are short.
SHORT_SPIN = {"OPENBLAS_THREAD_TIMEOUT": "4"}

# cuBLAS repeats its results across streams only with a fixed workspace, set before CUDA starts.
CUBLAS_WORKSPACE = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
# JAX would reserve three quarters of a card, and leave too little for a second process.
SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def checked_width(width: object) -> int:
    if isinstance(width, bool) or not isinstance(width, Integral):
        raise TypeError(f"a thread width must be a whole number, not {width!r}")
    if not 1 <= int(width) <= MAX_WIDTH:
        raise ValueError(f"a thread width must be from 1 to {MAX_WIDTH}, not {width}")
    return int(width)


def checked_widths(widths: Sequence[object]) -> tuple[int, ...]:
    """Check a list of widths, and drop those that repeat."""
    if not widths:
        raise ValueError("give at least one thread width")
    return tuple(dict.fromkeys(map(checked_width, widths)))


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cuda_started() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def started_xla_backends() -> list[str]:
    # JAX's public getters would start a backend.
    return list(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ()))


def width_from_variables(*names: str) -> int:
    """Return the width in the first of these variables that has one, or else the cores."""
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), 0) or usable_cores()


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
