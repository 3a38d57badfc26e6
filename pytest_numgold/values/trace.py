"""A trace is a value made of named points, which are copied in the order in which they come."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pytest_numgold.values import converters
from pytest_numgold.values.converters.converter import Finder
from pytest_numgold.values.encoding import raw_digest
from pytest_numgold.values.leaf import Leaves, Points
from pytest_numgold.values.libraries import arrays_in, is_array
from pytest_numgold.values.walk import flatten

__tracebackhide__ = True

# An array that a layer returned, and a function that adds its gradient to the trace.
Output = tuple[Any, Callable[[Any], None]]


class Trace(Points):
    """A trace collects values in order, for `assert_golden`, `assert_agrees` and the like."""

    twins: Mapping[int, "Trace"]

    def __init__(self, twins: Mapping[int, "Trace"] | None = None) -> None:
        super().__init__()
        self.twins = twins or {}
        self._uses: Counter[str] = Counter()

    def add(self, name: str, value: object) -> None:
        """Add a copy of `value` as the next point. A name's second use becomes `name#2`."""
        jax = sys.modules.get("jax")
        if jax and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            raise TypeError(
                f"the point {name!r} has no numbers yet, since JAX is tracing it. A trace doesn't "
                "work under jit, grad or vmap. Run a jitted function inside jax.disable_jit()."
            )
        unique = self._append(str(name), self.leaves_of(value), {})
        for twin in self.twins.values():
            twin._append(str(name), twin.leaves_of(value), self.points[unique])

    def add_output(self, name: str, output: object) -> list[Output]:
        """Add the arrays that a layer returned, without its caches and other objects."""
        outputs: list[Output] = []
        copies: Leaves = {}
        for trace in (self, *self.twins.values()):
            arrays = trace.arrays_of(output)
            leaves = {
                path + inner: leaf
                for path, array in arrays.items()
                for inner, leaf in trace.leaves_of(array).items()
            }
            if not leaves:
                continue
            unique = trace._append(name, leaves, copies)
            copies = trace.points[unique]
            for path, array in arrays.items():
                outputs.append((array, partial(trace._add_gradient, f"{unique}{path}.grad")))
        return outputs

    def leaves_of(self, value: object) -> Leaves:
        """Return the arrays that this trace keeps of a value."""
        return flatten(value)

    def arrays_of(self, output: object) -> dict[str, Any]:
        """Return the arrays and tensors in a layer's output, by their paths."""
        return self._arrays_of(output, converters.find)

    def _arrays_of(self, output: object, find: Finder) -> dict[str, Any]:
        def opened(value: Any) -> Any:
            row = None if is_array(value) else find(value.__class__)
            return opened(row.convert(value)) if row and row.traced else value

        return dict(arrays_in(output, opened))

    def _add_gradient(self, name: str, gradient: object) -> None:
        self._append(name, self.leaves_of(gradient), {})

    def _append(self, name: str, leaves: Leaves, copies: Leaves) -> str:
        """Add a point and return its name. It shares those of `copies` that are equal."""
        unique = name
        while unique in self.points:
            self._uses[name] += 1
            unique = f"{name}#{self._uses[name] + 1}"
        for path, leaf in leaves.items():
            known = copies.get(path)
            if known and known.dtype == leaf.dtype and raw_digest(known) == raw_digest(leaf):
                leaf.data = known.data if known.shape == leaf.shape else leaf.copy().data
            else:
                # It is copied now, before an in-place operation further on can change it.
                leaf.data = leaf.copy().data
        self.points[unique] = leaves
        return unique
