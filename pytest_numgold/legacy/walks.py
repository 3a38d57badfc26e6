"""These walks turn a value into the arrays that formats 1 to 3 stored of it."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from types import GetSetDescriptorType, ModuleType
from typing import Any

import numpy as np

from pytest_numgold.legacy import converters, files
from pytest_numgold.legacy.text import LINES, WORDS, Text
from pytest_numgold.values import keys, libraries
from pytest_numgold.values.converters import PLAIN_TYPES, times
from pytest_numgold.values.converters.tensors import bare_numbers
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Leaf, Leaves, Points
from pytest_numgold.values.nests import MAX_DEPTH, Flattened, NestWalk, unsupported
from pytest_numgold.values.packing import Packer
from pytest_numgold.values.trace import Trace
from pytest_numgold.values.walk import flatten_ignoring

__tracebackhide__ = True


class Walk3(NestWalk):
    """This walk reads a value as format 3 did."""

    format = 3
    packer = Packer(converters.find_3)

    def __init__(
        self,
        *,
        modules: bool = False,
        ignore: Sequence[keys.Key] = (),
        tolerant: Sequence[keys.Key | None] = (),
    ) -> None:
        super().__init__(modules=modules, ignore=ignore)
        self.tolerant = tolerant
        # While it meets only arrays, numbers and dicts, the value needs no second walk.
        self.is_whole = self.format == 3

    def run(self, value: object) -> Flattened:
        return super().run(value)._replace(is_whole=self.is_whole)

    def _dispatch(self, value: Any, path: str, device: str) -> None:
        if type(value) is Text:
            self._text(value, path)
        elif type(value) is files.Undecoded:
            self.add(path, Leaf(np.frombuffer(value.content, np.uint8), "uint8", exact=True))
        else:
            super()._dispatch(value, path, device)

    def _instance(self, value: Any, path: str, device: str) -> None:
        """Add a value by its converter, its contents, its numbers or else its attributes."""
        self.is_whole = self.is_whole and _is_plain(value)
        if row := self.packer.find(value.__class__):
            nest = row.convert(value)
        elif self._contents(value, path, device) or (
            (nest := bare_numbers(value)) is NotImplemented and self._by_attributes(value, path)
        ):
            return
        if nest is not NotImplemented:
            self.visit(nest, path, libraries.device_of(value))
        elif not self.in_object:
            raise unsupported(value, path)

    def _as_arrays(self, items: Sequence[Any], path: str, device: str) -> bool:
        if self.is_whole and not set(map(type, items)) <= PLAIN_TYPES:
            self.is_whole = all(type(x) in PLAIN_TYPES or _is_plain(x) for x in items)
        return super()._as_arrays(items, path, device)

    def _by_attributes(self, value: Any, path: str) -> bool:
        """Add the public attributes of an object, and tell whether it was read by them."""
        if libraries.is_instance(value, "torch.nn", "Module") or isinstance(
            value, type | ModuleType
        ):
            return False
        if libraries.is_standard(type(value)):
            return False
        with self._within(in_object=True):
            for name, item in _public_attributes(value).items():
                self.visit(item, f"{path}[{name!r}]", "cpu")
        return True

    def _cycle(self, path: str, steps: int) -> None:
        pass

    def _attributes(self, items: Mapping[Any, Any], path: str) -> None:
        """Add those attributes of a labelled array that are numbers."""
        for name, item in items.items():
            leaf = self.packer.pack([item], MAX_DEPTH)
            array = leaf.array if leaf and not isinstance(item, np.ndarray) else item
            if isinstance(array, np.ndarray) and array.dtype.kind in "biufc":
                with self._within(axes=None, in_structure=False):
                    self.visit(item, f"{path}[{name!r}]", "cpu")

    def _points(self, trace: Points) -> Mapping[str, Leaves]:
        return trace.twins.get(self.format, trace).points

    def _file(self, file: Path, path: str) -> None:
        self.is_whole = False

        def is_ignored(steps: str, name: str) -> bool:
            if "." in name:
                self.ignoring.files.add(path + steps)
            return self.ignoring.leaves_out(path + steps)

        with files.opened(file, is_ignored) as contents:
            self.visit(contents, path, "cpu")

    def _string(self, value: str, path: str) -> None:
        is_text = self._is_text(value, path)
        if is_text or "\n" in value:
            self.is_whole = False
        if is_text:
            self._text(Text(value), path)
        else:
            self._exact_string(value, path)

    def _is_text(self, value: str, path: str) -> bool:
        """Tell whether a tolerance or a glob of lines asks for the parts of a string."""
        if self.in_structure:
            return False
        text = Text(value)
        has_tolerance = any(key is None or keys.match(key, path) for key in self.tolerant)
        if has_tolerance and text.has_floats:
            return True
        return "\n" in value and bool(self._globs(text) or (not path and self._wildcards))

    @property
    def _wildcards(self) -> list[str]:
        """Return the keys that may stand for a line which comes only now and then."""
        return [key for key in self.ignore if isinstance(key, str) and "*" in key]

    def _globs(self, text: Text) -> list[str]:
        return [key for key in self.ignore if isinstance(key, str) and text.matches(key)]

    def _text(self, text: Text, path: str) -> None:
        globs = self._globs(text)
        self.ignored += [f"{path}[{glob!r}]" for glob in dict.fromkeys(globs + self._wildcards)]
        leaves = text.leaves(globs)
        if globs and not leaves[LINES].size:
            raise ValueError(f"ignore leaves no line of value{path}, so nothing would be checked")
        self.ignoring.added.update((path + WORDS, path + LINES))
        for inner, leaf in leaves.items():
            if not leaf.is_label and self.ignore and self.ignoring.leaves_out(path + inner, globs):
                self.ignored.append(path + inner)
            else:
                leaf.axes = leaf.axes and leaf.axes._replace(table=path + leaf.axes.table)
                self.add(path + inner, leaf)


def _is_plain(value: object) -> bool:
    """Tell whether every later format reads this part as format 3 did, apart from its items."""
    if libraries.is_tensor(value):
        return not vars(value)
    if type(value) is OrderedDict:  # torch notes its own versions on a state dict
        return vars(value).keys() <= {"_metadata"}
    return isinstance(value, np.generic)


def _public_attributes(value: object) -> dict[str, Any]:
    """Return the stored ones, and each property `x` that stands for a stored `_x`.

    Of an object that stores nothing in public, as a wrapper doesn't, all properties count.
    """
    cls = type(value)
    found = libraries.stored_attributes(value)
    public = [name for name in dir(cls) if not name.startswith("_")]
    properties = [
        x for x in public if isinstance(getattr(cls, x, 0), property | GetSetDescriptorType)
    ]
    names = [name for name in properties if f"_{name}" in found]
    if not names and all(name.startswith("_") for name in found):
        names = properties
    for name in names:
        with suppress(AttributeError):
            found[name] = getattr(value, name)
    return {name: found[name] for name in sorted(found) if not name.startswith("_")}


class Walk2(Walk3):
    """This walk reads a value as format 2 did, with exact labels and without attributes or text."""

    format = 2
    packer = Packer(converters.find_2)

    def run(self, value: object) -> Flattened:
        # A key also matched the names that converters chose, such as a frame's "data".
        self.ignoring.may_be_added = self.ignore
        return super().run(value)

    def add(self, path: str, leaf: Leaf) -> None:
        super().add(path, leaf)
        if leaf.is_label:
            leaf.exact = True

    def _attributes(self, items: Mapping[Any, Any], path: str) -> None:
        pass

    def _is_text(self, value: str, path: str) -> bool:
        return False


class _Packer1(Packer):
    """This packer converts no scalars but times, which must have one unit, and stacks nothing."""

    def stack(self, items: Sequence[Any]) -> None:
        return None

    def _converted_scalars(self, items: Sequence[Any]) -> list[Any]:
        return [times.as_numpy_time(x) if isinstance(x, date | timedelta) else x for x in items]

    def _of_mixed_dtypes(self, scalars: list[Any]) -> None:
        return None


class Walk1(Walk2):
    """This walk reads a value as format 1 did, which took most labelled types as bare numbers."""

    format = 1
    packer = _Packer1(converters.find_1)

    def _times(self, array: Array) -> Array:
        return array


_WALKS = {walk.format: walk for walk in (Walk1, Walk2, Walk3)}
FORMATS = tuple(_WALKS)


def flatten_as(
    version: int,
    value: object,
    ignore: Sequence[keys.Key] = (),
    tolerant: Sequence[keys.Key | None] = (),
) -> Flattened | None:
    """Return the arrays of a value in an earlier format, or None if that can't hold the value.

    `tolerant` are the keys that have a tolerance, with None for the whole value.
    """
    with suppress(TypeError, ValueError):
        return flatten_ignoring(value, ignore, partial(_WALKS[version], tolerant=tolerant))
    return None


class LegacyTrace(Trace):
    """This trace holds the points of another one as an earlier format stored them."""

    def __init__(self, version: int) -> None:
        super().__init__()
        self._version = version

    def leaves_of(self, value: object) -> Leaves:
        flat = flatten_as(self._version, value)
        return flat.leaves if flat else {}

    def arrays_of(self, output: object) -> dict[str, Any]:
        if self._version == 1:  # it opened no object that a layer returned
            return dict(libraries.arrays_in(output))
        return self._arrays_of(output, _WALKS[self._version].packer.find)
