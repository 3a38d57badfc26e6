"""Remembers the process as it started. What changes later depends on which tests run."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

# These choose kernels. Most have no getter, and the rest must count with no library loaded.
KERNEL_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "DNNL_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "GLIBC_TUNABLES",
    "JAX_DISABLE_JIT",
    "JAX_THREEFRY_PARTITIONABLE",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NUMBA_CPU_NAME",
    "NUMBA_DISABLE_JIT",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_L2_SIZE",
    "TORCHDYNAMO_DISABLE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_COMPILE_DISABLE",
    "XLA_FLAGS",
)
GPU_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE")
MPS_VARIABLES = ("PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_PREFER_METAL")

# This tells a child process which of its variables were changed in its parent, and from what.
_CHANGES = "NUMGOLD_CHANGED_VARIABLES"


class Start:
    """Holds the variables and the import path at the start of a process or a run.

    It is hashed by identity, so that what is read once for each start can be cached.
    """

    def __init__(self) -> None:
        names = KERNEL_VARIABLES + GPU_VARIABLES + MPS_VARIABLES
        variables = {name: os.environ.get(name, "") for name in names}
        for name, (original, inherited) in json.loads(os.environ.get(_CHANGES, "{}")).items():
            if variables.get(name) == inherited:
                variables[name] = original
        self.variables: Mapping[str, str] = variables
        self.time = time.time()
        # An entry that names no folder is for a path hook, as an editable namespace package has.
        self.import_path = tuple(
            os.path.abspath(x) if Path(x).exists() else x  # noqa: PTH100
            for x in sys.path
        )

    def changed_variables(self) -> dict[str, str]:
        """Return the present values of the variables that have changed since the start."""
        now = {name: os.environ.get(name, "") for name in self.variables}
        return {name: value for name, value in now.items() if value != self.variables[name]}

    def for_children(self) -> dict[str, str]:
        """Return the variable under which a child that inherits ours has the same start."""
        changes = {x: (self.variables[x], now) for x, now in self.changed_variables().items()}
        return {_CHANGES: json.dumps(changes)} if changes else {}


_starts = [Start()]
# An assertion that finds no running test calls these, since the plugin may be on standby.
before_assertions: list[Callable[[], None]] = []


def process_start() -> Start:
    return _starts[-1]


@contextmanager
def starting_now() -> Iterator[None]:
    """Make this moment the start, for one run of pytest, which may lie inside another."""
    start = Start()
    _starts.append(start)
    try:
        yield
    finally:
        _starts.remove(start)
