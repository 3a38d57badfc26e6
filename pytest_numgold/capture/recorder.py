"""A recorder turns the values that one test sees into a listing of their digests."""

import pickle
from array import array
from collections import Counter
from types import ModuleType
from typing import Any

import numpy as np
import xxhash

from pytest_numgold.capture import names
from pytest_numgold.capture.listings import PICKLED, Listing, Listings, Parts, literal_of
from pytest_numgold.capture.parts import NOTHING_DIGEST, named_like
from pytest_numgold.capture.passive import MOST_PARTS, NOTHING, read_passively
from pytest_numgold.capture.printed import Printed
from pytest_numgold.capture.tables import pickled_table
from pytest_numgold.values.attributes import is_private, name_of
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.leaf import Leaf, Leaves

# So many values of one line get a name each, and all the later ones are joined into one.
MOST_APART = 20
# An argument may be a whole model, which takes longer to read than a step of its training. In a
# longer loop, the test's variables show what has become of it.
MOST_ARGUMENTS = 100

_EXACT_IN_FLOAT64 = 2**53


class Recorder:
    """This records the values of one test, or of one fixture that tests share."""

    def __init__(
        self, listings: Listings, *, keep_arrays: bool = False, original: Listing | None = None
    ) -> None:
        """A rerun follows the names of the `original` listing, and keeps no other pickles.

        It may have another version of pandas, whose pickles its parent couldn't load.
        """
        self.pickles: dict[str, bytes] = {}  # by their digests
        self.unreadable = Counter[str]()  # values, by a type in them
        self.left_out: dict[str, None] = {}  # in words
        self._listing: Listing = {}
        self._listings = listings
        self._keep_arrays = keep_arrays
        self._original = original
        self._known_pickles = {parts.get(PICKLED) for parts in (original or {}).values()}
        self._counts: dict[str, int] = {}
        self._joined: dict[str, _Joined] = {}

    def add_result(self, name: str, value: object) -> None:
        """Add one more of the results that a line gives."""
        self._add_next(name, value, is_result=True)

    def add_argument(self, name: str, value: object) -> None:
        """Add one more of a line's arguments, as its call has left it."""
        if self._counts.get(name, 0) < MOST_ARGUMENTS:
            self._add_next(name, value, is_result=False)
        else:
            self.left_out[f"a line's arguments after its first {MOST_ARGUMENTS} calls"] = None

    def _add_next(self, name: str, value: object, *, is_result: bool) -> None:
        self._counts[name] = number = self._counts.get(name, 0) + 1
        if number <= MOST_APART:
            self.add(name if number == 1 else f"{name}, call {number}", value, is_result=is_result)
            return
        if name not in self._joined:
            self._joined[name] = _Joined(keep_arrays=self._keep_arrays)
        joined = self._joined[name]
        if type(value) is float or (type(value) is int and abs(value) <= _EXACT_IN_FLOAT64):
            joined.scalars.append(value)
        elif value is not None:
            joined.add(self._read(value, is_result=is_result))

    def add(self, name: str, value: object, *, is_result: bool = False) -> None:
        """Add a value under a name that no other has."""
        if not self._keep_arrays and (pickled := pickled_table(value)):
            key = xxhash.xxh3_128_hexdigest(pickled)
            if self._original is None or key in self._known_pickles:
                self.pickles[key] = pickled
                self._listing[name] = {PICKLED: key}
                return
        self._add_leaves(name, self._read(value, is_result=is_result))

    def add_golden(self, name: str, leaves: Leaves) -> None:
        self._add_leaves(f"the golden {name!r}", leaves)

    def add_printed(self, printed: Printed) -> None:
        for words, numbers in printed.numbers.items():
            self.add(f"the printed line {words!r}", np.array(numbers))
        if printed.is_cut:
            self.left_out["some of the lines that it prints, since they are of too many kinds"] = (
                None
            )

    def add_module(self, module: ModuleType) -> None:
        """Add the public values of a module, but for its version."""
        for name, value in sorted(vars(module).items()):
            if not (is_private(name) or name_of(value) or name.lower().startswith("version")):
                self.add(names.global_name(module.__name__, name), value)

    def add_outcome(self, outcome: str) -> None:
        """Add how the test has ended. If it has stopped early, its variables say nothing."""
        if outcome != names.PASSED:
            self._listing = {x: y for x, y in self._listing.items() if not names.is_variable(x)}
        self._listing[names.OUTCOME] = {"": outcome}

    def _add_leaves(self, name: str, leaves: Leaves) -> None:
        """Add a value that has been read. One without numbers is listed, so that a loss shows."""
        try:
            parts = _parts_of(leaves)
            if self._keep_arrays:
                for path, leaf in leaves.items():
                    self._listings.put_array(parts[path], leaf.array)
            self._listing[name] = parts
        except Exception as error:  # noqa: BLE001
            self.left_out[f"a value that raised {error!r} when it was read"] = None

    def finish(self) -> Listing:
        """Return the digests of all the values, in the order in which they came."""
        for name, joined in self._joined.items():
            # The name holds the count, since a longer loop gives no other values, but more.
            name = f"{name}, calls {MOST_APART + 1} to {self._counts[name]}"
            if joined.scalars:
                joined.add({"": Leaf(np.frombuffer(joined.scalars), "float64")})
            self._listing[name] = parts = {x: y.hexdigest() for x, y in joined.hashers.items()}
            for path, arrays in joined.arrays.items():
                self._listings.put_array(parts[path], _concatenated(arrays))
            if joined.is_cut:
                self._note_cut()
        self._joined = {}
        return named_like(self._listing, self._original) if self._original else self._listing

    def _read(self, value: object, *, is_result: bool) -> Leaves:
        if value is None or type(value) is str:
            return {}
        reading = read_passively(value)
        # A test's variables and arguments hold all kinds of tools, which nobody expects us to read.
        if is_result:
            self.unreadable.update(reading.unreadable)
        if reading.is_cut:
            self._note_cut()
        return reading.leaves

    def _note_cut(self) -> None:
        self.left_out[f"the parts of a value after the first {MOST_PARTS:,}"] = None


class _Joined:
    """This joins many values of one line, part by part."""

    def __init__(self, *, keep_arrays: bool) -> None:
        self.scalars = array("d")  # which are far quicker to keep than to read
        self.hashers: dict[str, Any] = {}
        self.arrays: dict[str, list[Array]] = {}
        self.is_cut = False
        self._keep_arrays = keep_arrays

    def add(self, leaves: Leaves) -> None:
        for path, leaf in leaves.items():
            if path not in self.hashers:
                if len(self.hashers) >= MOST_PARTS:
                    self.is_cut = True
                    continue
                self.hashers[path] = xxhash.xxh3_128()
            self.hashers[path].update(_digest(leaf).encode())
            if self._keep_arrays:
                self.arrays.setdefault(path, []).append(leaf.array.flatten())


def _digest(leaf: Leaf) -> str:
    return NOTHING_DIGEST if leaf is NOTHING else literal_of(leaf) or digest(leaf)


def _parts_of(leaves: Leaves) -> Parts:
    return {path: _digest(leaf) for path, leaf in leaves.items()}


def whole_listing(listings: Listings, name: str) -> Listing:
    """Return a stored listing in which the pickled values have been read too."""
    tables = {}
    for key, pickled in listings.pickles(name).items():
        tables[key] = _parts_of(read_passively(pickle.loads(pickled)).leaves)
    listing = listings.listing(name)
    return {x: tables[y[PICKLED]] if PICKLED in y else y for x, y in listing.items()}


def _concatenated(arrays: list[Array]) -> Array:
    are_numbers = all(x.dtype.kind in "biufc" for x in arrays)
    if not are_numbers and len({x.dtype for x in arrays}) > 1:
        arrays = [x.astype(object) for x in arrays]
    return np.concatenate(arrays)
