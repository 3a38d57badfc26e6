"""This probe runs JAX code in float64, with the random numbers that its own types draw."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np

from pytest_numgold.runtime import float64
from pytest_numgold.runtime.imports import on_import

_NARROW = ("float32", "float16", "bfloat16", "float8", "complex64")
# These primitives read the bits of a float, or only move it, so they keep its type.
_BY_TYPE = ("bitcast_convert_type", "device_put")
# These run compiled code or Python, which computes in a type of its own.
_OPAQUE = ("callback", "custom_call", "ffi_call", "pallas_call")


class JaxFloat64:
    """This context manager computes every primitive of JAX in float64.

    Nothing is compiled meanwhile, so no widened graph stays in JAX's caches.
    """

    def __init__(self, *, keeps_wide_draws: bool = False) -> None:
        """A draw that names no dtype gets float32, unless `keeps_wide_draws`."""
        self.keeps_wide_draws = keeps_wide_draws

    def __enter__(self) -> None:
        self._stack = ExitStack()
        self._is_paused = False
        if "jax" in sys.modules:
            self._start()
        else:
            self._stack.enter_context(on_import(["jax"], self._start))

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        import jax
        from jax.extend.core import Primitive

        self._had_x64 = bool(jax.dtypes.canonicalize_dtype(float) == np.float64)
        self._stack.enter_context(_x64(is_on=True))
        self._stack.enter_context(jax.disable_jit())
        self._replace(Primitive, "bind", self._widening(Primitive.bind))
        self._replace(jax, "jit", _converting(jax.jit))
        for name, function in list(vars(jax.random).items()):
            is_draw = (
                inspect.isfunction(function) and "key" in inspect.signature(function).parameters
            )
            if is_draw and not name.startswith(("_", "key", "fold_in", "split", "clone")):
                self._replace(jax.random, name, self._drawing(function))
                # The initialisers of neural networks call it by this name.
                if getattr(home := sys.modules["jax._src.random"], name, None) is function:
                    self._replace(home, name, vars(jax.random)[name])

    def _replace(self, owner: object, name: str, other: object) -> None:
        self._stack.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, other)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _widening(self, bind: Callable[..., Any]) -> Callable[..., Any]:
        def widened_bind(primitive: Any, *args: Any, **params: Any) -> Any:
            float64.current_widening().has_jax = True
            # A primitive that holds a function was traced for the types that it gets.
            holds_code = any("jaxpr" in name or name in ("branches", "subfuns") for name in params)
            if any(word in primitive.name for word in _OPAQUE):
                float64.current_widening().is_partial = True
            elif not (self._is_paused or holds_code or primitive.name in _BY_TYPE):
                with self._paused():
                    args = tuple(map(_widened_input, args))
                params = {name: _wide_type(value) for name, value in params.items()}
            return bind(primitive, *args, **params)

        return widened_bind

    def _drawing(self, draw: Callable[..., Any]) -> Callable[..., Any]:
        """Draw in the type of a plain run, since each type draws other numbers, and widen that."""

        @wraps(draw)
        def narrow_draw(*args: Any, **options: Any) -> Any:
            if self._is_paused:
                return draw(*args, **options)
            float64.current_widening().has_wide_draws = True
            keeps_x64 = self._had_x64 or self.keeps_wide_draws
            with self._paused():
                if not keeps_x64:
                    args = tuple(map(_narrowed, args))
                    options = {name: _narrowed(value) for name, value in options.items()}
                with _x64(is_on=keeps_x64):
                    drawn = draw(*args, **options)
                return _widened(drawn)

        return narrow_draw


def _converting(jit: Callable[..., Any]) -> Callable[..., Any]:
    """Hand a jitted function JAX's arrays for NumPy's, as `jit` does when it isn't disabled."""
    jax = sys.modules["jax"]

    def converted(leaf: Any) -> Any:
        return jax.numpy.asarray(leaf) if type(leaf) is np.ndarray else leaf

    def converting_jit(function: Any = None, /, **options: Any) -> Any:
        if function is None:
            return partial(converting_jit, **options)

        @wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            args, keywords = jax.tree.map(converted, (args, keywords))
            return function(*args, **keywords)

        return jit(call, **options)

    return converting_jit


def _x64(*, is_on: bool) -> Any:
    jax = sys.modules["jax"]
    home = jax if hasattr(jax, "enable_x64") else jax.experimental  # where it was before JAX 0.8
    return home.enable_x64(is_on)


def _wide_type(dtype: Any) -> Any:
    if not (isinstance(dtype, np.dtype) and dtype.name.startswith(_NARROW)):
        return dtype
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def _widened(value: Any) -> Any:
    dtype = getattr(value, "dtype", None)
    wide = _wide_type(dtype)
    return value if wide is dtype else sys.modules["jax"].lax.convert_element_type(value, wide)


def _widened_input(value: Any) -> Any:
    """Widen an array that came from outside JAX, and note its numbers unless they are round."""
    wide = _widened(value)
    if wide is not value and not isinstance(value, sys.modules["jax"].core.Tracer):
        array = np.asarray(value)
        if (array.real.astype(np.float32).view(np.uint32) & 0xFFFF).any():
            float64.note_outside(array.tobytes())
    return wide


def _narrowed(value: Any) -> Any:
    """Return an argument of a draw in 32 bits, as JAX has it by default."""
    narrow = {"float64": np.float32, "complex128": np.complex64, "int64": np.int32}
    if isinstance(value, np.dtype):
        return np.dtype(narrow.get(value.name, value))
    if isinstance(value, sys.modules["jax"].Array) and value.dtype.name in narrow:
        return value.astype(narrow[value.dtype.name])
    return value
