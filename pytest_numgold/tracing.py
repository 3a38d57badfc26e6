"""`trace` collects the output of each layer of a module, in the order in which they ran."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from pytest_numgold.check.traces import new_trace
from pytest_numgold.errors import GoldenError, GoldenWarning
from pytest_numgold.runtime.operators import can_run_uncompiled, enters_compiled_code, uncompiled
from pytest_numgold.values.libraries import is_instance
from pytest_numgold.values.trace import Trace

__tracebackhide__ = True

_WHOLE_MODULE = "(output)"

NameFilter = str | Iterable[str] | Callable[[str], bool]


@contextmanager
def trace(
    module: Any = None, *, gradients: bool = False, only: NameFilter | None = None
) -> Iterator[Trace]:
    """Collect the output of each layer of a torch module that runs inside the block.

    With `gradients`, a backward pass inside the block adds the gradients of those outputs and of
    the parameters. `only` keeps the layers whose names match a glob, any of several, or a
    predicate. Without a module the trace holds just the points given to its `add`.
    """
    if module is not None and not is_instance(module, "torch.nn", "Module"):
        raise TypeError(f"trace takes a torch module or nothing, not {type(module).__name__}")
    layers = () if module is None or can_run_uncompiled() else module.modules()
    if any(hasattr(x, "_orig_mod") or getattr(x, "_compiled_call_impl", None) for x in layers):
        raise GoldenError("tracing a compiled model needs torch 2.6: trace the model uncompiled")
    points = new_trace()
    wanted = _predicate(only)
    gradient_count = 0
    saw_compiled_code = False
    with ExitStack() as hooks:
        if module is not None:
            hooks.enter_context(uncompiled())

        def watch_gradient(tensor: Any, add: Callable[[Any], None]) -> None:
            if gradients and getattr(tensor, "requires_grad", False):
                hooks.enter_context(tensor.register_hook(partial(on_gradient, add)))

        def on_gradient(add: Callable[[Any], None], gradient: Any) -> None:
            nonlocal gradient_count
            if gradient is not None:
                gradient_count += 1
                add(gradient)

        def on_output(name: str, layer: Any, inputs: Any, output: Any) -> None:
            nonlocal saw_compiled_code
            saw_compiled_code = saw_compiled_code or _is_in_compiled_code()
            for array, add in points.add_output(name, output):
                watch_gradient(array, add)

        for name, layer in () if module is None else module.named_modules():
            if wanted(name or _WHOLE_MODULE):
                hook = partial(on_output, name or _WHOLE_MODULE)
                hooks.enter_context(layer.register_forward_hook(hook))
        for name, parameter in () if module is None else module.named_parameters():
            if wanted(name.rpartition(".")[0] or _WHOLE_MODULE):
                watch_gradient(parameter, partial(points.add, f"{name}.grad"))
        yield points
    if gradients and module is not None and not gradient_count:
        raise GoldenError(
            "trace(gradients=True) got no gradient. Call backward() inside the block, and check "
            "that its filter keeps a layer whose output or parameters require one."
        )
    if saw_compiled_code:
        message = "trace ran a model without torch.compile, since a compiled graph has no layers"
        warnings.warn(message, GoldenWarning, stacklevel=3)


def _is_in_compiled_code() -> bool:
    stack = traceback.walk_stack(None) if "torch._dynamo" in sys.modules else ()
    return any(enters_compiled_code(frame.f_code) for frame, _ in stack)


def _predicate(only: NameFilter | None) -> Callable[[str], bool]:
    if callable(only):
        return only
    if only is None:
        return lambda name: True
    globs = [only] if isinstance(only, str) else list(only)
    return lambda name: any(fnmatchcase(name, glob) for glob in globs)
