"""A capture is one asserted value. This module also stages it for the end of the run."""

import os
import pickle
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pytest_numgold.compare.alignment import align
from pytest_numgold.compare.equivalences import BuiltIn
from pytest_numgold.compare.options import Options, ignored_keys, rules_for, tolerant_keys
from pytest_numgold.compare.rule import Rules
from pytest_numgold.compare.sketch import sketch, stays_whole
from pytest_numgold.compare.statistics import outlier_bound
from pytest_numgold.environment.fields import Environment
from pytest_numgold.errors import GoldenError, GoldenWarning
from pytest_numgold.legacy.sketches import sketch_as
from pytest_numgold.results import Reason
from pytest_numgold.store import names
from pytest_numgold.store.arrays import describe, nbytes
from pytest_numgold.store.files import Staging
from pytest_numgold.store.jsontext import FORMAT_VERSION
from pytest_numgold.store.manifest import Entry, StoredArray, bits_of
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values import encoding
from pytest_numgold.values.dtypes import OBJECT_DTYPES, float_format
from pytest_numgold.values.keys import Key
from pytest_numgold.values.leaf import Leaf, Leaves, has_trace
from pytest_numgold.values.text import LINES, SPELLING
from pytest_numgold.values.walk import Flattened

__tracebackhide__ = True

_MOST_AT_HAND = 1024  # bytes, which is less than the rest of a capture takes in memory
_MOST_NAMES = 32  # in an array of strings that is searched for the name of a file


@dataclass(frozen=True, kw_only=True)
class Capture:
    """A capture is a value in memory, with what its assertion asked for."""

    name: str
    value: Flattened
    environment: Environment
    options: Sequence[Options] = ()  # of the markers, the widest first, and then of the call
    varies: Reason | None = None  # why its bits aren't expected to repeat
    case: str | None = None
    given: object = None  # the value as the test passed it
    like: Entry | None = None  # whose arrays say how to sketch it
    format: int = FORMAT_VERSION  # whose rules turned the value into these arrays

    @property
    def leaves(self) -> Leaves:
        return self.value.leaves

    @property
    def traced(self) -> bool:
        return has_trace(self.leaves)

    @property
    def ignore(self) -> tuple[Key, ...]:
        return self.value.ignore

    @cached_property
    def _rules(self) -> Rules:
        return rules_for(self.options, self.leaves, self.value.added)

    @cached_property
    def rules(self) -> Rules:
        rules = self._rules
        for path in rules.up_to:
            if self.stored_form[path].sketch_of:
                raise ValueError(
                    f"compare= can't align value{path}, because only its sketch is stored. "
                    "Assert that array on its own."
                )
        return rules

    @cached_property
    def stored_form(self) -> Leaves:
        """Return the arrays as a golden stores them, with sketches of the large ones."""
        store = next((x.store for x in reversed(self.options) if x.store), None)
        return {
            path: self._sketch(path, x) if x.is_point or store == "sketch" else x
            for path, x in self.leaves.items()
        }

    def _sketch(self, path: str, leaf: Leaf) -> Leaf:
        if self.like and any(array.sketch_of for array in self.like.arrays):
            return _sketch_like(self.like, path, leaf)
        if leaf.is_label and path.endswith((LINES, SPELLING)):
            return leaf  # a text's spelling changes with rounding, and is judged line by line
        # A sketch can't apply these tolerances.
        is_integer = not (float_format(leaf.dtype) or leaf.exact)
        is_inexact = is_integer and self._rules.has_tolerance(path)
        by_element = leaf.printed or self._rules.error_bars(path) is not None
        return leaf if is_inexact or by_element else sketch(leaf)

    @cached_property
    def digests(self) -> dict[str, str]:
        return {path: encoding.digest(leaf) for path, leaf in self.leaves.items()}

    @property
    def bits(self) -> str:
        return self._bits(self.digests)

    @cached_property
    def quick_bits(self) -> str | None:
        """Return its bits from one pass over memory, or None where they vary."""
        if self.varies:
            return None
        return self._bits({path: encoding.raw_digest(x) for path, x in self.leaves.items()})

    def has_bits(self, wanted: Collection[str | None]) -> bool:
        return self.quick_bits in wanted or self.bits in wanted

    def _bits(self, digests: Mapping[str, str]) -> str:
        return bits_of({path: (x.dtype, x.shape, digests[path]) for path, x in self.leaves.items()})

    def read_like(self, entry: Entry) -> "Capture":
        """Return the value as it is checked against an entry, by the rules of its format."""
        if older := flatten_for(entry, self.given, self.options):
            return replace(self, value=older, like=entry, format=entry.format)
        return replace(self, like=entry)

    def is_stored_like(self, other: "Capture") -> bool:
        """Tell whether two readings of a value give the same golden."""

        def forms(capture: Capture) -> dict[str, tuple[object, ...]]:
            return {path: (x.shape, x.exact) for path, x in capture.stored_form.items()}

        return self.bits == other.bits and forms(self) == forms(other)


def flatten_for(entry: Entry | None, value: object, options: Sequence[Options]) -> Flattened | None:
    """Return the arrays of a value for an entry of an earlier format, if that can hold it."""
    if entry is None or entry.format >= FORMAT_VERSION:
        return None
    from pytest_numgold.legacy.walks import flatten_as  # most runs have no such entry

    return flatten_as(entry.format, value, ignored_keys(options), tolerant_keys(options))


def _sketch_like(entry: Entry, path: str, leaf: Leaf) -> Leaf:
    """Return an array as the entry holds it, which may be whole."""
    stored = next((array for array in entry.arrays if array.path == path), None)
    if stays_whole(leaf) or (stored and not stored.sketch_of):
        return leaf
    bound = outlier_bound(stored.magnitude, stored.has_outliers) if stored else None
    return sketch_as(entry.format, leaf) or sketch(leaf, bound)


def stage(
    capture: Capture, staging: Staging, key: str, layout: Any = None, *, is_rerun: bool = False
) -> StagedCapture:
    """Write the arrays of a capture to the staging folder, and return what describes them.

    Those of a rerun are only compared, so the small ones need no file.
    """
    arrays = []
    digests = {}
    at_hand = {}
    for path, stored in capture.stored_form.items():
        whole = capture.leaves[path]
        array = describe(path, stored, whole)
        file = names.array_path(names.manifest_path(key), array.digest)
        if is_rerun and stored.dtype not in OBJECT_DTYPES and nbytes(array) <= _MOST_AT_HAND:
            _, *numbers = encoding.encode(stored)
            at_hand[array.digest] = b"".join(numbers)
        needs_file = array.values is None and array.digest not in at_hand
        try:
            if needs_file and staging.size(file) is None:
                staging.write(file, encoding.encode(stored))
        except OSError as error:
            raise GoldenError(f"can't record {capture.name!r}: {error}") from None
        arrays.append(array)
        digests[path] = array.digest if stored is whole else encoding.digest(whole)
    entry = Entry(format=capture.format, trace=capture.traced, layout=layout, arrays=arrays)
    entry.ask(capture.rules)
    return StagedCapture(
        name=capture.name,
        entry=entry,
        environment=capture.environment,
        digests={} if capture.varies else digests,
        has_variation=capture.varies is Reason.MEASURED_VARIATION,
        at_hand=at_hand,
        case=capture.case,
        ignore=capture.ignore,
        remarks=tuple(_remarks(capture)),
    )


def _remarks(capture: Capture) -> Iterator[str]:
    """Say what a new golden checks otherwise than the user may expect."""
    yield from capture.value.remarks
    for path, leaf in capture.leaves.items():
        if leaf.dtype != "str" or leaf.is_label or leaf.size > _MOST_NAMES:
            continue
        strings = [text for text in leaf.array.ravel().tolist() if text]
        if file := next(filter(_names_a_file, strings), None):
            yield (
                f"{capture.name}{path} names the file {file!r}, but only that name is checked. "
                "To check its contents, pass a pathlib.Path."
            )
        is_meant = (not path or path in capture.rules.parts) and capture.rules.has_tolerance(path)
        if is_meant and any(re.search(r"\d\.\d", text) for text in strings):
            yield (
                f"the tolerance doesn't apply to {capture.name}{path}, since a string of one line "
                "is exact. Pass its numbers, or end it with a newline to have it read as a text."
            )


def _names_a_file(text: str) -> bool:
    """Tell whether a string is a path. A plain word such as "tests" may be a folder by chance."""
    return bool(re.search(r"\w[./\\]|[./\\]\w", text)) and os.path.exists(text)  # noqa: PTH110


def refuse_file_name(capture: Capture) -> None:
    """Refuse to record the name of a file, where its contents were surely meant."""
    text = capture.given
    if isinstance(text, str) and (os.path.isfile(text) or _names_a_file(text)):  # noqa: PTH113
        raise ValueError(
            f"the string {text!r} names a file, but a golden of it would check only that name. "
            f"To check its contents, pass pathlib.Path({text!r}). To check the name, put it in a "
            "list."
        )


def pickled_rules(capture: Capture) -> bytes:
    """Return the rules as bytes, where they hold functions or arrays.

    The process that commits compares widths and cases, and may not have imported the tests.
    """
    own = {path: x for path, x in capture.rules.up_to.items() if not isinstance(x, BuiltIn)}
    if not own and all(capture.rules.error_bars(path) is None for path in capture.leaves):
        return b""
    import cloudpickle

    for path, function in own.items():
        # A first recording would otherwise never call it, and so accept a broken one.
        align(function, capture.leaves, capture.leaves, path, lambda _: 0.0)
    plain = (getattr(x, "func", x) for x in own.values())
    modules = {sys.modules.get(getattr(x, "__module__", "")) for x in plain}
    with ExitStack() as stack:
        for module in filter(None, modules):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(capture.rules))
        except (pickle.PicklingError, TypeError) as error:
            raise GoldenError(
                f"can't record {capture.name!r}: its function of compare= must be picklable, to "
                f"compare the widths at the end of the run ({error})"
            ) from None


def warn_of_nans(capture: Capture, arrays: list[StoredArray]) -> None:
    """Warn of each array that is recorded with nothing but NaN."""
    for array in arrays:
        leaf = capture.leaves[array.path]
        candidate = array.min is None and leaf.size and float_format(leaf.dtype)
        is_attribute = "['attrs']" in array.path  # such as netCDF's _FillValue
        if candidate and not is_attribute and all(np.isnan(block).all() for block in leaf.blocks()):
            message = f"{capture.name}{array.path} is all NaN, so its golden checks no number"
            warnings.warn(message, GoldenWarning, stacklevel=4)
