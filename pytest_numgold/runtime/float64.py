"""Running torch code in float64, with the random numbers that it draws in its own types."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import xxhash

from pytest_numgold.runtime.imports import on_import
from pytest_numgold.runtime.operators import (
    Call,
    intercepted,
    is_inexact,
    is_plain,
    tensors_in,
    uncompiled,
)

# Attributes of a storage: the type that its tensor was asked to have, and that it was digested.
_ASKED, _DIGESTED = "_numgold_asked", "_numgold_digested"


class Float64:
    """A context manager. It gives the digests of the narrow numbers that came from outside torch.

    Where two versions got other such numbers, rounding in those can part them in float64 too.
    """

    def __enter__(self) -> set[str]:
        self._stack, self._digests = ExitStack(), set[str]()
        if "torch" in sys.modules:
            self._start()
        else:
            self._stack.enter_context(on_import(["torch"], self._start))
        return self._digests

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        import torch

        class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(
                self, function: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return _call_function(function, args, kwargs or {})

        for mode in (uncompiled(), Mode(), intercepted(self._run)):
            self._stack.enter_context(mode)

    def _run(self, call: Call) -> Any:
        """Autocast needs nothing, since it passes over float64."""
        if call.name == "lift_fresh":  # as from NumPy
            return self._widened(call.args[0])
        operator = call.operator
        if operator.namespace != "aten" or operator.is_view or _is_loading(call):
            return call.run()
        if _is_draw(call):
            return _draw(call)
        written = {id(x): (x, self._widened(x)) for x in call.written if _is_narrow(x)}
        wide = call.mapped(lambda x: written[id(x)][1] if id(x) in written else self._widened(x))
        # Integers, or no tensor at all, give a result of the default type.
        with nullcontext() if any(map(is_inexact, wide.inputs)) else _default_float64():
            result = wide.run()
        for narrow, copy in written.values():
            narrow.copy_(copy)
            result = narrow if result is copy else result
        if (
            (asked := call.kwargs.get("dtype"))
            and hasattr(result, "untyped_storage")
            and is_plain(result)
        ):
            setattr(result.untyped_storage(), _ASKED, asked)
        return result

    def _widened(self, item: Any) -> Any:
        import torch

        if isinstance(item, torch.dtype):
            return _wide_type(item)
        if not (isinstance(item, torch.Tensor) and _is_narrow(item)):
            return item
        storage = item.untyped_storage()
        # Numbers such as 0 and 0.5 have not been rounded.
        if not hasattr(storage, _DIGESTED) and not item.real.bfloat16().eq(item.real).all():
            setattr(storage, _DIGESTED, True)
            content = torch.empty(0, dtype=torch.uint8, device=item.device).set_(storage)
            self._digests.add(xxhash.xxh3_64_hexdigest(content.cpu().numpy()))
        return item.to(_wide_type(item.dtype))


def _call_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Above autograd, which notes the type of a leaf."""
    import torch

    for tensor in tensors_in((args, kwargs)):
        if _is_narrow(tensor) and isinstance(tensor, torch.nn.Parameter):  # as it was loaded
            tensor.data = tensor.data.to(_wide_type(tensor.dtype))
    result = function(*args, **kwargs)
    is_literal = bool(args) and isinstance(args[0], float | list | tuple)
    if function in (torch.tensor, torch.as_tensor) and is_literal and is_inexact(result):
        return function(*args[:1], **kwargs | {"dtype": _wide_type(result.dtype)})
    return result


def _wide_type(dtype: Any) -> Any:
    import torch

    return torch.cdouble if dtype.is_complex else torch.double if dtype.is_floating_point else dtype


def _is_narrow(tensor: Any) -> bool:
    return tensor.dtype != _wide_type(tensor.dtype) and is_plain(tensor)


def _is_loading(call: Call) -> bool:
    """torch.load points an empty tensor at bytes, which its type must fit."""
    return call.name == "set_" or (call.name == "empty" and list(call.args[0]) == [0])


def _is_draw(call: Call) -> bool:
    """Whether it gives random numbers that depend on no tensor's values."""
    import torch

    if torch.Tag.nondeterministic_seeded not in call.operator.tags:
        return False
    inputs = call.inputs
    return not inputs or (len(inputs) == 1 and (call.name.endswith("_like") or bool(call.written)))


def _draw(call: Call) -> Any:
    import torch

    def as_asked(item: Any) -> Any:
        if not (isinstance(item, torch.Tensor) and item.dtype == torch.double and is_plain(item)):
            return item
        dtype = getattr(item.untyped_storage(), _ASKED, torch.get_default_dtype())
        return item.new_empty_strided(item.shape, item.stride(), dtype=dtype)

    drawn = call.mapped(as_asked).run()
    if written := call.written:
        return written[0].copy_(drawn)
    wide = drawn.to(_wide_type(drawn.dtype))
    if is_plain(wide):
        setattr(wide.untyped_storage(), _ASKED, drawn.dtype)
    return wide


@contextmanager
def _default_float64() -> Iterator[None]:
    torch = sys.modules["torch"]
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.double)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)
