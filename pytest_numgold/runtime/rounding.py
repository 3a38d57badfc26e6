"""These probes make one processor round as another might, by its rounding mode or its kernels."""

import builtins
import ctypes
import os
import platform
import random
import sys
import traceback
from collections import Counter
from collections.abc import Collection
from ctypes.util import find_library
from functools import cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, Literal

import numpy as np

from pytest_numgold.runtime.imports import Author, author_of, is_own

Direction = Literal["down", "up"]

# These are the arguments of `fesetround`, from each platform's fenv.h.
_NEAREST = 0
_X86 = {"down": 0x400, "up": 0x800}
_ARM = {"down": 0x800000, "up": 0x400000}
_WINDOWS = {"down": 0x100, "up": 0x200}
_MODES = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM, "AMD64": _WINDOWS}

_DRAWS = 10007  # a prime, so that no loop keeps in step with them
# Python and pytest compile a module within so many frames of its loader's `exec_module`.
_IMPORT_DEPTH = 8


@cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else find_library("m"))


def _mode(direction: str) -> int:
    return _MODES[platform.machine()][direction]


def can_direct_rounding() -> bool:
    """Tell whether this platform can set the rounding mode, and the mode has its effect."""
    if platform.machine() not in _MODES or not hasattr(_libm(), "fesetround"):
        return False
    with Rounding("up"):
        return 1 + sys.float_info.min > 1


class Rounding:
    """This context manager rounds every operation of the calling thread in one direction."""

    def __init__(self, direction: Direction) -> None:
        self.direction = direction

    def __enter__(self) -> None:
        self._before = _libm().fegetround()
        _libm().fesetround(_mode(self.direction))

    def __exit__(self, *error: object) -> None:
        _libm().fesetround(self._before)


class RoundingOnImport:
    """This context manager rounds in one direction what the project's modules compute on import.

    Libraries load as usual, since some measure the arithmetic as they do. Source is compiled as
    usual too, or its literals would change, and with them the ids of tests.
    """

    def __init__(self, direction: Direction, packages: Collection[str]) -> None:
        """`packages` are the project's own, in case they are installed like libraries."""
        self.direction = direction
        self.packages = packages

    def __enter__(self) -> None:
        self._before = _libm().fegetround()
        self._usual_import = builtins.__import__
        self._is_active = True
        builtins.__import__ = self._import
        sys.addaudithook(self._audit)

    def __exit__(self, *error: object) -> None:
        self._is_active = False  # an audit hook can't be removed
        builtins.__import__ = self._usual_import
        _libm().fesetround(self._before)

    def _import(self, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        libm = _libm()
        before = libm.fegetround()
        libm.fesetround(_NEAREST)
        try:
            return self._usual_import(*arguments, **options)
        finally:
            libm.fesetround(before)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "compile" and self._is_active:
            if str(arguments[1]).endswith(".py") and _is_importing():
                _libm().fesetround(_NEAREST)
        elif event == "exec" and self._is_active:
            code = arguments[0]
            if isinstance(code, CodeType) and is_own(code.co_filename, self.packages):
                _libm().fesetround(_mode(self.direction))


def _is_importing() -> bool:
    """Tell a module's compilation from that of a traceback's source, which no module follows."""
    frames = islice(traceback.walk_stack(sys._getframe()), _IMPORT_DEPTH)
    return any(frame.f_code.co_name == "exec_module" for frame, _ in frames)


class ShakenRounding:
    """This context manager rounds each line of Python in a direction that is drawn from a seed.

    It gives as many different runs as are wanted, where there are only two fixed directions.
    """

    def __init__(self, seed: int, *, is_mirrored: bool = False) -> None:
        """A mirrored run rounds down wherever the other one of its seed rounds up."""
        self.seed = seed
        self.is_mirrored = is_mirrored

    def __enter__(self) -> None:
        self._before = _libm().fegetround()
        self._outer_trace = sys.gettrace()
        set_mode = _libm().fesetround
        directions = ("up", "down") if self.is_mirrored else ("down", "up")
        draws = random.Random(self.seed).choices([_NEAREST, *map(_mode, directions)], k=_DRAWS)
        # Each function has its own place in the draws, so an import or a cache shifts no other.
        places = Counter[tuple[str, int]]()
        mode = _NEAREST

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            code = frame.f_code
            if author_of(code.co_filename) is Author.FRAMEWORK:
                return None
            callers_mode = mode
            key = code.co_name, code.co_firstlineno

            def shake(frame: FrameType, event: str, argument: object) -> Any:
                nonlocal mode
                places[key] += 1
                if event == "return":
                    mode = callers_mode
                else:
                    mode = draws[(places[key] + code.co_firstlineno) % _DRAWS]
                set_mode(mode)
                return shake

            return shake

        sys.settrace(on_call)

    def __exit__(self, *error: object) -> None:
        sys.settrace(self._outer_trace)
        _libm().fesetround(self._before)


def portable_variables() -> dict[str, str]:
    """Return the variables under which a new process runs the kernels that every processor has."""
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
