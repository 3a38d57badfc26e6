"""Each layer's output, in the order in which it ran."""

import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from pytest_numgold.errors import GoldenError, GoldenWarning
from pytest_numgold.runtime.operators import can_run_uncompiled, enters_compiled_code, uncompiled
from pytest_numgold.values.converters import opened_for_trace
from pytest_numgold.values.leaf import Leaves, snapshot
from pytest_numgold.values.libraries import arrays_in, is_instance
from pytest_numgold.values.walk import PointsInBothFormats, flatten_ignoring

__tracebackhide__ = True

_WHOLE_MODULE = "(output)"

NameFilter = str | Iterable[str] | Callable[[str], bool]


class Trace(PointsInBothFormats):
    """Give it to `assert_golden` or `assert_agrees`, or return it to `assert_reproducible`."""

    def __init__(self) -> None:
        super().__init__()
        self._uses: Counter[str] = Counter()
        self._format_1_uses: Counter[str] = Counter()

    def add(self, name: str, value: object) -> None:
        """Add a copy of `value` as the next point. A name's second use becomes `name#2`."""
        self._append(str(name), *_in_both_formats(value))

    def _append(self, name: str, leaves: Leaves, format_1_leaves: Leaves) -> str:
        unique = _unused_name(name, self.points, self._uses)
        # Copied now, before an in-place operation further on can change it.
        self.points[unique] = copies = snapshot(leaves)
        if format_1_leaves:
            same = {id(leaf): copies[path] for path, leaf in leaves.items()}
            older = _unused_name(name, self.format_1_points, self._format_1_uses)
            self.format_1_points[older] = {
                path: same.get(id(leaf)) or leaf.copy() for path, leaf in format_1_leaves.items()
            }
        return unique


def _in_both_formats(value: object) -> tuple[Leaves, Leaves]:
    flat = flatten_ignoring(value)
    return flat.leaves, flat.in_format_1()


def _unused_name(name: str, taken: Container[str], uses: Counter[str]) -> str:
    unique = name
    while unique in taken:
        uses[name] += 1
        unique = f"{name}#{uses[name] + 1}"
    return unique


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
    points, wanted = Trace(), _predicate(only)
    gradient_count, saw_compiled_code = 0, False
    with ExitStack() as hooks:
        if module is not None:
            hooks.enter_context(uncompiled())

        def watch_gradient(name: str, tensor: Any, in_format_1: bool = True) -> None:
            if gradients and getattr(tensor, "requires_grad", False):
                hooks.enter_context(tensor.register_hook(partial(add_gradient, name, in_format_1)))

        def add_gradient(name: str, in_format_1: bool, gradient: Any) -> None:
            nonlocal gradient_count
            if gradient is not None:
                gradient_count += 1
                leaves, older = _in_both_formats(gradient)
                points._append(f"{name}.grad", leaves, older if in_format_1 else {})

        def add_output(name: str, layer: Any, inputs: Any, output: Any) -> None:
            nonlocal saw_compiled_code
            saw_compiled_code = saw_compiled_code or _is_in_compiled_code()
            # Layers also return caches and other objects that are no result.
            arrays, unopened = dict(arrays_in(output, opened_for_trace)), dict(arrays_in(output))
            both = {id(x): x for x in (*arrays.values(), *unopened.values())}
            flat = {key: _in_both_formats(array) for key, array in both.items()}
            leaves = _joined({path: flat[id(array)][0] for path, array in arrays.items()})
            older = _joined({path: flat[id(array)][1] for path, array in unopened.items()})
            if leaves:
                unique = points._append(name, leaves, older)
                for path, array in arrays.items():
                    watch_gradient(unique + path, array, path in unopened)

        for name, layer in () if module is None else module.named_modules():
            if wanted(name or _WHOLE_MODULE):
                hook = partial(add_output, name or _WHOLE_MODULE)
                hooks.enter_context(layer.register_forward_hook(hook))
        for name, parameter in () if module is None else module.named_parameters():
            if wanted(name.rpartition(".")[0] or _WHOLE_MODULE):
                watch_gradient(name, parameter)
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


def _joined(parts: dict[str, Leaves]) -> Leaves:
    return {path + inner: leaf for path, part in parts.items() for inner, leaf in part.items()}


def _predicate(only: NameFilter | None) -> Callable[[str], bool]:
    if callable(only):
        return only
    globs = ["*"] if only is None else [only] if isinstance(only, str) else list(only)
    return lambda name: any(fnmatchcase(name, glob) for glob in globs)
