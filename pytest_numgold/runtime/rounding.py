"""Ways to round differently on one machine. The rounding mode belongs to the calling thread."""

import ctypes
import os
import platform
import sys
from ctypes.util import find_library
from functools import cache

import numpy as np

_X86 = {"down": 0x400, "up": 0x800}
_ARM = {"down": 0x800000, "up": 0x400000}
_WINDOWS = {"down": 0x100, "up": 0x200}
_MODES = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM, "AMD64": _WINDOWS}


@cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else find_library("m"))


def can_direct_rounding() -> bool:
    """Whether this platform has the call, and the call has its effect."""
    if platform.machine() not in _MODES or not hasattr(_libm(), "fesetround"):
        return False
    with Rounding("up"):
        return 1 + sys.float_info.min > 1


class Rounding:
    """A context manager that rounds every operation "down" or "up"."""

    def __init__(self, direction: str) -> None:
        self.direction = direction

    def __enter__(self) -> None:
        self._before = _libm().fegetround()
        _libm().fesetround(_MODES[platform.machine()][self.direction])

    def __exit__(self, *error: object) -> None:
        _libm().fesetround(self._before)


def portable_variables() -> dict[str, str]:
    """Variables under which a new process runs the kernels that every processor has."""
    dispatched = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", [])
    variables = {"ATEN_CPU_CAPABILITY": "default"}
    if "NPY_ENABLE_CPU_FEATURES" not in os.environ:
        already = os.environ.get("NPY_DISABLE_CPU_FEATURES", "")
        variables["NPY_DISABLE_CPU_FEATURES"] = " ".join([already, *dispatched]).strip()
    if platform.machine() in ("x86_64", "AMD64"):
        variables |= {"ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
        variables["XLA_FLAGS"] = (
            f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=SSE4_2".strip()
        )
    return variables
