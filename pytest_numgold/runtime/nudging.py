"""This probe moves the results of `exp`, `cos` and their like by a step, as another library might.

Their kernels often ignore the rounding mode, which would hide the noise of `1 - cos(x)`. Only the
project's own code gets the nudged functions, since libraries know the real ones by their identity.
"""

import math
import pkgutil
import sys
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_numgold.runtime.imports import is_own

_PERIODIC = ("sin", "cos", "tan")
_FUNCTIONS = (
    *_PERIODIC,
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "power", "pow"),
    *("sinh", "cosh", "tanh", "erf", "erfc"),
    *("arcsin", "arccos", "arctan", "arctan2", "asin", "acos", "atan", "atan2"),
)
# These labelled arrays keep their labels through `np.nextafter`, and have no units to object.
_LABELLED = ("pandas", "xarray")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # of Fibonacci hashing


class NudgedFunctions:
    """This context manager nudges what the project's code gets from NumPy's and math's functions.

    The direction is a hash of each result and the seed. So equal results stay equal, and in a long
    sum the steps cancel as real errors do.
    """

    def __init__(self, seed: int, packages: Collection[str] = ()) -> None:
        """`packages` are the project's own, in case they are installed like libraries."""
        self.seed = seed
        self.packages = packages

    def __enter__(self) -> None:
        self._stack = ExitStack()
        if type(math) is not ModuleType:
            return  # they are nudged already, for the whole process
        nudged: dict[int, _Nudged] = {}
        for library in (np, math):
            own = {x: _Nudged(library, x, self.seed) for x in _FUNCTIONS if x in vars(library)}
            attributes = {name: self._attribute(name, function) for name, function in own.items()}
            self._stack.callback(setattr, library, "__class__", type(library))
            library.__class__ = type("module", (ModuleType,), attributes)
            nudged |= {id(function.real): function for function in own.values()}
        for names in self._own_globals():  # as after `from math import cos`
            for name, value in list(names.items()):
                if id(value) in nudged:
                    self._stack.callback(names.__setitem__, name, value)
                    names[name] = nudged[id(value)]

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _own_globals(self) -> list[dict[str, Any]]:
        modules = (vars(x) for x in list(sys.modules.values()) if type(x) is ModuleType)
        return [x for x in modules if is_own(x.get("__file__") or "<", self.packages)]

    def _attribute(self, name: str, nudged: "_Nudged") -> property:
        """Return an attribute of a module that depends on who reads it, and that can be mocked."""

        def get(module: ModuleType) -> Any:
            present = vars(module)[name]
            reader = sys._getframe(1).f_code.co_filename
            if present is nudged.real and is_own(reader, self.packages):
                return nudged
            return present

        def put(module: ModuleType, value: Any) -> None:
            vars(module)[name] = value

        return property(get, put)


class _Nudged:
    """This stands for one function, and passes for it as far as it can."""

    def __init__(self, library: ModuleType, name: str, seed: int) -> None:
        self.real = vars(library)[name]
        self._address = f"{library.__name__}:{name}"
        self._is_periodic = name in _PERIODIC
        self._seed = seed

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.real == getattr(other, "real", other))

    def __hash__(self) -> int:
        return hash(self.real)

    def __repr__(self) -> str:
        return repr(self.real)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._address,)

    @property
    def _numba_type_(self) -> Any:
        """numba asks a global that it doesn't know for this, and then compiles the real one."""
        context = sys.modules["numba.core.registry"].cpu_target.typing_context
        return context.resolve_value_type(self.real)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result = self.real(*arguments, **options)
        angle = arguments[0] if self._is_periodic else 0.0
        if type(result) is float:
            return self._float(result, angle)
        dtype = getattr(result, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype.kind != "f" or "where" in options:
            return result
        nudged = partial(self._array, angle=angle)
        if isinstance(result, np.floating):
            return nudged(np.asarray(result))[()]
        if isinstance(result, np.ndarray):
            numbers = np.ndarray.view(result, np.ndarray)
            numbers[...] = nudged(numbers)
        elif type(result).__module__.startswith(_LABELLED) and not getattr(result, "chunks", None):
            return np.nextafter(result, nudged(np.asarray(result)))
        return result

    def _float(self, result: float, angle: Any) -> float:
        """Nudge one number, as `_array` does, but fast enough for an inner loop."""
        step = math.ulp(result)
        if not math.isfinite(result) or not result % (step * 2.0 ** (sys.float_info.mant_dig // 2)):
            return result
        if type(angle) is float and abs(result) < math.ulp(angle):
            step = math.ulp(angle)
        return result + step if hash((result, self._seed)) >> 20 & 1 else result - step

    @np.errstate(all="ignore")
    def _array(self, result: NDArray[Any], angle: Any) -> NDArray[Any]:
        """Nudge all but the round numbers, such as 1 and 0.25, which are likely to be exact."""
        step = np.spacing(np.abs(result))
        is_round = result % (step * 2.0 ** (np.finfo(result.dtype).nmant // 2)) == 0
        if isinstance(angle, float | np.floating) or type(angle) is np.ndarray:
            # At a root, as in sin(pi), all of the result is the rounding error of the angle.
            error = np.spacing(np.abs(angle).astype(result.dtype))
            step = np.where(np.abs(result) < error, error, step)
        mixed = result.astype(np.float64).view(np.uint64) + np.uint64(self._seed)
        for _ in range(2):
            mixed = mixed * _MULTIPLIER
            mixed = mixed ^ (mixed >> np.uint64(32))
        nudged = result + np.where(mixed & np.uint64(1), step, -step)
        return np.where(is_round | ~np.isfinite(nudged), result, nudged)
