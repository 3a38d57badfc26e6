"""This module intercepts each operator that torch runs, forward and backward.

It imports torch only when it is used.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from pytest_numgold.runtime.imports import on_import

# They give no numbers, or none that depend on their arguments.
_WITHOUT_RESULT = ("empty", "new_empty", "resize", "set_", "record_stream", "_assert", "lift_")
# Batch norm updates its running statistics without its schema saying so.
_WRITTEN_UNDECLARED = ("running_mean", "running_var")


# They only move numbers, alike on every machine, and often a model's whole weights.
MOVING = frozenset(
    {"_unsafe_view", "cat", "clone", "fill_", "stack", "zeros"}
    | {"embedding", "gather", "index", "index_select"}
)
CASTS = frozenset({"_to_copy", "copy_", "to"})


class Call(NamedTuple):
    """This is one call of a torch operator, which can be changed before it runs."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__)

    @property
    def inputs(self) -> list[Any]:
        return tensors_in((self.args, self.kwargs))

    @property
    def written(self) -> list[Any]:
        """Return the tensors among its arguments that it changes."""
        return tensors_in(
            [
                self.args[position] if position < len(self.args) else self.kwargs.get(name)
                for position, name in _written_arguments(self.operator)
            ]
        )

    def results(self, returned: Any) -> list[Any]:
        written = self.written
        return written + [x for x in tensors_in(returned) if not any(x is y for y in written)]

    def mapped(self, function: Callable[[Any], Any]) -> "Call":
        return Call(self.operator, _mapped(function, self.args), _mapped(function, self.kwargs))


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    return [
        (position, x.name)
        for position, x in enumerate(operator._schema.arguments)
        if (x.alias_info and x.alias_info.is_write) or x.name in _WRITTEN_UNDECLARED
    ]


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {name: _mapped(function, item) for name, item in nest.items()}
    if isinstance(nest, list | tuple):
        items = [_mapped(function, item) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    return function(nest)


def tensors_in(nest: Any) -> list[Any]:
    import torch

    if isinstance(nest, dict | list | tuple):
        items = nest.values() if isinstance(nest, dict) else nest
        return [tensor for item in items for tensor in tensors_in(item)]
    return [nest] if isinstance(nest, torch.Tensor) else []


def is_plain(tensor: Any) -> bool:
    """Tell whether a tensor is a dense array of numbers that can be read."""
    import torch

    unusual = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    own_type = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return own_type and tensor.layout == torch.strided and not unusual


def is_inexact(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def in_wider_type(call: Call, bits: int) -> list[Any] | None:
    """Run a call on copies in floats of `bits`. Return None if torch has no such kernel."""
    import torch

    real, pair = getattr(torch, f"float{bits}"), getattr(torch, f"complex{2 * bits}")
    written = call.written

    def widened(item: Any) -> Any:
        if isinstance(item, torch.dtype):
            return pair if item.is_complex else real if item.is_floating_point else item
        if not isinstance(item, torch.Tensor):
            return item
        dtype = widened(item.dtype)
        return item.to(dtype, copy=any(item is x for x in written))

    try:
        wide = call.mapped(widened)
        return wide.results(wide.run())
    except (RuntimeError, TypeError):
        return None


@cache
def gives_numbers(operator: Any) -> bool:
    """Tell an operator that computes from views, allocations and the like."""
    import torch

    if not hasattr(operator, "_schema") or torch.Tag.inplace_view in operator.tags:
        return False
    return not operator.is_view and not operator.__name__.startswith(_WITHOUT_RESULT)


def is_repeatable(call: Call) -> bool:
    """Tell whether running a call again draws from no generator, and talks to no other process."""
    import torch

    if "c10d" in call.operator.namespace or call.operator.namespace == "profiler":
        return False
    if torch.Tag.nondeterministic_seeded not in call.operator.tags:
        return True
    # Attention is marked as seeded for the sake of its dropout.
    names = [argument.name for argument in call.operator._schema.arguments]
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    return "dropout_p" in names and not given.get("dropout_p")


@contextmanager
def intercepted(handle: Callable[[Call], Any]) -> Iterator[None]:
    """Let `handle` run each operator of the calling thread and its backward passes."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first operator would import the compiler, which takes seconds

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handle(Call(operator, args, kwargs or {}))

    with Mode():
        yield


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run what `torch.compile` wraps as it is written, and leave its cached graphs alone."""
    with ExitStack() as stack:

        def force_eager() -> None:
            if "torch._dynamo" in sys.modules and can_run_uncompiled():
                stack.enter_context(sys.modules["torch"].compiler.set_stance("force_eager"))

        force_eager()
        stack.enter_context(on_import(["torch._dynamo"], force_eager))
        yield


def can_run_uncompiled() -> bool:
    """Tell whether torch can set its compiler aside, as it can from 2.6."""
    return hasattr(sys.modules["torch"].compiler, "set_stance")


def enters_compiled_code(code: CodeType) -> bool:
    is_wrapper = code.co_name in ("compile_wrapper", "_fn") and "callback" in code.co_freevars
    return is_wrapper and code.co_filename.endswith("eval_frame.py")
