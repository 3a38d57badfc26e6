"""The one walk that turns a value into named arrays."""

import dataclasses
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.values import contents, converters, keys, libraries
from pytest_numgold.values.converters.converter import (
    Along,
    Attributes,
    Bare,
    Parts,
    Table,
)
from pytest_numgold.values.converters.tensors import bare_numbers, is_numpys_own
from pytest_numgold.values.converters.times import in_standard_unit
from pytest_numgold.values.dtypes import Array, dtype_name, is_number
from pytest_numgold.values.leaf import Axes, Coordinates, Exact, Leaf, Leaves, Points, object_leaf
from pytest_numgold.values.packing import LONGEST_RECORD, Packer, scalar_leaf

__tracebackhide__ = True

MAX_DEPTH = 64
MARKS = frozenset({Parts, Table, Exact, Coordinates, Along, Bare, Attributes, *contents.MARKS})
_NAMED = 8


class Flattened(NamedTuple):
    """This is a value as named arrays, with what the walk noted on its way."""

    leaves: Leaves
    ignored: Sequence[str] = ()  # the paths of the parts that were left out
    ignore: tuple[keys.Key, ...] = ()  # as they were meant
    added: frozenset[str] = frozenset()  # the paths of the names that converters chose
    remarks: Sequence[str] = ()  # on what isn't checked, for a recording

    @property
    def paths(self) -> list[str]:
        return [*self.leaves, *self.ignored]


def flatten(value: object, *, modules: bool = False) -> Leaves:
    """Return the arrays of a value by path, such as `['grads'][0]`.

    Mapping keys come sorted, after the points of any trace. With `modules`, a torch module stands
    for its parameters and buffers.
    """
    return Walk(modules=modules).run(value).leaves


def flatten_ignoring(
    value: object, ignore: Sequence[keys.Key] = (), make_walk: Callable[..., "Walk"] | None = None
) -> Flattened:
    """Flatten a value, and leave out unread the parts that `ignore` matches."""
    make_walk = make_walk or Walk
    walk = make_walk(ignore=ignore)
    try:
        flat = walk.run(value)
    except (TypeError, ValueError):
        if not walk.ignoring.unmatched():
            raise
    # A key that matches none of the user's own names may mean one that a converter chose.
    if unmatched := walk.ignoring.unmatched():
        walk = make_walk(ignore=ignore)
        walk.ignoring.may_be_added = unmatched
        flat = walk.run(value)
    return flat


class Walk:
    """A walk visits each part of one value, and collects its arrays under their paths."""

    packer = Packer(converters.find)

    def __init__(self, *, modules: bool = False, ignore: Sequence[keys.Key] = ()) -> None:
        self.leaves: Leaves = {}
        self.modules = modules
        self.ignore = ignore
        self.ancestors: list[int] = []
        self.ignored: list[str] = []
        self.ignoring = keys.Ignoring(ignore)
        self.remarks: dict[str, list[str]] = {}
        # What holds for all the leaves below the present part.
        self.in_structure = self.in_coordinates = self.in_object = False
        self.bare_type: str | None = None
        self.axes: Axes | None = None

    def run(self, value: object) -> Flattened:
        self.visit(value, "", "cpu")
        if not self.leaves:
            raise ValueError("ignore leaves nothing of the value, so nothing would be checked")
        leaves = dict(sorted(self.leaves.items(), key=lambda item: not item[1].is_point))
        added = frozenset(self.ignoring.added)
        return Flattened(
            leaves,
            self.ignored,
            ignore=tuple(self.ignoring.as_meant(key, added) for key in self.ignore),
            added=added,
            remarks=[text.format(_listed(names)) for text, names in self.remarks.items()],
        )

    @contextmanager
    def _within(self, **state: object) -> Iterator[None]:
        outer = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        try:
            yield
        finally:
            vars(self).update(outer)

    def remark(self, text: str, name: str) -> None:
        if name not in (names := self.remarks.setdefault(text, [])):
            names.append(name)

    def visit(self, value: Any, path: str, device: str) -> None:
        if self.ignore and self.ignoring.leaves_out(path):
            self.ignored.append(path)
            return
        if id(value) in self.ancestors:
            if self.in_object:  # such as the way back to its parent
                return
            raise ValueError(f"value{path} contains itself: a cyclic value can't be compared")
        if len(self.ancestors) > MAX_DEPTH:
            raise ValueError(f"value{path[:40]}... is nested more than {MAX_DEPTH} levels deep")
        self.ancestors.append(id(value))
        try:
            self._dispatch(value, path, device)
        finally:
            self.ancestors.pop()

    def _dispatch(self, value: Any, path: str, device: str) -> None:
        if type(value) is np.ndarray:
            self._array(value, path, device)
        elif type(value) is dict:
            self._mapping(value, path, device)
        elif type(value) in MARKS:
            self._marked(value, path, device)
        elif type(value) not in converters.PLAIN_TYPES and (
            row := self.packer.find(value.__class__)
        ):
            self._converted(value, row.convert(value), path)
        elif isinstance(value, np.ndarray):
            own = is_numpys_own(value)
            with self._within(bare_type=self.bare_type if own else libraries.type_name(value)):
                self._array(value, path, device)
        elif isinstance(value, str):
            self._string(value, path)
        elif leaf := scalar_leaf(value):
            self.add(path, leaf)
        elif isinstance(value, Points):
            self._trace(value, path)
        elif isinstance(value, os.PathLike):
            self._file(Path(value), path)
        elif (fields := self._fields(value)) is not None:
            self._mapping(fields, path, device)
        elif isinstance(value, memoryview):
            self._array(np.asarray(value), path, device)
        elif isinstance(value, Sequence | Mapping):
            self._sequence(value if isinstance(value, Sequence) else list(value), path, device)
        elif isinstance(value, Set) and not hasattr(value, "__array__"):
            self._set(value, path, device)
        elif (numbers := bare_numbers(value)) is not NotImplemented or not self._object(
            value, path
        ):
            self._converted(value, numbers, path)

    def _marked(self, value: Any, path: str, device: str) -> None:
        match value:
            case Parts():
                self.ignoring.added.update(f"{path}[{name!r}]" for name in value)
                table = Axes(path, ()) if isinstance(value, Table) else None
                with self._within(axes=self.axes or table):
                    self._mapping(value, path, device)
            case Exact(part):
                with self._within(in_structure=True, in_coordinates=False):
                    self._dispatch(part, path, device)
            case Coordinates(part):
                with self._within(
                    in_structure=True, in_coordinates=self.in_coordinates or not self.in_structure
                ):
                    self._dispatch(part, path, device)
            case Along(part, names):
                is_scattered = self.axes and self.axes.names is None
                axes = self.axes if is_scattered else self.axes and self.axes._replace(names=names)
                with self._within(axes=axes):
                    self._dispatch(part, path, device)
            case Bare(array, type_name):
                with self._within(bare_type=type_name):
                    self._array(array, path, device)
            case Attributes(items):
                self._attributes(items, path)
            case _:
                contents.add_marked(self, value, path)

    def _file(self, file: Path, path: str) -> None:
        contents.add_file(self, file, path)

    def _converted(self, value: Any, nest: Any, path: str) -> None:
        if nest is NotImplemented and self.in_object:
            return self.remark("{} can't be stored, and is left out", f"value{path}")
        if nest is NotImplemented:
            raise TypeError(
                f"value{path} has the unsupported type {libraries.type_name(value)}, or holds no "
                "data. Pass its numbers as arrays, lists or a dict (for a module, its "
                "state_dict()), leave it out with ignore=, or convert it with register_type."
            )
        return self.visit(nest, path, libraries.device_of(value))

    def add(self, path: str, leaf: Leaf) -> None:
        if path in self.leaves:
            raise ValueError(f"value{path} stands for two different items")
        if leaf.array.dtype.kind in "mM":
            leaf.array = self._times(leaf.array)
            leaf.dtype = dtype_name(leaf.array.dtype)
        if self.in_structure:
            takes_tolerance = self.in_coordinates and leaf.array.dtype.kind == "f"
            leaf.is_label, leaf.exact = True, leaf.exact or not takes_tolerance
        if self.axes:
            is_whole = self.axes.names is None or len(self.axes.names) <= leaf.array.ndim
            leaf.axes = self.axes if is_whole else self.axes._replace(names=())
        leaf.bare_type = leaf.bare_type or self.bare_type
        self.leaves[path] = leaf

    def _times(self, array: Array) -> Array:
        return in_standard_unit(array)

    def _attributes(self, items: Mapping[Any, Any], path: str) -> None:
        for name, item in items.items():
            inner, leaf = f"{path}[{name!r}]", self.packer.pack([item], MAX_DEPTH)
            is_array = isinstance(item, np.ndarray)
            if (
                item if is_array else leaf.array if leaf else np.array("")
            ).dtype.kind not in "biufc":
                self.remark("the attributes {} aren't numbers, so they aren't checked", str(name))
            else:
                with self._within(axes=None, in_structure=False):
                    self.visit(item, inner, "cpu")

    def _string(self, value: str, path: str) -> None:
        if "\n" in value and not self.in_structure:
            contents.add_lines(self, value, path)
        else:
            self._exact_string(value, path)

    def _exact_string(self, value: str, path: str) -> None:
        self.add(path, object_leaf(str.__str__(value), "str"))

    def _fields(self, value: Any) -> Mapping[Any, Any] | None:
        if isinstance(value, Mapping):
            # Some iterate over their values, as TensorLy's results do.
            return (
                value
                if all(isinstance(key, Hashable) for key in value)
                and not any(map(libraries.is_tensor, value))
                else None
            )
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

    def _object(self, value: Any, path: str) -> bool:
        """By its public attributes. False if its numbers are elsewhere."""
        if libraries.is_instance(value, "torch.nn", "Module") or isinstance(
            value, type | ModuleType
        ):
            return False
        if libraries.is_standard(type(value)):
            return False
        before = len(self.leaves), len(self.ignored)
        with self._within(in_object=True):
            for name, item in libraries.public_attributes(value, accessors=True).items():
                self.visit(item, f"{path}[{name!r}]", "cpu")
        self.remark(
            "only the public attributes of {} are stored; register_type can choose others",
            libraries.type_name(value),
        )
        for name in (private := libraries.private_arrays(value)):
            self.remark("the private arrays {} aren't checked", f"value{path}.{name}")
        new = list(self.leaves.values())[before[0] :]
        numbers = [x for x in new if is_number(x.dtype) and x.dtype != "bool"]
        # Beside private arrays, single numbers are only its settings.
        has_data = any(x.array.ndim or not private for x in numbers)
        return self.in_object or has_data or len(self.ignored) > before[1]

    def _mapping(self, mapping: Mapping[Any, Any], path: str, device: str) -> None:
        if not mapping:
            self.add(path, object_leaf([], "none"))
        steps = [(f"[{keys.step_text(key, path)}]", item) for key, item in mapping.items()]
        for step, item in sorted(steps, key=lambda pair: keys.step_order(pair[0])):
            self.visit(item, path + step, device)

    def _trace(self, trace: Points, path: str) -> None:
        if not trace.points:
            raise ValueError("the trace is empty: run the module inside it, or check its filter")
        for name, leaves in self._points(trace).items():
            point = f"{path}[{name!r}]"
            for inner, leaf in leaves.items():
                if self.ignore and self.ignoring.leaves_out(point + inner):
                    self.ignored.append(point + inner)
                else:
                    axes = leaf.axes and leaf.axes._replace(table=point + leaf.axes.table)
                    self.add(point + inner, dataclasses.replace(leaf, is_point=True, axes=axes))

    def _points(self, trace: Points) -> Mapping[str, Leaves]:
        return trace.points

    def _sequence(self, items: Sequence[Any], path: str, device: str) -> None:
        if not self._loses_an_item(items, path) and self._as_arrays(items, path, device):
            return
        axes = self.axes._replace(names=None) if self.axes and self.axes.names else self.axes
        with self._within(axes=axes):
            for index, item in enumerate(items):
                self.visit(item, f"{path}[{index}]", device)

    def _loses_an_item(self, items: Sequence[Any], path: str) -> bool:
        """A short record such as (loss, seconds) stays apart, so that its items can be ignored."""
        if not self.ignore or len(items) > LONGEST_RECORD:
            return False
        return any(self.ignoring.leaves_out(f"{path}[{index}]") for index in range(len(items)))

    def _as_arrays(self, items: Sequence[Any], path: str, device: str) -> bool:
        if leaf := self.packer.pack(items, MAX_DEPTH - len(self.ancestors)):
            self.add(path, leaf)
        elif (with_gaps := self.packer.masked_series(items)) is not None:
            self._dispatch(with_gaps, path, device)
        elif stacked := self.packer.stack(items):
            self._dispatch(stacked, path, device)
        else:
            return False
        return True

    def _set(self, members: Set[Any], path: str, device: str) -> None:
        """As a sorted list. The order of iteration depends on hashes, which vary between runs."""

        def sort_key(member: object) -> list[Any]:
            walk = type(self)(modules=self.modules)
            walk.ancestors = self.ancestors
            walk.visit(member, path + "[...]", device)
            return [(inner, *_sortable(leaf)) for inner, leaf in walk.leaves.items()]

        kinds = set(map(type, members))
        ordered = sorted(members) if kinds in ({int}, {str}) else sorted(members, key=sort_key)
        self._dispatch(Exact(ordered) if kinds == {int} else ordered, path, device)

    def _sharing_axes(self, array: Array, path: str) -> AbstractContextManager[None]:
        return self._within(axes=self.axes or Axes(path, tuple(map(str, range(array.ndim)))))

    def _array(self, array: Array, path: str, device: str) -> None:
        if array.dtype.names is not None:
            with self._sharing_axes(array, path):
                self._mapping({name: array[name] for name in array.dtype.names}, path, device)
        elif libraries.is_instance(array, "numpy.ma", "MaskedArray"):
            mask = np.ma.getmaskarray(array)
            visible = np.where(mask, np.zeros((), array.dtype), array.data)
            with self._sharing_axes(array, path):
                self._dispatch(Parts(data=visible, mask=mask), path, device)
        elif hasattr(array.dtype, "na_object"):
            texts = [item if isinstance(item, str) else None for item in array.ravel().tolist()]
            self.add(path, object_leaf(np.array(texts, object).reshape(array.shape), "str"))
        elif array.dtype.kind in "UT":
            self.add(path, object_leaf(array, "str"))
        elif array.dtype.kind == "S" or array.dtype.type is np.void:
            self.add(path, object_leaf(array, "bytes"))
        elif array.dtype.kind == "O":
            self.visit(array.tolist(), path, device)
        else:
            self.add(path, Leaf(np.asarray(array), dtype_name(array.dtype), device))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (
        f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
    )


def _sortable(leaf: Leaf) -> tuple[str, list[Any], str]:
    """By number first, so that rounding noise leaves the order alone."""
    items = leaf.array.ravel().tolist()
    numbers = [(x.real, x.imag) for x in items if isinstance(x, int | float | complex) and x == x]
    return leaf.dtype, numbers, repr(items)
