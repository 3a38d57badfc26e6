"""One asserted value, and what a worker stages of it for the controller to commit."""

import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pytest_numgold.compare.alignment import align
from pytest_numgold.compare.equivalences import BuiltIn
from pytest_numgold.compare.options import Options, ignored_keys, rules_for
from pytest_numgold.compare.records import Reason
from pytest_numgold.compare.rule import Rules
from pytest_numgold.compare.sketch import sketch
from pytest_numgold.environment.fields import Environment
from pytest_numgold.errors import GoldenError, GoldenWarning
from pytest_numgold.store import names
from pytest_numgold.store.arrays import describe
from pytest_numgold.store.files import Staging
from pytest_numgold.store.jsontext import FORMAT_VERSION
from pytest_numgold.store.manifest import Entry, StoredArray
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values import encoding
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.keys import Key
from pytest_numgold.values.leaf import Leaves, has_trace

__tracebackhide__ = True


@dataclass(frozen=True)
class Capture:
    """A value with what its assertion asked for."""

    name: str
    leaves: Leaves
    options: Sequence[Options] = ()  # of the markers, the widest first, and then of the call
    varies: Reason | None = None  # why its bits aren't expected to repeat
    case: str | None = None
    in_format_1: Callable[[], Leaves] | None = None
    format: int = FORMAT_VERSION

    @property
    def traced(self) -> bool:
        return has_trace(self.leaves)

    @property
    def ignore(self) -> tuple[Key, ...]:
        return ignored_keys(self.options)

    @cached_property
    def rules(self) -> Rules:
        rules = rules_for(self.options, self.leaves)
        for path in (x for x in rules.up_to if self.stored_form[x].sketch_of):
            raise ValueError(
                f"compare= can't align value{path}, because only its sketch is stored. "
                "Assert that array on its own."
            )
        return rules

    @cached_property
    def stored_form(self) -> Leaves:
        store = next((x.store for x in reversed(self.options) if x.store), None)
        return {
            path: sketch(x, self.format) if x.is_point or store == "sketch" else x
            for path, x in self.leaves.items()
        }

    def as_recorded(self, entry: Entry | None) -> "Capture":
        """By the rules of the entry's format; itself, where they give the same arrays."""
        if entry is None or entry.format == self.format or self.in_format_1 is None:
            return self
        leaves = self.in_format_1()
        if not self.traced and _dtypes(leaves) == _dtypes(self.leaves):
            return self
        return replace(self, leaves=leaves, format=entry.format)


def _dtypes(leaves: Leaves) -> dict[str, str]:
    return {path: leaf.dtype for path, leaf in leaves.items()}


def observe(
    asserted: Capture, environment: Environment, staging: Staging, key: str, layout: Any = None
) -> StagedCapture:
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
    entry = Entry(trace=asserted.traced, layout=layout, arrays=arrays)
    entry.ask(asserted.rules)
    return StagedCapture(
        asserted.name,
        entry,
        environment,
        {} if asserted.varies else digests,
        asserted.case,
        asserted.ignore,
        _pickled_functions(asserted),
        tuple(sorted({x.bare_type for x in asserted.leaves.values() if x.bare_type})),
    )


def _pickled_functions(asserted: Capture) -> bytes:
    """The process that commits compares widths and cases, and may not have imported the tests."""
    own = {path: x for path, x in asserted.rules.up_to.items() if not isinstance(x, BuiltIn)}
    if not own:
        return b""
    import cloudpickle

    for path, function in own.items():
        # A first recording would otherwise never call it, and so accept a broken one.
        align(function, asserted.leaves, asserted.leaves, path, lambda _: 0.0)
    plain = (getattr(x, "func", x) for x in own.values())
    modules = {sys.modules.get(getattr(x, "__module__", "")) for x in plain}
    with ExitStack() as stack:
        for module in filter(None, modules):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(own))
        except (pickle.PicklingError, TypeError) as error:
            raise GoldenError(
                f"can't record {asserted.name!r}: its function of compare= must be picklable, to "
                f"compare the widths at the end of the run ({error})"
            ) from None


def warn_of_nans(asserted: Capture, arrays: list[StoredArray]) -> None:
    for array in arrays:
        leaf = asserted.leaves[array.path]
        candidate = array.min is None and leaf.array.size and float_format(leaf.dtype)
        if candidate and all(np.isnan(block).all() for block in leaf.blocks()):
            message = f"{asserted.name}{array.path} is all NaN, so its golden checks no number"
            warnings.warn(message, GoldenWarning, stacklevel=4)
