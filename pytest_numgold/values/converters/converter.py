"""This module defines a converter, and the marks that one may put on its result."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

ClassTest = Callable[[type], bool]


class Converter(NamedTuple):
    """A converter gives a nest that stands for a value, or NotImplemented if it has no data."""

    accepts: ClassTest
    convert: Callable[[Any], Any]
    stacks: bool = False  # a list of such scalars with equal labels is stored as one array
    is_record: bool = False  # the nest is its fields, and it may have other attributes too
    traced: bool = True  # a trace looks inside it when a layer returns it
    # Whether converting this value would compute or load it, which a review must not do.
    is_lazy: Callable[[Any], bool] = lambda value: False


# It gives the converter of a class, if there is one.
Finder = Callable[[type], Converter | None]


class Parts(dict[str, Any]):
    """This is a dict whose names a converter chose, which no user's key may match by accident."""


class Table(Parts):
    """A table is made of parts that share axes, which `Along` names."""


@dataclass(frozen=True, slots=True)
class Along:
    """This names the first axes of the arrays in a part of a table. None says it has no rows."""

    part: Any
    axes: tuple[str, ...] | None = ("row",)


@dataclass(frozen=True, slots=True)
class Attributes:
    """This marks the metadata of a labelled array or a table, which shares none of its axes."""

    items: Mapping[Any, Any]


def subclass_of(module: str, *names: str) -> ClassTest:
    """Return a test for a library's classes. It imports nothing, since they exist only then."""

    def accepts(cls: type) -> bool:
        library = sys.modules.get(module)
        return library is not None and any(
            issubclass(cls, getattr(library, name, ())) for name in names
        )

    return accepts


def having(attribute: str) -> ClassTest:
    return lambda cls: hasattr(cls, attribute)
