"""This is the walk that turns a value into named arrays, and drops no part of it."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pytest_numgold.values import attributes, contents, converters, keys, libraries, nests
from pytest_numgold.values.converters.converter import Converter
from pytest_numgold.values.converters.tensors import bare_numbers
from pytest_numgold.values.dtypes import float_format, is_number
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.gpu import GpuTensor
from pytest_numgold.values.leaf import Exact, Leaf, Leaves
from pytest_numgold.values.nests import MAX_DEPTH, Flattened, NestWalk, unsupported
from pytest_numgold.values.packing import Packer

__all__ = ["MARKS", "MAX_DEPTH", "Flattened", "Walk", "flatten", "flatten_ignoring"]
__tracebackhide__ = True

MARKS = nests.MARKS | contents.MARKS
_ONLY_NUMBERS = (
    "only the numbers of {} can be read, so any labels or units aren't checked. register_type can "
    "add them."
)


def flatten(value: object, *, modules: bool = False) -> Leaves:
    """Return the arrays of a value by path, such as `['grads'][0]`.

    Mapping keys come sorted, after the points of any trace. With `modules`, a torch module stands
    for its parameters and buffers.
    """
    return Walk(modules=modules).run(value).leaves


def flatten_ignoring(
    value: object, ignore: Sequence[keys.Key] = (), make_walk: Callable[..., NestWalk] | None = None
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
    unmatched = walk.ignoring.unmatched()
    # A key that means files drops no lines, but the walk may have met a text before those files.
    for_files = walk.ignoring.for_files
    if unmatched or for_files & walk.ignoring.for_texts:
        walk = make_walk(ignore=ignore)
        walk.ignoring.may_be_added = unmatched
        walk.ignoring.for_files = for_files
        flat = walk.run(value)
    return flat


class Walk(NestWalk):
    """This walk reads a value by the rules of the current format.

    Inside an object, it stores text as digests and knows handles by their type, since the user may
    not know that they are there.
    """

    packer = Packer(converters.find, attributes.would_be_lost)

    def __init__(self, *, modules: bool = False, ignore: Sequence[keys.Key] = ()) -> None:
        super().__init__(modules=modules, ignore=ignore)
        self.hides_text = False
        self.in_private = False
        # By id, the objects met below one attribute of the outermost object, with their paths.
        self.objects: dict[int, tuple[object, str]] = {}

    def add(self, path: str, leaf: Leaf) -> None:
        is_label = self.in_structure or leaf.is_label or leaf.exact
        if self.hides_text and leaf.dtype in ("str", "bytes") and not is_label:
            leaf.data = attributes.digests_of(leaf.array)
            leaf.dtype = "str"
        super().add(path, leaf)

    def _instance(self, value: Any, path: str, device: str) -> None:
        if type(value) in contents.MARKS:
            contents.add_marked(self, value, path)
            return
        row = self.packer.find(value.__class__)
        is_registered = bool(row and converters.registered(value.__class__))
        if self.in_object and not is_registered and (name := attributes.name_of(value)):
            self._label(name, path)
            self._object_attributes(attributes.captured_by(value, self._position), path)
        elif row:
            self._converted(value, row, path, is_registered=is_registered)
        elif not self._container(value, path, device):
            self._object(value, path)

    @property
    def _position(self) -> attributes.Position:
        return attributes.Position(self.ancestors, self.in_private)

    def _inside_object(self, *, when: bool = True) -> AbstractContextManager[None]:
        if not when:
            return nullcontext()
        met = self.objects if self.in_object else {}
        return self._within(in_object=True, hides_text=True, objects=met)

    def _converted(self, value: Any, row: Converter, path: str, *, is_registered: bool) -> None:
        device = libraries.device_of(value)
        if not is_registered and (streamed := GpuTensor.of(value)):
            self.add(path, Leaf(streamed, streamed.dtype, device))
            if vars(value):
                self._other_attributes(value, path, {})
            return
        nest = row.convert(value)
        if nest is NotImplemented:
            raise unsupported(value, path)
        if is_registered or isinstance(nest, str):
            # The user has chosen this text, or it spells a number or the name of an enum.
            with self._within(hides_text=False):
                self.visit(nest, path, device)
        elif row.is_record:
            with self._inside_object():
                self.visit(nest, path, device)
            self._other_attributes(value, path, nest)
        else:
            self.visit(nest, path, device)
            if type(nest) is np.ndarray and libraries.is_tensor(value) and vars(value):
                self._other_attributes(value, path, {})

    def _container(self, value: Any, path: str, device: str) -> bool:
        """Add a dataclass, or a subclass of a container or a scalar. Tell whether it was one."""
        with self._inside_object(when=dataclasses.is_dataclass(value)):
            if not self._contents(value, path, device):
                return False
        # Where a module stands for its state, that is its parameters and buffers and no more.
        is_state = self.modules and libraries.is_instance(value, "torch.nn", "Module")
        if attributes.may_have_attributes(value) and not is_state:
            self._other_attributes(value, path, self._fields(value) or {})
        return True

    def _other_attributes(self, value: Any, path: str, fields: Mapping[Any, Any]) -> None:
        """Add the attributes that an object has beside its fields, items or numbers."""
        self._object_attributes(attributes.beside(value, fields, self._position), path)

    def _object_attributes(self, counted: Mapping[str, Any], path: str) -> None:
        for name in sorted(counted):
            is_private = self.in_private or attributes.is_private(name)
            with self._inside_object(), self._within(axes=None, in_private=is_private):
                self.visit(counted[name], f"{path}[{name!r}]", "cpu")

    def _object(self, value: Any, path: str) -> None:
        """Add an object that no converter knows, by its numbers if it has some, and attributes."""
        if (numbers := bare_numbers(value)) is not NotImplemented:
            self._array(numbers, path, libraries.device_of(value))
            self._object_attributes(attributes.beside_numbers(value, numbers, self._position), path)
            if attributes.is_native(attributes.class_of(value)) and not isinstance(
                value, np.generic
            ):
                self.remark(_ONLY_NUMBERS, libraries.type_name(value))
        elif not self.in_object:
            self._outermost_object(value, path)
        elif id(value) in self.objects:
            # Walking it again would take exponential time in a mesh or a graph.
            self._label(f"the same as value{self.objects[id(value)][1]}", path)
        elif (counted := attributes.of_object(value, self._position)) is None:
            raise unsupported(value, path)
        elif counted:
            self.objects[id(value)] = (value, path)
            self._object_attributes(counted, path)
        else:
            self._label(f"a {type(value).__name__}", path)

    def _outermost_object(self, value: Any, path: str) -> None:
        """Add an object that the user gave as a result. Without numbers, that was a slip."""
        is_tool = libraries.is_standard(type(value)) or attributes.name_of(value)
        if is_tool or libraries.is_instance(value, "torch.nn", "Module"):
            raise unsupported(value, path)
        leaf_count = len(self.leaves)
        ignored_count = len(self.ignored)
        self._object_attributes(attributes.of_object(value, self._position) or {}, path)
        has_numbers = any(
            is_number(leaf.dtype) and leaf.dtype != "bool"
            for leaf in self._last(leaf_count).values()
        )
        if not has_numbers and len(self.ignored) == ignored_count:
            raise unsupported(value, path)

    def _last(self, start: int) -> Leaves:
        """Return the leaves that were added since there were `start` of them."""
        return dict(islice(reversed(self.leaves.items()), len(self.leaves) - start))

    def _cycle(self, path: str, steps: int) -> None:
        self._label(f"the part {steps} above", path)

    def _label(self, text: str, path: str) -> None:
        with self._within(in_structure=True):
            self._exact_string(text, path)

    def _attributes(self, items: Mapping[Any, Any], path: str) -> None:
        """Add metadata, which may hold any object. Its text is exact, and stays readable."""
        with self._within(axes=None, in_structure=False, in_object=True):
            for name, item in items.items():
                exact = Exact(item) if isinstance(item, str) else item
                self.visit(exact, f"{path}[{keys.step_text(name, path)}]", "cpu")

    def _string(self, value: str, path: str) -> None:
        if "\n" in value and not (self.in_structure or self.hides_text):
            contents.add_lines(self, value, path)
        else:
            self._exact_string(value, path)

    def _file(self, file: Path, path: str) -> None:
        leaf_count = len(self.leaves)
        contents.add_file(self, file, path)
        if not self.hides_text:
            return
        # An object may point to a file of keys, whose words would be stored as labels.
        added = self._last(leaf_count)
        if added and not any(float_format(leaf.dtype) for leaf in added.values()):
            for inner in added:
                del self.leaves[inner]
            identities = sorted((x.removeprefix(path), identity(y)) for x, y in added.items())
            self._exact_string(json.dumps(identities), path)
