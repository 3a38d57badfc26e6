"""This probe runs torch code in float64, with the random numbers that its own types draw."""

import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import xxhash

from pytest_numgold.runtime.imports import Author, author_of, on_import
from pytest_numgold.runtime.lineage import fingerprint
from pytest_numgold.runtime.operators import (
    Call,
    gives_numbers,
    intercepted,
    is_inexact,
    is_plain,
    is_repeatable,
    tensors_in,
    uncompiled,
)

# These attributes of a storage give the type that its tensor was asked to have, the digest of its
# numbers, and the type that it has in a plain run if it is one of the shared inputs.
_ASKED = "_numgold_asked"
_DIGEST = "_numgold_digest"
_SHARED = "_numgold_shared"
# This one is true from its allocation until one of torch's own operators writes it.
_UNWRITTEN = "_numgold_unwritten"


@dataclass
class Widening:
    """These facts say how far a test's run in float64 can be trusted."""

    # These digests are of the narrow numbers that came from outside torch. Where two versions got
    # other such numbers, the rounding in those can part them in float64 too.
    outside: set[str] = field(default_factory=set)
    # A draw in float64 may be meant so, or may only follow the dtype of a tensor that was widened.
    has_wide_draws: bool = False
    has_jax: bool = False  # which leaves a narrow array narrow, unless it computes with it
    is_partial: bool = False  # a kernel has run that computes in a type of its own

    def __or__(self, other: "Widening") -> "Widening":
        """Return what holds for either of two runs."""
        return Widening(*(a | b for a, b in zip(astuple(self), astuple(other), strict=True)))


_widening = Widening()  # of the test that is running, or else of the imports


def current_widening() -> Widening:
    return _widening


def note_outside(content: bytes) -> None:
    _widening.outside.add(xxhash.xxh3_64_hexdigest(content))


@contextmanager
def widening_of_test() -> Iterator[Widening]:
    """Collect the facts of one test, which begin with those of the imports."""
    global _widening
    of_imports = _widening
    _widening = replace(of_imports, outside=set(of_imports.outside))
    try:
        yield _widening
    finally:
        _widening = of_imports


class Float64:
    """This context manager computes every torch operator in float64."""

    def __init__(
        self,
        *,
        keeps_wide_draws: bool = False,
        shared: Collection[str] = (),
        restores: bool = False,
    ) -> None:
        """Draws that ask for float64 get the default dtype, unless `keeps_wide_draws`.

        Tensors whose `fingerprint` is among `shared` are rounded as they are in a plain run.
        Parameters are widened in place, and only if it `restores` do they get their data back.
        """
        self.keeps_wide_draws = keeps_wide_draws
        self.shared = shared
        self.restores = restores

    def __enter__(self) -> None:
        self._stack = ExitStack()
        if "torch" in sys.modules:
            self._start()
        else:
            self._stack.enter_context(on_import(["torch"], self._start))

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _start(self) -> None:
        import torch

        class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(
                self, function: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                widen_parameters(args, kwargs)
                return _call_function(function, args, kwargs or {}, shared)

        shared, widen_parameters = self.shared, self._widen_parameters
        self._originals: list[tuple[Any, Any]] = []
        self._stack.callback(self._restore)
        for mode in (uncompiled(), Mode(), intercepted(self._run)):
            self._stack.enter_context(mode)

    def _widen_parameters(self, *arguments: Any) -> None:
        """Widen them above autograd, which notes the type of a leaf."""
        for tensor in tensors_in(arguments):
            if isinstance(tensor, sys.modules["torch"].nn.Parameter) and _is_narrow(tensor):
                if self.restores:
                    self._originals.append((tensor, tensor.data))
                tensor.data = tensor.data.to(_wide_type(tensor.dtype))

    def _restore(self) -> None:
        for tensor, data in self._originals:
            tensor.data = data

    def _run(self, call: Call) -> Any:
        """Run one operator. Autocast needs nothing, since it passes over float64."""
        if call.name == "lift_fresh":  # as from NumPy
            return _marked(_widened(call.args[0]), call.args[0].dtype)
        operator = call.operator
        if operator.namespace != "aten":
            _widening.is_partial |= (
                any(map(is_inexact, call.inputs)) and operator.namespace != "prim"
            )
            return call.run()
        if operator.is_view or _is_loading(call):
            return call.run()
        result = self._draw(call) if _is_draw(call) else self._compute(call)
        if not call.name.startswith(("empty", "new_empty")) or is_plain(result):
            _note_writes(call, result)
        return result

    def _compute(self, call: Call) -> Any:
        as_shared = self._as_shared(call) if self.shared else None
        result = _run_wide(call)
        for tensor in filter(is_plain, call.results(result)):
            _marked(tensor, None)
        if as_shared:
            for tensor, rounded in zip(call.results(result), as_shared, strict=True):
                _marked(tensor.copy_(rounded), rounded.dtype)
        return result

    def _as_shared(self, call: Call) -> list[Any] | None:
        """Return the results that an operator has in a plain run, if they are shared inputs."""
        if not all(is_plain(x) and _plain_type(x) for x in call.inputs) or not is_repeatable(call):
            return None

        def narrowed(item: Any) -> Any:
            return item.to(_plain_type(item), copy=True) if tensors_in([item]) else item

        plain = call.mapped(narrowed)
        with suppress(RuntimeError):
            results = plain.results(plain.run())
            if any(fingerprint(x) in self.shared for x in results):
                return results
        return None

    def _draw(self, call: Call) -> Any:
        """Draw in the type of a plain run, since each type draws other numbers, and widen that."""
        import torch

        def drawn_type(asked: Any) -> Any:
            if asked != torch.double:
                return asked
            _widening.has_wide_draws = True
            return asked if self.keeps_wide_draws else torch.get_default_dtype()

        def as_asked(item: Any) -> Any:
            if isinstance(item, torch.dtype):
                return drawn_type(item)
            if isinstance(item, torch.Tensor) and item.dtype == torch.double and is_plain(item):
                asked = getattr(item.untyped_storage(), _ASKED, torch.get_default_dtype())
                return item.new_empty_strided(item.shape, item.stride(), dtype=drawn_type(asked))
            return item

        drawn = call.mapped(as_asked).run()
        if call.written:
            return _marked(call.written[0].copy_(drawn), drawn.dtype)
        wide = drawn.to(_wide_type(drawn.dtype))
        if is_plain(wide):
            setattr(wide.untyped_storage(), _ASKED, drawn.dtype)
        return _marked(wide, drawn.dtype)


def _run_wide(call: Call) -> Any:
    written = {id(x): (x, _widened(x)) for x in call.written if _is_narrow(x)}
    wide = call.mapped(lambda x: written[id(x)][1] if id(x) in written else _widened(x))
    # Integers, or no tensor at all, give a result of the default type.
    with nullcontext() if any(map(is_inexact, wide.inputs)) else _default_float64():
        result = wide.run()
    for narrow, copy in written.values():
        narrow.copy_(copy)
        if result is copy:
            result = narrow
    asked = call.kwargs.get("dtype")
    if asked and hasattr(result, "untyped_storage") and is_plain(result):
        setattr(result.untyped_storage(), _ASKED, asked)
    return result


def _widened(item: Any) -> Any:
    import torch

    if isinstance(item, torch.dtype):
        return _wide_type(item)
    if not (isinstance(item, torch.Tensor) and _is_narrow(item)):
        return item
    storage = item.untyped_storage()
    # Numbers such as 0 and 0.5 have not been rounded.
    if not hasattr(storage, _DIGEST) and not item.real.bfloat16().eq(item.real).all():
        content = torch.empty(0, dtype=torch.uint8, device=item.device).set_(storage)
        setattr(storage, _DIGEST, xxhash.xxh3_64_hexdigest(content.cpu().numpy()))
    if hasattr(storage, _DIGEST):
        _widening.outside.add(getattr(storage, _DIGEST))
    return item.to(_wide_type(item.dtype))


def _marked(tensor: Any, plain_type: Any) -> Any:
    """Note that a tensor holds the numbers that it has in a plain run, or with None that not."""
    if is_plain(tensor):
        setattr(tensor.untyped_storage(), _SHARED, plain_type)
    return tensor


def _plain_type(tensor: Any) -> Any:
    """Return a tensor's dtype in a plain run, or None if it has other numbers there."""
    if not is_inexact(tensor):
        return tensor.dtype
    return getattr(tensor.untyped_storage(), _SHARED, tensor.dtype)


def _call_function(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shared: Collection[str]
) -> Any:
    """Widen a literal before it is rounded, and note a kernel that takes a tensor's address."""
    import torch

    if function is torch.Tensor.data_ptr and _is_launching():
        _widening.is_partial = True
    result = function(*args, **kwargs)
    is_literal = bool(args) and isinstance(args[0], float | list | tuple)
    if not (function in (torch.tensor, torch.as_tensor) and is_literal and is_inexact(result)):
        return result
    if shared and fingerprint(result) in shared:
        return result
    return function(*args[:1], **kwargs | {"dtype": _wide_type(result.dtype)})


def _is_launching() -> bool:
    """Tell whether code other than torch's or this package's is asking for an address."""
    caller = sys._getframe(3)  # above `_call_function` and the mode
    return author_of(caller.f_code.co_filename) is not Author.FRAMEWORK


def _note_writes(call: Call, result: Any) -> None:
    """Notice a tensor that is read although no operator wrote it, as after a compiled kernel."""
    if call.name.startswith(("empty", "new_empty")):
        setattr(result.untyped_storage(), _UNWRITTEN, is_inexact(result))
        return
    for tensor in filter(is_plain, call.written):
        setattr(tensor.untyped_storage(), _UNWRITTEN, False)
    if (
        gives_numbers(call.operator)
        and not call.name.endswith("_like")
        and not call.name.startswith("new_")
    ):
        storages = (x.untyped_storage() for x in call.inputs if is_plain(x) and x.numel())
        _widening.is_partial |= any(getattr(x, _UNWRITTEN, False) for x in storages)


def _wide_type(dtype: Any) -> Any:
    import torch

    return torch.cdouble if dtype.is_complex else torch.double if dtype.is_floating_point else dtype


def _is_narrow(tensor: Any) -> bool:
    return tensor.dtype != _wide_type(tensor.dtype) and is_plain(tensor)


def _is_loading(call: Call) -> bool:
    """Tell the steps by which `torch.load` points an empty tensor at bytes of its own type."""
    return call.name == "set_" or (call.name == "empty" and list(call.args[0]) == [0])


def _is_draw(call: Call) -> bool:
    """Tell whether an operator gives random numbers that depend on no tensor's values."""
    import torch

    if torch.Tag.nondeterministic_seeded not in call.operator.tags:
        return False
    inputs = call.inputs
    return not inputs or (len(inputs) == 1 and (call.name.endswith("_like") or bool(call.written)))


@contextmanager
def _default_float64() -> Iterator[None]:
    torch = sys.modules["torch"]
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.double)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)
