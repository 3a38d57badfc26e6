"""One asserted value, and what a worker stages of it for the controller to commit."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np

from pytest_numgold.compare.records import Reason
from pytest_numgold.compare.rule import Rule
from pytest_numgold.environment.record import Environment
from pytest_numgold.errors import GoldenError, GoldenWarning
from pytest_numgold.store import names
from pytest_numgold.store.arrays import describe
from pytest_numgold.store.files import Files
from pytest_numgold.store.manifest import Entry, StoredArray
from pytest_numgold.store.staged import Observation
from pytest_numgold.values import encoding
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Leaves, has_trace
from pytest_numgold.values.traces import sketch

__tracebackhide__ = True


class Asserted:
    """A value with what its assertion asked for."""

    def __init__(self, name: str, leaves: Leaves, rule: Rule, *, varies: Reason | None) -> None:
        self.name, self.leaves, self.rule, self.traced = name, leaves, rule, has_trace(leaves)
        self.varies = varies  # why its bits aren't expected to repeat

    @cached_property
    def stored_form(self) -> Leaves:
        return {path: sketch(x) if x.is_point else x for path, x in self.leaves.items()}


def observe(
    asserted: Asserted, environment: Environment, staging: Files, key: str, layout: Any = None
) -> Observation:
    arrays, digests = [], {}
    for path, stored in asserted.stored_form.items():
        whole = asserted.leaves[path]
        array = describe(path, stored, None if stored is whole else whole.shape)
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
