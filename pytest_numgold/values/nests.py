"""This is the part of the walk that all formats share: arrays, scalars, containers and marks."""

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.values import converters, keys, libraries
from pytest_numgold.values.converters.converter import Along, Attributes, Parts, Table
from pytest_numgold.values.converters.times import in_standard_unit
from pytest_numgold.values.dtypes import Array, dtype_name
from pytest_numgold.values.leaf import Axes, Coordinates, Exact, Leaf, Leaves, Points, object_leaf
from pytest_numgold.values.packing import LONGEST_RECORD, Packer, scalar_leaf

__tracebackhide__ = True

MAX_DEPTH = 64  # well within Python's limit of recursion
MARKS = frozenset({Parts, Table, Exact, Coordinates, Along, Attributes})
_MOST_NAMED = 8  # in one remark


class Flattened(NamedTuple):
    """This is a value as named arrays, with what the walk noted on its way."""

    leaves: Leaves
    ignored: Sequence[str] = ()  # the paths of the parts that were left out
    ignore: tuple[keys.Key, ...] = ()  # as they were meant
    added: frozenset[str] = frozenset()  # the paths of the names that converters chose
    remarks: Sequence[str] = ()  # on what isn't checked, for a recording
    is_whole: bool = True  # false if it was read by earlier rules that may have left parts out

    @property
    def paths(self) -> list[str]:
        return [*self.leaves, *self.ignored]


class NestWalk(ABC):
    """A walk visits each part of one value, and collects its arrays under their paths.

    A subclass says how to read objects, strings and files, in which the formats differ.
    """

    packer: Packer

    def __init__(self, *, modules: bool = False, ignore: Sequence[keys.Key] = ()) -> None:
        self.leaves: Leaves = {}
        self.modules = modules
        self.ignore = ignore
        self.ancestors: list[int] = []
        self.ignored: list[str] = []
        self.ignoring = keys.Ignoring(ignore)
        self.remarks: dict[str, dict[str, None]] = {}  # the names that each text is said of
        # The rest holds for all the leaves below the present part.
        self.axes: Axes | None = None
        self.in_structure = False
        self.in_coordinates = False
        self.in_object = False  # where a part need not hold numbers

    @abstractmethod
    def _instance(self, value: Any, path: str, device: str) -> None:
        """Add a value of any class but the plain ones."""

    @abstractmethod
    def _string(self, value: str, path: str) -> None:
        """Add a string, as one piece or as a text."""

    @abstractmethod
    def _file(self, file: Path, path: str) -> None:
        """Add the contents of a file or a folder."""

    @abstractmethod
    def _attributes(self, items: Mapping[Any, Any], path: str) -> None:
        """Add the metadata of a labelled array or a table."""

    @abstractmethod
    def _cycle(self, path: str, steps: int) -> None:
        """Add an attribute that leads back to what holds it, such as a node's parent."""

    def run(self, value: object) -> Flattened:
        """Walk the whole value."""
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
            remarks=[text.format(_listed(list(names))) for text, names in self.remarks.items()],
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
        """Note what a recording should say. All the names for one `text` fill its braces."""
        self.remarks.setdefault(text, {})[name] = None

    def visit(self, value: Any, path: str, device: str) -> None:
        """Add the arrays of one part of the value, unless it is ignored."""
        if self.ignore and self.ignoring.leaves_out(path):
            self.ignored.append(path)
            return
        if id(value) in self.ancestors:
            if not self.in_object:
                raise ValueError(f"value{path} contains itself: a cyclic value can't be compared")
            self._cycle(path, len(self.ancestors) - self.ancestors.index(id(value)))
            return
        if len(self.ancestors) > MAX_DEPTH:
            raise ValueError(f"value{path[:40]}... is nested more than {MAX_DEPTH} levels deep")
        self.ancestors.append(id(value))
        try:
            self._dispatch(value, path, device)
        finally:
            self.ancestors.pop()

    def _dispatch(self, value: Any, path: str, device: str) -> None:
        cls = type(value)
        if cls is np.ndarray:
            self._array(value, path, device)
        elif cls is dict:
            self._mapping(value, path, device)
        elif cls in MARKS:
            self._marked(value, path, device)
        elif cls in converters.PLAIN_TYPES:
            self._contents(value, path, device)
        else:
            self._instance(value, path, device)

    def _contents(self, value: Any, path: str, device: str) -> bool:
        """Add a scalar, or the items or fields of a container. Tell whether it was one."""
        if isinstance(value, np.ndarray):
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
        else:
            return False
        return True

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
                takes_tolerance = self.in_coordinates or not self.in_structure
                with self._within(in_structure=True, in_coordinates=takes_tolerance):
                    self._dispatch(part, path, device)
            case Along(part, names):
                axes = self.axes
                if axes and axes.names is not None:
                    axes = axes._replace(names=names)
                with self._within(axes=axes):
                    self._dispatch(part, path, device)
            case Attributes(items):
                self._attributes(items, path)

    def add(self, path: str, leaf: Leaf) -> None:
        """Add an array, marked by what holds for its place in the value."""
        if path in self.leaves:
            raise ValueError(f"value{path} stands for two different items")
        if leaf.dtype.startswith(("datetime64", "timedelta64")):
            leaf.data = self._times(leaf.array)
            leaf.dtype = dtype_name(leaf.array.dtype)
        if self.in_structure:
            takes_tolerance = self.in_coordinates and leaf.array.dtype.kind == "f"
            leaf.is_label = True
            leaf.exact = leaf.exact or not takes_tolerance
        if self.axes:
            is_whole = self.axes.names is None or len(self.axes.names) <= len(leaf.shape)
            leaf.axes = self.axes if is_whole else self.axes._replace(names=())
        self.leaves[path] = leaf

    def _times(self, array: Array) -> Array:
        return in_standard_unit(array)

    def _exact_string(self, value: str, path: str) -> None:
        self.add(path, object_leaf(str.__str__(value), "str"))

    def _fields(self, value: Any) -> Mapping[Any, Any] | None:
        """Return the named parts of a mapping, a named tuple or a dataclass."""
        if isinstance(value, Mapping):
            # Some iterate over their values, as TensorLy's results do.
            has_keys = all(isinstance(x, Hashable) and not libraries.is_tensor(x) for x in value)
            return value if has_keys else None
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
        """Tell whether `ignore` names an item of a short record, such as (loss, seconds)."""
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
        """Add a set as a sorted list, since its own order depends on hashes, which vary."""

        def sort_key(member: object) -> list[Any]:
            walk = type(self)(modules=self.modules)
            walk.ancestors = self.ancestors
            walk.in_object = self.in_object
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


def unsupported(value: object, path: str) -> TypeError:
    """Return the error for a part that can't be read."""
    return TypeError(
        f"value{path} has the unsupported type {libraries.type_name(value)}, or holds no "
        "data. Pass its numbers as arrays, lists or a dict (for a module, its "
        "state_dict()), leave it out with ignore=, or convert it with register_type."
    )


def _listed(names: list[str]) -> str:
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED} more"
    return listed


def _sortable(leaf: Leaf) -> tuple[str, list[Any], str]:
    """Return a key that sorts by number first, so that rounding noise leaves the order alone."""
    items = leaf.array.ravel().tolist()
    numbers = [(x.real, x.imag) for x in items if isinstance(x, int | float | complex) and x == x]
    return leaf.dtype, numbers, repr(items)
