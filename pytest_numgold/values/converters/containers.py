"""This module holds what the converters of HDF5, netCDF, FITS and zarr have in common."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import ClassTest, Converter, Parts

# A value is held in memory, and its golden goes into git.
MOST_BYTES = 4 << 30


@dataclass(frozen=True, slots=True)
class Deferred:
    """Stands for a part that is read only when the walk gets there, so `ignore` can spare it."""

    read: Callable[[], Any]


def on_disk(accepts: ClassTest, convert: Callable[[Any], Any]) -> Converter:
    return Converter(accepts, convert, is_lazy=lambda value: True)


def group(members: Mapping[str, Any], **extras: Any) -> dict[str, Any]:
    """Return the members of a group, and those of its other parts that aren't empty."""
    parts = dict(members)
    for name, extra in extras.items():
        while name in parts:
            name = "@" + name
        if extra:
            parts[name] = extra
    return parts


def annotated(data: Any, **extras: Any) -> Any:
    """Return an array with those of its other parts that aren't empty, or alone if all are."""
    present = {name: extra for name, extra in extras.items() if extra}
    return Parts(data=data, **present) if present else data


def numbered(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict that loses no item. Those that share a name, or lack one, are numbered."""
    items = list(items)
    counts = Counter(name for name, _ in items)
    last = Counter[str]()
    named = {}
    for name, item in items:
        key = name
        while not key or counts[key] > (key == name):
            last[name] += 1
            key = f"{name}#{last[name]}"
        named[key] = item
    return named


def require_size(array: Any) -> None:
    """Refuse a huge array before it is read, since a small file may declare or unpack to one."""
    size = np.prod(array.shape or (), dtype=float) * getattr(array.dtype, "itemsize", 8)
    if size > MOST_BYTES:
        raise ValueError(
            f"an array of the shape {array.shape} is larger than {MOST_BYTES >> 30} GiB"
        )


def require_open(is_open: bool) -> None:
    if not is_open:
        raise ValueError("the value's file is closed. Assert it while it is open, or pass its Path")


CONVERTERS = (on_disk(lambda cls: cls is Deferred, lambda part: part.read()),)
