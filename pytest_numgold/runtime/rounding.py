"""Ways to round differently on one machine."""

import ctypes
import math
import os
import platform
import random
import re
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from ctypes.util import find_library
from functools import cache, partial
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.runtime.operators import (
    CASTS,
    MOVING,
    Call,
    gives_numbers,
    in_wider_type,
    intercepted,
    is_inexact,
    is_plain,
    is_repeatable,
)

_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "power", "pow"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "erfc"),
    *("arcsin", "arccos", "arctan", "arctan2", "asin", "acos", "atan", "atan2"),
)
_X86 = {"down": 0x400, "up": 0x800}
_ARM = {"down": 0x800000, "up": 0x400000}
_WINDOWS = {"down": 0x100, "up": 0x200}
_MODES = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM, "AMD64": _WINDOWS}

_ROUNDING = re.compile(
    r"add|sub|mul|div|mm|mv|dot|sum|prod|mean|var|std|norm|conv|softmax|attention|exp(?!and)|log"
    r"|sin|cos|tan|pow|sqrt|erf|gelu|silu|sigmoid|linalg|solve|fft"
)
_DRAWS = 10007  # a prime, so that no loop keeps in step with them
_PIECE_SIZE = 1 << 15
_MULTIPLIERS = {64: -0x61C8864680B583EB, 32: -0x61C88647, 16: -0x61C9}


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


class ShakenRounding(Rounding):
    """Rounds each line of Python in a direction that is drawn from a seed.

    There are only a few directions, and a chaotic result takes many runs to measure.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __enter__(self) -> None:
        self._before, self._outer = _libm().fegetround(), sys.gettrace()
        modes, direct = [0, *_MODES[platform.machine()].values()], _libm().fesetround
        draws, mode = random.Random(self.seed).choices(modes, k=_DRAWS), 0
        # Each function has its own place in them, so that an import or a cache shifts no other.
        places = Counter[tuple[str, int]]()

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            code, outer = frame.f_code, mode
            key = code.co_name, code.co_firstlineno

            def shake(frame: FrameType, event: str, argument: object) -> Any:
                nonlocal mode
                places[key] += 1
                mode = outer if event == "return" else draws[(places[key] + key[1]) % _DRAWS]
                direct(mode)
                return shake

            return None if author_of(code.co_filename) is Author.FRAMEWORK else shake

        sys.settrace(on_call)

    def __exit__(self, *error: object) -> None:
        sys.settrace(self._outer)
        super().__exit__()


class DirectedFunctions(Rounding):
    """Also moves the results of `exp`, `cos` and their like by one step that way.

    Their kernels often ignore the rounding mode, which would hide the noise of `1 - cos(x)`.
    """

    def __enter__(self) -> None:
        self._stack, toward = ExitStack(), math.inf if self.direction == "up" else -math.inf
        # numba knows these functions by their identity.
        libraries = () if "numba" in sys.modules else (np, math)
        real = [getattr(x, name) for x in libraries for name in _FUNCTIONS if hasattr(x, name)]
        directed = {id(function): _Directed(function, toward) for function in real}
        modules = [x for x in list(sys.modules.values()) if type(x) is ModuleType]
        own = [x for x in modules if author_of(vars(x).get("__file__") or "<") is Author.PROJECT]
        for module in (*libraries, *own):
            for name, value in list(vars(module).items()):
                if id(value) in directed:
                    self._stack.callback(setattr, module, name, value)
                    setattr(module, name, directed[id(value)])
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self._stack.close()


class _Directed:
    def __init__(self, function: Any, toward: float) -> None:
        self._function, self._toward = function, toward

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_function"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A whole number, such as cos(0), is likely to be exact."""
        result = self._function(*args, **kwargs)
        if type(result) is float:
            is_exact = not math.isfinite(result) or result.is_integer()
            return result if is_exact else math.nextafter(result, self._toward)
        dtype = getattr(result, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype.kind != "f" or "out" in kwargs:
            return result
        plain = np.asarray(result)
        return np.nextafter(result, np.where(plain == np.rint(plain), plain, self._toward))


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


class RandomRounding:
    """A context manager. The choice is a hash of each number and the seed, so that equal numbers
    stay equal, and no generator is touched.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __enter__(self) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(intercepted(self._run))

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _run(self, call: Call) -> Any:
        inputs = call.inputs
        floats = [x for x in inputs if is_inexact(x)]
        if not (floats and _computes(call) and all(map(is_plain, inputs))):
            return call.run()
        # A scalar doesn't decide the type of a result.
        bits = max(map(_float_bits, [x for x in floats if x.dim()] or floats))
        precise = in_wider_type(call, max(32, 2 * bits)) if bits < 64 else None
        returned = call.run()
        results, written = call.results(returned), call.written
        # Other pivots or indices would not fit the numbers of the wider run.
        if precise and not all(map(_fits, results, precise)):
            return returned
        for result, wide in zip(results, precise or [None] * len(results), strict=True):
            is_input = any(result is x for x in inputs) and not any(result is x for x in written)
            if is_inexact(result) and result.numel() and not is_input:
                self._replace(call, result, wide)
        return returned

    def _replace(self, call: Call, result: Any, wide: Any) -> None:
        import torch

        if result.is_complex():
            if result.is_conj():
                return
            result = torch.view_as_real(result)
            wide = wide if wide is None else torch.view_as_real(wide.resolve_conj())
        if wide is not None and wide.element_size() > result.element_size():
            source, move = wide.resolve_neg(), partial(self._rounded, dtype=result.dtype)
        elif result.element_size() > 1 and _ROUNDING.search(call.name):
            source, move = result.resolve_neg(), partial(self._nudged)
        else:
            return
        with suppress(RuntimeError):  # a result whose elements share memory
            for target, numbers in _pieces(result, source):
                moved = move(numbers)
                # One sum is far faster than testing each element, and is nearly always finite.
                if not math.isfinite((moved - target).sum()):
                    moved = torch.where(moved.isfinite() & target.isfinite(), moved, target)
                target.copy_(moved)

    def _rounded(self, wide: Any, dtype: Any) -> Any:
        """To either neighbour, the nearer the likelier. An exact result stays as it is."""
        import torch

        dropped = round(math.log2(torch.finfo(dtype).eps / torch.finfo(wide.dtype).eps))
        bits, mask = _bits(wide), (1 << dropped) - 1
        rounded = self._hash(bits).bitwise_and_(mask).add_(bits).bitwise_and_(~mask)
        return rounded.view(wide.dtype).to(dtype)

    def _nudged(self, result: Any) -> Any:
        """With no wider type, by one step at most. Round numbers are likely to be exact."""
        bits = _bits(result)
        step = (self._hash(bits) & 1) - (self._hash(~bits) & 1)
        low_bits = (1 << 2 * result.element_size()) - 1
        return (bits + step * ((bits & low_bits) != 0)).view(result.dtype)

    def _hash(self, bits: Any) -> Any:
        width = 8 * bits.element_size()
        mixed = bits + self.seed
        for _ in range(2):
            mixed *= _MULTIPLIERS[width]
            mixed ^= mixed >> width // 2
        return mixed


def _pieces(result: Any, source: Any) -> Iterable[tuple[Any, Any]]:
    """Of two tensors of one shape. On a CPU, temporaries that fit its cache are far faster."""
    if not result.is_cpu or result.numel() <= _PIECE_SIZE:
        return [(result, source)]
    axis = max((x for x in range(result.dim()) if result.shape[x] > 1), key=result.stride)
    step = _PIECE_SIZE * result.shape[axis] // result.numel() or 1
    pairs = zip(result.split(step, axis), source.split(step, axis), strict=True)
    return pairs if step > 1 else (piece for pair in pairs for piece in _pieces(*pair))


def _computes(call: Call) -> bool:
    if not gives_numbers(call.operator) or call.operator.namespace != "aten":
        return False
    return call.name not in MOVING | CASTS and is_repeatable(call)


def _float_bits(tensor: Any) -> int:
    return int(tensor.element_size()) * (4 if tensor.is_complex() else 8)


def _bits(tensor: Any) -> Any:
    import torch

    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def _fits(result: Any, wide: Any) -> bool:
    return result.shape == wide.shape and (is_inexact(result) or bool(result.equal(wide)))
