"""Each layer's output, in the order in which it ran."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from pytest_numgold.values.leaf import Leaves, snapshot
from pytest_numgold.values.libraries import arrays_in, is_instance
from pytest_numgold.values.traces import Points
from pytest_numgold.values.walk import flatten

__tracebackhide__ = True

_WHOLE_MODULE = "(output)"

NameFilter = str | Iterable[str] | Callable[[str], bool]


class Trace(Points):
    """Give it to `assert_golden` or `assert_agrees`, or return it to `assert_reproducible`."""

    def __init__(self) -> None:
        super().__init__()
        self._uses: Counter[str] = Counter()

    def add(self, name: str, value: object) -> None:
        """Add a copy of `value` as the next point. A name's second use becomes `name#2`."""
        self._append(str(name), flatten(value))

    def _append(self, name: str, leaves: Leaves) -> str:
        unique = name
        while unique in self.points:
            self._uses[name] += 1
            unique = f"{name}#{self._uses[name] + 1}"
        # Copied now, before an in-place operation further on can change it.
        self.points[unique] = snapshot(leaves)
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
    points, wanted = Trace(), _predicate(only)
    with ExitStack() as hooks:

        def watch_gradient(name: str, tensor: Any) -> None:
            if gradients and getattr(tensor, "requires_grad", False):
                hooks.enter_context(tensor.register_hook(partial(add_gradient, name)))

        def add_gradient(name: str, gradient: Any) -> None:
            if gradient is not None:
                points.add(f"{name}.grad", gradient)

        def add_output(name: str, layer: Any, inputs: Any, output: Any) -> None:
            # Layers also return caches and other objects that are no result.
            arrays = dict(arrays_in(output))
            leaves = {
                path + inner: leaf
                for path, array in arrays.items()
                for inner, leaf in flatten(array).items()
            }
            if leaves:
                unique = points._append(name, leaves)
                for path, array in arrays.items():
                    watch_gradient(unique + path, array)

        for name, layer in () if module is None else module.named_modules():
            if wanted(name or _WHOLE_MODULE):
                hook = partial(add_output, name or _WHOLE_MODULE)
                hooks.enter_context(layer.register_forward_hook(hook))
        for name, parameter in () if module is None else module.named_parameters():
            if wanted(name.rpartition(".")[0] or _WHOLE_MODULE):
                watch_gradient(name, parameter)
        yield points


def _predicate(only: NameFilter | None) -> Callable[[str], bool]:
    if callable(only):
        return only
    globs = ["*"] if only is None else [only] if isinstance(only, str) else list(only)
    return lambda name: any(fnmatchcase(name, glob) for glob in globs)
