"""Finds the golden that a test had under another id, by a value with the same bits."""

import re
from collections.abc import Collection
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache, cached_property, lru_cache

from pytest_numgold.check.capture import Capture
from pytest_numgold.check.context import Context
from pytest_numgold.check.current import Collected
from pytest_numgold.errors import GoldenError
from pytest_numgold.results import Rename
from pytest_numgold.store import names, scan
from pytest_numgold.store.manifest import Manifest
from pytest_numgold.unused.find import split_key
from pytest_numgold.unused.source import SourceFile

# pytest numbers the values that it has no id for: x0, x1, ...
_NUMBER = re.compile(r"(?<=[A-Za-z_])\d+(?=[-\]])")
# Many cases of a test may share one value, and comparing their ids is slow.
_MOST_COMPARED = 40

# This holds the keys of some tests, by the name of an assertion and the digest of its bits.
_Index = dict[tuple[str, str], list[str]]


class Renames:
    """Suggests where the golden of a failed check may be. Until then, it reads no manifest."""

    def __init__(self, context: Context, keys: Collection[str], files: Collection[str]) -> None:
        self.context = context
        self.keys = keys  # of the collected tests
        self.files = files  # that were collected whole
        self._manifests: dict[str, Manifest] = {}
        self._source = cache(lambda file: SourceFile(context.owner.root / file))
        self._numbered_index = cache(lambda family: self._index_of(self._numbered[family]))
        self._can_move_whole = cache(self._all_have_tests)

    def find(self, key: str, capture: Capture, *, is_missing: bool) -> Rename | None:
        """Look among the test's numbered cases, and if it has no golden, among unused goldens."""
        family = _family(key)
        is_numbered = family != key and family in self._numbered
        if is_numbered and (old := _with_same_bits(self._numbered_index(family), key, capture)):
            return self._rename(old, key, is_shift=True)
        if is_missing and (old := _with_same_bits(self._unused_index, key, capture)):
            return self._rename(*self._widest(old, key), is_shift=False)
        return None

    def _rename(self, old: str, new: str, *, is_shift: bool) -> Rename:
        typed_old, typed_new = map(self.context.typed_id, (old, new))
        if typed_old and typed_new:
            return Rename(typed_old, typed_new, None, is_shift)
        return Rename(old, new, self.context.files.show(""), is_shift)

    def _read(self, path: str) -> str | None:
        """Load a manifest and return its test's key, unless it is damaged or misplaced."""
        with suppress(GoldenError, OSError):
            manifest = self.context.folder.manifest_at(path)
            if manifest and names.manifest_path(manifest.test) == path:
                self._manifests[manifest.test] = manifest
                return manifest.test
        return None

    @cached_property
    def _unclaimed(self) -> list[str]:
        """List the keys of the goldens that no collected test claims."""
        claimed = set(map(names.manifest_path, self.keys))
        folders = scan.walk(self.context.files.root)
        paths = (prefix + x for prefix, files in folders for x in files if x.endswith(".json"))
        return list(filter(None, (self._read(path) for path in paths if path not in claimed)))

    @cached_property
    def _unused(self) -> list[str]:
        """List those unclaimed goldens whose tests are gone, and not just left out of the run."""

        def is_unused(key: str) -> bool:
            file, function = split_key(key)
            is_gone = not (self.context.owner.root / file).exists()
            return file in self.files or is_gone or self._source(file).lacks(function)

        return list(filter(is_unused, self._unclaimed))

    @cached_property
    def _unused_index(self) -> _Index:
        return self._index_of(self._unused)

    @cached_property
    def _numbered(self) -> dict[str, list[str]]:
        """Group the keys that differ only in the numbers that pytest gave to their values."""
        families: dict[str, list[str]] = {}
        for key in sorted({*self.keys, *self._unclaimed}):
            families.setdefault(_family(key), []).append(key)
        return families

    def _index_of(self, keys: list[str]) -> _Index:
        index: _Index = {}
        for key in keys:
            if key not in self._manifests and not self._read(names.manifest_path(key)):
                continue
            for name, entry in self.context.owner.own_entries(self._manifests[key]).items():
                for bits in {entry.reference_bits, *(x.bits for x in entry.records if x.bits)}:
                    index.setdefault((name, bits), []).append(key)
        return index

    def _widest(self, old: str, new: str) -> tuple[str, str]:
        """Widen a rename to its file or function, if all their goldens have tests there."""
        for mark in ("::", "["):
            start, new_start = old.partition(mark)[0], new.partition(mark)[0]
            same_rest = old.removeprefix(start) == new.removeprefix(new_start)
            if same_rest and self._can_move_whole(start, new_start):
                return start, new_start
        return old, new

    def _all_have_tests(self, start: str, new_start: str) -> bool:
        rests = (x.removeprefix(start) for x in self._unused if names.lies_under(x, start))
        is_in_use = any(names.lies_under(key, start) for key in self.keys)
        return not is_in_use and all(new_start + rest in self.keys for rest in rests)


@lru_cache(maxsize=64)
def renames_in(collected: Collected) -> Renames:
    """Return the one `Renames` that all tests of a goldens folder share."""
    return Renames(collected.context, collected.keys, collected.files)


def _with_same_bits(index: _Index, key: str, capture: Capture) -> str | None:
    """Return another test that has recorded these bits. Of several, take the most similar id."""
    others = [other for other in index.get((capture.name, capture.bits), []) if other != key]
    same_parameters = [other for other in others if _parameters(other) == _parameters(key)]
    candidates = (same_parameters or others)[:_MOST_COMPARED]
    return max(candidates, key=lambda x: SequenceMatcher(None, x, key).ratio(), default=None)


def _family(key: str) -> str:
    function, bracket, parameters = key.partition("[")
    return function + bracket + _NUMBER.sub("#", parameters)


def _parameters(key: str) -> str:
    return key.partition("[")[2]
