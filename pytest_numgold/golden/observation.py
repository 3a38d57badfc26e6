"""One asserted value, and what a worker stages of it for the controller to commit."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pytest_numgold.compare.records import Reason
from pytest_numgold.compare.rule import Rule
from pytest_numgold.compare.sketch import sketch
from pytest_numgold.environment.record import Environment
from pytest_numgold.errors import GoldenError, GoldenWarning
from pytest_numgold.store import names
from pytest_numgold.store.arrays import describe
from pytest_numgold.store.files import Files
from pytest_numgold.store.jsontext import FORMAT_VERSION
from pytest_numgold.store.manifest import Entry, StoredArray
from pytest_numgold.store.staged import Observation
from pytest_numgold.values import encoding
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Leaves, has_trace

__tracebackhide__ = True


@dataclass(frozen=True)
class Asserted:
    """A value with what its assertion asked for."""

    name: str
    leaves: Leaves
    rule: Rule
    varies: Reason | None = None  # why its bits aren't expected to repeat
    format: int = FORMAT_VERSION

    @property
    def traced(self) -> bool:
        return has_trace(self.leaves)

    @cached_property
    def stored_form(self) -> Leaves:
        return {
            path: sketch(x, self.format) if x.is_point else x for path, x in self.leaves.items()
        }

    def as_recorded(self, entry: Entry | None) -> "Asserted":
        """By the rules of the entry's format; itself, where they give the same arrays."""
        if entry is None or entry.format == self.format or not self.traced:
            return self
        return replace(self, format=entry.format)


def observe(
    asserted: Asserted, environment: Environment, staging: Files, key: str, layout: Any = None
) -> Observation:
    arrays, digests = [], {}
    for path, stored in asserted.stored_form.items():
        whole, array = asserted.leaves[path], describe(path, stored)
        file = names.array_path(names.manifest_path(key), array.digest)
        try:
            if array.values is None and staging.size(file) is None:
                staging.write(file, encoding.encode(stored))
        except OSError as error:
            raise GoldenError(f"can't record {asserted.name!r}: {error}") from None
        arrays.append(array)
        digests[path] = array.digest if stored is whole else encoding.digest(whole)
    entry = Entry(trace=asserted.traced, layout=layout, asked=asserted.rule, arrays=arrays)
    return Observation(asserted.name, entry, environment, {} if asserted.varies else digests)


def warn_of_nans(asserted: Asserted, arrays: list[StoredArray]) -> None:
    for array in arrays:
        leaf = asserted.leaves[array.path]
        candidate = array.min is None and leaf.array.size and float_format(leaf.dtype)
        if candidate and all(np.isnan(block).all() for block in leaf.blocks()):
            message = f"{asserted.name}{array.path} is all NaN, so its golden checks no number"
            warnings.warn(message, GoldenWarning, stacklevel=4)
