"""A row of the table of converters, and the marks that a converter may put on its result."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

ClassTest = Callable[[type], bool]


class Converter(NamedTuple):
    """`convert` gives a nest that stands for a value, or NotImplemented if it holds no data."""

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
    """A dict whose names a converter has chosen, which a user's key mustn't match by accident."""


class Table(Parts):
    """Parts that share axes, which `Along` names."""


@dataclass(frozen=True, slots=True)
class Along:
    """Names the first axes of the arrays in a part of a table. None says that it has no rows."""

    part: Any
    axes: tuple[str, ...] | None = ("row",)


@dataclass(frozen=True, slots=True)
class Attributes:
    """This marks the metadata of a labelled array or a table, which shares none of its axes."""

    items: Mapping[Any, Any]


def subclass_of(module: str, *names: str) -> ClassTest:
    """A library that isn't loaded can't have made the class, so none is imported."""

    def accepts(cls: type) -> bool:
        library = sys.modules.get(module)
        return library is not None and any(
            issubclass(cls, getattr(library, name, ())) for name in names
        )

    return accepts


def having(attribute: str) -> ClassTest:
    return lambda cls: hasattr(cls, attribute)
