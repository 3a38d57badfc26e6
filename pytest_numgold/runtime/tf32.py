"""This probe computes as a GPU does in TF32, which keeps 10 bits of each float32 factor."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from pytest_numgold.runtime.imports import on_import
from pytest_numgold.runtime.operators import Call, intercepted, is_plain

MANTISSA_BITS = 10
_DROPPED_BITS = 23 - MANTISSA_BITS
_CONVOLUTIONS = re.compile(r"convolution|conv\dd|conv_tbc|rnn")
_PRODUCTS = re.compile(r"^_?(add|badd)?b?mm(_|$)|linear(_backward)?$|attention|transformer")
# The first argument of these is added, and keeps its bits.
_WITH_ADDEND = ("add", "_add", "badd")
# On a CPU, a recurrent layer runs as single products, at most so many frames below its module.
_FRAMES_TO_LAYER = 8

# The operators that cuDNN would run, as far as the latest test has called any.
convolutions_seen: set[str] = set()


class TorchTf32:
    """This context manager rounds the factors of torch's convolutions, and perhaps of products."""

    def __init__(self, *, in_products: bool) -> None:
        self.in_products = in_products

    def __enter__(self) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(on_import(["torch"], self._start))
        if "torch" in sys.modules:
            self._start()

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        self._stack.enter_context(intercepted(self._run))

    def _run(self, call: Call) -> Any:
        if getattr(call.operator, "namespace", None) != "aten":
            return call.run()
        is_product = bool(_PRODUCTS.search(call.name))
        if _CONVOLUTIONS.search(call.name) or (is_product and _is_in_recurrent_layer()):
            convolutions_seen.add(call.name)
        elif not (is_product and self.in_products):
            return call.run()
        kept = [*call.written, *call.args[: call.name.startswith(_WITH_ADDEND)]]
        return call.mapped(lambda x: x if any(x is y for y in kept) else _rounded(x)).run()


def _is_in_recurrent_layer() -> bool:
    frame: Any = sys._getframe()
    for _ in range(_FRAMES_TO_LAYER):
        frame = frame and frame.f_back
        if frame and frame.f_globals.get("__name__") == "torch.nn.modules.rnn":
            return True
    return False


def _rounded(factor: Any) -> Any:
    """Round a matrix or a filter to the nearest TF32. A bias, with its one axis, stays as it is."""
    torch = sys.modules["torch"]
    if not (isinstance(factor, torch.Tensor) and is_plain(factor) and factor.dim() > 1):
        return factor
    if factor.dtype != torch.float32:
        return factor
    bits = factor.detach().resolve_neg().view(torch.int32)
    half = 1 << _DROPPED_BITS - 1
    rounded = ((bits + half) & -2 * half).view(torch.float32)
    # A mask of the least float32 would round to minus infinity.
    return torch.where(rounded.isfinite() & factor.isfinite(), rounded, factor)


class JaxTf32:
    """This context manager rounds the factors of JAX's products that ask for no more precision."""

    def __enter__(self) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(on_import(["jax"], self._start))
        if "jax" in sys.modules:
            self._start()

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        jax = sys.modules["jax"]
        for primitive in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p):
            primitive.bind = _rounding(primitive.bind)
            self._stack.callback(delattr, primitive, "bind")
        # A function that was traced on one side of this block must not serve the other.
        jax.clear_caches()
        self._stack.callback(jax.clear_caches)


def _rounding(bind: Callable[..., Any]) -> Callable[..., Any]:
    lax = sys.modules["jax"].lax

    def rounded(factor: Any) -> Any:
        is_float32 = getattr(factor, "dtype", None) == "float32"
        return lax.reduce_precision(factor, 8, MANTISSA_BITS) if is_float32 else factor

    def rounding_bind(*factors: Any, **params: Any) -> Any:
        asked = str(params.get("precision"))
        if "HIGHEST" in asked or "F32_F32_F32" in asked.replace("TF32", ""):
            return bind(*factors, **params)
        return bind(*map(rounded, factors), **params)

    return rounding_bind
