"""The one walk that turns a value into named arrays."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.values import converters, keys, libraries
from pytest_numgold.values.converters import format_1, tensors
from pytest_numgold.values.converters.converter import Bare
from pytest_numgold.values.converters.tensors import bare_numbers, is_numpys_own
from pytest_numgold.values.converters.times import in_standard_unit
from pytest_numgold.values.dtypes import Array, dtype_name
from pytest_numgold.values.leaf import Exact, Leaf, Leaves, Points, object_leaf
from pytest_numgold.values.packing import LONGEST_RECORD, masked_series, pack, scalar_leaf, stack

__tracebackhide__ = True

MAX_DEPTH = 64


class Flattened(NamedTuple):
    leaves: Leaves
    ignored: Sequence[str] = ()  # the paths of the parts that were left out
    in_format_1: Callable[[], Leaves] | None = None

    def bare(self) -> Leaves:
        """With labelled types as their numbers, which is what format 1 held."""
        return self.in_format_1() if self.in_format_1 else self.leaves

    @property
    def paths(self) -> list[str]:
        return [*self.leaves, *self.ignored]


def flatten(value: object, *, modules: bool = False, as_format_1: bool = False) -> Leaves:
    """The value's arrays by path, such as `['grads'][0]`. Mapping keys come sorted,
    after the points of any trace.

    With `modules`, a torch module stands for its parameters and buffers. `as_format_1` gives what
    goldens of that format hold.
    """
    return Walk(modules, (), as_format_1).run(value)


def flatten_ignoring(value: object, ignore: Sequence[keys.Key] = ()) -> Flattened:
    """The parts that the keys match are left out unread."""
    walk = Walk(modules=False, ignore=ignore, as_format_1=False)
    leaves = walk.run(value)

    def in_format_1() -> Leaves:
        try:
            return Walk(False, ignore, True).run(value) if walk.left_format_1 else leaves
        except (TypeError, ValueError):
            return leaves  # no golden of format 1 can hold it

    return Flattened(leaves, walk.ignored, in_format_1)


class Walk:
    def __init__(self, modules: bool, ignore: Sequence[keys.Key], as_format_1: bool) -> None:
        self.leaves: Leaves = {}
        self.modules, self.ignore, self.as_format_1 = modules, ignore, as_format_1
        self.find = format_1.find if as_format_1 else converters.find
        self.ancestors: list[int] = []
        self.ignored: list[str] = []
        self.in_structure = False
        self.bare_type: str | None = None
        self.left_format_1 = False

    def run(self, value: object) -> Leaves:
        self.visit(value, "", "cpu")
        if not self.leaves:
            raise ValueError("ignore leaves nothing of the value, so nothing would be checked")
        return dict(sorted(self.leaves.items(), key=lambda item: not item[1].is_point))

    def visit(self, value: Any, path: str, device: str) -> None:
        if self.ignore and self._is_ignored(path):
            self.ignored.append(path)
            return
        if id(value) in self.ancestors:
            raise ValueError(f"value{path} contains itself: a cyclic value can't be compared")
        if len(self.ancestors) > MAX_DEPTH:
            raise ValueError(f"value{path[:40]}... is nested more than {MAX_DEPTH} levels deep")
        self.ancestors.append(id(value))
        try:
            self._dispatch(value, path, device)
        finally:
            self.ancestors.pop()

    def _is_ignored(self, path: str) -> bool:
        return keys.matches_any(self.ignore, path)

    def _dispatch(self, value: Any, path: str, device: str) -> None:
        if type(value) is np.ndarray:
            self._array(value, path, device)
        elif type(value) is dict:
            self._mapping(value, path, device)
        elif type(value) not in converters.PLAIN_TYPES and (row := self.find(value.__class__)):
            self.left_format_1 |= row not in tensors.CONVERTERS
            self._converted(value, row.convert(value), path)
        elif isinstance(value, np.ndarray):
            own = is_numpys_own(value)
            self._bare(value, self.bare_type if own else libraries.type_name(value), path, device)
        elif leaf := scalar_leaf(value):
            self._add(path, leaf)
        elif isinstance(value, Exact):
            self._structure(value.part, path, device)
        elif isinstance(value, Bare):
            self._bare(value.array, value.type_name, path, device)
        elif isinstance(value, Points):
            self._trace(value, path)
        elif (fields := self._fields(value)) is not None:
            self._mapping(fields, path, device)
        elif isinstance(value, memoryview):
            self._array(np.asarray(value), path, device)
        elif isinstance(value, Sequence):
            self._sequence(value, path, device)
        elif isinstance(value, Set) and not hasattr(value, "__array__"):
            self._set(value, path, device)
        else:
            self._converted(value, bare_numbers(value), path)

    def _converted(self, value: Any, nest: Any, path: str) -> None:
        if nest is NotImplemented:
            raise TypeError(
                f"value{path} has the unsupported type {libraries.type_name(value)}, or holds no "
                "data. Pass its numbers as arrays, lists or a dict (for a module, its "
                "state_dict()), leave it out with ignore=, or convert it with register_type."
            )
        self.visit(nest, path, libraries.device_of(value))

    def _add(self, path: str, leaf: Leaf) -> None:
        if path in self.leaves:
            raise ValueError(f"value{path} stands for two different items")
        if leaf.array.dtype.kind in "mM" and not self.as_format_1:
            leaf.array = in_standard_unit(leaf.array)
            leaf.dtype, self.left_format_1 = dtype_name(leaf.array.dtype), True
        leaf.exact |= self.in_structure
        leaf.bare_type = leaf.bare_type or self.bare_type
        self.leaves[path] = leaf

    def _structure(self, part: Any, path: str, device: str) -> None:
        outer, self.in_structure = self.in_structure, True
        self._dispatch(part, path, device)
        self.in_structure = outer

    def _bare(self, array: Array, type_name: str | None, path: str, device: str) -> None:
        outer, self.bare_type = self.bare_type, type_name
        self._array(array, path, device)
        self.bare_type = outer

    def _fields(self, value: Any) -> Mapping[Any, Any] | None:
        if isinstance(value, Mapping):
            return value
        if isinstance(value, tuple):
            # SciPy keeps some fields out of the tuple, and torch returns struct sequences.
            names = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
            names = (*names, *getattr(value, "_extra_fields", ()))
            return {name: getattr(value, name) for name in names} or None
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if self.modules and libraries.is_instance(value, "torch.nn", "Module"):
            return dict(value.named_parameters()) | dict(value.named_buffers())
        return None

    def _mapping(self, mapping: Mapping[Any, Any], path: str, device: str) -> None:
        if not mapping:
            self._add(path, object_leaf([], "none"))
        steps = [(f"[{_key_text(key, path)}]", item) for key, item in mapping.items()]
        for step, item in sorted(steps, key=lambda pair: pair[0]):
            self.visit(item, path + step, device)

    def _trace(self, trace: Points, path: str) -> None:
        if not trace.points:
            raise ValueError("the trace is empty: run the module inside it, or check its filter")
        self.left_format_1 = True
        points = trace.format_1_points if self.as_format_1 else trace.points
        for name, leaves in points.items():
            for inner, leaf in leaves.items():
                whole = f"{path}[{name!r}]{inner}"
                if self._is_ignored(whole):
                    self.ignored.append(whole)
                else:
                    self._add(whole, dataclasses.replace(leaf, is_point=True))

    def _sequence(self, items: Sequence[Any], path: str, device: str) -> None:
        if not self._loses_an_item(items, path) and self._as_arrays(items, path, device):
            return
        for index, item in enumerate(items):
            self.visit(item, f"{path}[{index}]", device)

    def _loses_an_item(self, items: Sequence[Any], path: str) -> bool:
        """A short record such as (loss, seconds) stays apart, so that its items can be ignored."""
        if not self.ignore or len(items) > LONGEST_RECORD:
            return False
        return any(self._is_ignored(f"{path}[{index}]") for index in range(len(items)))

    def _as_arrays(self, items: Sequence[Any], path: str, device: str) -> bool:
        if leaf := pack(items, MAX_DEPTH - len(self.ancestors), self.as_format_1):
            self._add(path, leaf)
        elif (with_gaps := masked_series(items, self.as_format_1)) is not None:
            self._dispatch(with_gaps, path, device)
        elif not self.as_format_1 and (stacked := stack(items)):
            self._mapping(stacked, path, device)
        else:
            return False
        self.left_format_1 = True  # perhaps, since its items may have been converted
        return True

    def _set(self, members: Set[Any], path: str, device: str) -> None:
        """As a sorted list. The order of iteration depends on hashes, which vary between runs."""

        def contents(member: object) -> list[Any]:
            walk = Walk(self.modules, (), self.as_format_1)
            walk.ancestors = self.ancestors
            walk.visit(member, path + "[...]", device)
            return [(inner, *_sortable(leaf)) for inner, leaf in walk.leaves.items()]

        kinds = set(map(type, members))
        ordered = sorted(members) if kinds in ({int}, {str}) else sorted(members, key=contents)
        self._dispatch(Exact(ordered) if kinds == {int} else ordered, path, device)

    def _array(self, array: Array, path: str, device: str) -> None:
        if array.dtype.names is not None:
            self._mapping({name: array[name] for name in array.dtype.names}, path, device)
        elif isinstance(array, np.ma.MaskedArray):
            mask = np.ma.getmaskarray(array)
            visible = np.where(mask, np.zeros((), array.dtype), array.data)
            self._mapping({"data": visible, "mask": mask}, path, device)
        elif hasattr(array.dtype, "na_object"):
            texts = [item if isinstance(item, str) else None for item in array.ravel().tolist()]
            self._add(path, object_leaf(np.array(texts, object).reshape(array.shape), "str"))
        elif array.dtype.kind in "UT":
            self._add(path, object_leaf(array, "str"))
        elif array.dtype.kind == "S" or array.dtype.type is np.void:
            self._add(path, object_leaf(array, "bytes"))
        elif array.dtype.kind == "O":
            self.visit(array.tolist(), path, device)
        else:
            self._add(path, Leaf(np.asarray(array), dtype_name(array.dtype), device))


def _sortable(leaf: Leaf) -> tuple[str, list[Any], str]:
    """By number first, so that rounding noise leaves the order alone."""
    items = leaf.array.ravel().tolist()
    numbers = [(x.real, x.imag) for x in items if isinstance(x, int | float | complex) and x == x]
    return leaf.dtype, numbers, repr(items)


def _key_text(key: object, path: str) -> str:
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}.{key.name}"
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, tuple):
        return f"({', '.join(_key_text(part, path) for part in key)},)"
    if key is None or isinstance(key, str | bytes | int | float):
        return repr(key)
    raise TypeError(
        f"value{path} has a key of the unsupported type {type(key).__qualname__}. "
        "Use strings, numbers, enums or tuples of them."
    )
