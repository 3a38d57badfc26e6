"""Finding the golden that a test had under another id."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from pytest_numgold.check.capture import Capture
from pytest_numgold.check.context import Context
from pytest_numgold.check.current import Collected
from pytest_numgold.check.stored import comparison_for
from pytest_numgold.errors import GoldenError
from pytest_numgold.results import Rename
from pytest_numgold.store import names, scan
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.manifest import Manifest
from pytest_numgold.unused.find import split_key
from pytest_numgold.unused.source import SourceFile

# pytest numbers the values that it has no id for: x0, x1, ...
_NUMBER = re.compile(r"(?<=[A-Za-z_])\d+(?=[-\]])")
_MOST_COMPARED = 40


class _Index(NamedTuple):
    """Some goldens, by the name of an assertion and what else may single one out."""

    by_bits: dict[tuple[str, str], list[str]]
    by_parameters: dict[tuple[str, str], list[str]]
    by_form: dict[tuple[str, str], list[str]]


class Renames:
    """It reads other manifests only once a check has failed."""

    def __init__(self, context: Context, keys: Collection[str], files: Collection[str]) -> None:
        self.context, self.keys, self.files = context, keys, files
        self._manifests: dict[str, Manifest] = {}
        self._source = cache(lambda file: SourceFile(context.owner.root / file))
        self._numbered_index = cache(lambda family: self._index_of(self._numbered[family]))
        self._can_move_whole = cache(self._all_have_tests)

    def find(self, key: str, capture: Capture, *, is_missing: bool) -> Rename | None:
        family = _family(key)
        if family != key and family in self._numbered:
            index = self._numbered_index(family)
            if old := self._same_value(index, key, capture):
                return self._move(old, key, is_shift=True)
        if not is_missing:
            return None
        if old := self._same_value(self._unused_index, key, capture):
            return self._move(*self._widest(old, key))
        alike = self._unused_index.by_form.get((capture.name, _form_of(capture)), [])
        alike = [x for x in alike if _parameters(x) == _parameters(key)]
        near = [
            x
            for x in alike
            if split_key(x)[0] == split_key(key)[0] or split_key(x)[1] == split_key(key)[1]
        ]
        return self._move(near[0], key, has_same_value=False) if len(near) == 1 else None

    def _move(self, old: str, new: str, **facts: bool) -> Rename:
        typed_old, typed_new = map(self.context.typed_id, (old, new))
        if typed_old and typed_new:
            return Rename(typed_old, typed_new, None, **facts)
        return Rename(old, new, self.context.files.show(""), **facts)

    def _read(self, path: str) -> str | None:
        with suppress(GoldenError, OSError):
            manifest = self.context.folder.manifest_at(path)
            if manifest and names.manifest_path(manifest.test) == path:
                self._manifests[manifest.test] = manifest
                return manifest.test
        return None

    @cached_property
    def _unclaimed(self) -> list[str]:
        claimed = set(map(names.manifest_path, self.keys))
        folders = scan.walk(self.context.files.root)
        paths = (prefix + x for prefix, files in folders for x in files if x.endswith(".json"))
        return list(filter(None, (self._read(path) for path in paths if path not in claimed)))

    @cached_property
    def _unused(self) -> list[str]:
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
        families: dict[str, list[str]] = {}
        for key in sorted({*self.keys, *self._unclaimed}):
            families.setdefault(_family(key), []).append(key)
        return families

    def _index_of(self, keys: list[str]) -> _Index:
        index = _Index({}, {}, {})
        for key in keys:
            if key not in self._manifests and not self._read(names.manifest_path(key)):
                continue
            for name, entry in self.context.owner.own_entries(self._manifests[key]).items():
                for bits in {entry.reference_bits, *(x.bits for x in entry.records if x.bits)}:
                    index.by_bits.setdefault((name, bits), []).append(key)
                form = repr(sorted((x.path, x.dtype, x.whole_shape) for x in entry.arrays))
                index.by_form.setdefault((name, form), []).append(key)
                index.by_parameters.setdefault((name, _parameters(key)), []).append(key)
        return index

    def _same_value(self, index: _Index, key: str, capture: Capture) -> str | None:
        """Of several, the one with the most similar id."""
        name = capture.name
        equal = index.by_bits.get((name, capture.bits), [])
        same_parameters = index.by_parameters.get((name, _parameters(key)), [])
        for group in (
            sorted({*equal} & {*same_parameters}) or equal,
            same_parameters,
            index.by_form.get((name, _form_of(capture)), []),
        ):
            others = [other for other in group[:_MOST_COMPARED] if other != key]
            others.sort(key=lambda other: -SequenceMatcher(None, other, key).ratio())
            if found := next(self._tolerating(others, capture), None):
                return found
        return None

    def _tolerating(self, keys: list[str], capture: Capture) -> Iterator[str]:
        context = self.context
        for key in keys:
            entry = self._manifests[key].entries[capture.name].without(capture.ignore)
            golden = Golden(entry, context.folder, names.manifest_path(key), capture.case)
            recorded = capture.as_recorded(entry)
            comparison = comparison_for(recorded, golden, context.settings)
            comparison = comparison._replace(diagnoses=False, pictures=False)
            with suppress(GoldenError):
                found = comparison.run(recorded.stored_form, golden.references)
                if all(each.tolerated and not each.is_blind for each in found):
                    yield key

    def _widest(self, old: str, new: str) -> tuple[str, str]:
        """The whole file or function, if each of its goldens has a test at the new place."""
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
    return Renames(collected.context, collected.keys, collected.files)


def _family(key: str) -> str:
    function, bracket, parameters = key.partition("[")
    return function + bracket + _NUMBER.sub("#", parameters)


def _parameters(key: str) -> str:
    return key.partition("[")[2]


def _form_of(capture: Capture) -> str:
    return repr(sorted((path, x.dtype, x.shape) for path, x in capture.leaves.items()))
