"""A trace as a value: named points, copied in the order in which they came."""

from collections import Counter
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from pytest_numgold.values.converters import opened_for_trace
from pytest_numgold.values.leaf import Leaves, Points, snapshot
from pytest_numgold.values.libraries import arrays_in
from pytest_numgold.values.walk import flatten_ignoring

__tracebackhide__ = True


class Trace(Points):
    """Give it to `assert_golden` or `assert_agrees`, or return it to `assert_reproducible`."""

    def __init__(self) -> None:
        super().__init__()
        self._uses: Counter[str] = Counter()
        self._format_1_uses: Counter[str] = Counter()

    def add(self, name: str, value: object) -> None:
        """Add a copy of `value` as the next point. A name's second use becomes `name#2`."""
        self._add_flat(str(name), value)

    def _add_flat(self, name: str, value: object, *, in_format_1: bool = True) -> None:
        flat = flatten_ignoring(value)
        self._append(name, flat.leaves, flat.bare() if in_format_1 else {})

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


def add_output(trace: Trace, name: str, output: Any) -> list[tuple[Any, Callable[[Any], None]]]:
    """Add what a layer returned. Gives each of its arrays, and a function to add its gradient."""
    # Layers also return caches and other objects that are no result.
    arrays, unopened = dict(arrays_in(output, opened_for_trace)), dict(arrays_in(output))
    both = {id(x): x for x in (*arrays.values(), *unopened.values())}
    flat = {key: flatten_ignoring(array) for key, array in both.items()}
    leaves = _joined({path: flat[id(array)].leaves for path, array in arrays.items()})
    if not leaves:
        return []
    older = _joined({path: flat[id(array)].bare() for path, array in unopened.items()})
    unique = trace._append(name, leaves, older)
    return [
        (array, partial(trace._add_flat, f"{unique}{path}.grad", in_format_1=path in unopened))
        for path, array in arrays.items()
    ]


def _joined(parts: dict[str, Leaves]) -> Leaves:
    return {path + inner: leaf for path, part in parts.items() for inner, leaf in part.items()}


def _unused_name(name: str, taken: Container[str], uses: Counter[str]) -> str:
    unique = name
    while unique in taken:
        uses[name] += 1
        unique = f"{name}#{uses[name] + 1}"
    return unique
