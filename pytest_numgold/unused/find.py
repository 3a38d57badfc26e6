"""Finds the goldens of tests that a run didn't collect, and proves which are unused."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_numgold.check.context import Context
from pytest_numgold.errors import GoldenError
from pytest_numgold.git import left_out_of_checkout
from pytest_numgold.store import names, scan
from pytest_numgold.unused.source import SourceFile

if TYPE_CHECKING:
    from pytest_numgold.store.manifest import Manifest


class Facts(NamedTuple):
    """Says what a run has collected. Paths are from the root, with slashes."""

    scopes: list[str]  # the files and folders that pytest was asked to run
    files: set[str]  # collected without an error or a skip
    collected: set[str]
    devices: set[str]  # that any check used


class Absence(Enum):
    """Says why a golden has no test. Only a file or function that is gone proves it unused."""

    FILE_GONE = "its file is gone"
    FUNCTION_GONE = "its function is gone"
    NO_SUCH_PARAMETERS = "this run has no such parameters"
    NOT_COLLECTED = "this run has no such test"


class Unused(NamedTuple):
    """Describes one manifest whose test wasn't collected."""

    key: str
    entries: list[str]  # this project's
    is_whole: bool  # the manifest has no others
    absence: Absence

    @property
    def is_certain(self) -> bool:
        return self.absence in (Absence.FILE_GONE, Absence.FUNCTION_GONE)


def find_unused(context: Context, facts: Facts) -> list[Unused]:
    """Return the goldens within the run's paths that no collected test claims."""
    claimed = set(map(names.manifest_path, facts.collected))
    paths = sorted(set(_manifests_in_scope(context, facts.scopes)) - claimed)
    search = _UnusedSearch(context, facts)
    return list(filter(None, map(search.at, paths)))


def _manifests_in_scope(context: Context, scopes: list[str]) -> Iterator[str]:
    for scope in scopes:
        mirror = names.file_folder if (context.root / scope).is_file() else names.directory_folder
        for prefix, files in scan.walk(context.files.root, mirror(scope)):
            yield from (prefix + name for name in files if name.endswith(".json"))


class _UnusedSearch:
    """Judges unclaimed manifests by the source of their tests."""

    def __init__(self, context: Context, facts: Facts) -> None:
        self.context = context
        self.facts = facts
        self._source = cache(lambda file: SourceFile(context.root / file))
        self._checkout = cache(partial(left_out_of_checkout, context.root))
        self._generates_tests = cache(self._has_generated_tests)
        self._functions: dict[str, set[tuple[str, ...]]] = {}
        for file, function in map(split_key, facts.collected):
            self._functions.setdefault(file, set()).add(function)

    def at(self, path: str) -> Unused | None:
        """Return the manifest at `path` as unused, or None if this run can't say that of it."""
        try:
            manifest = self.context.folder.manifest_at(path)
        except (GoldenError, OSError):
            return None
        if manifest is None or names.manifest_path(manifest.test) != path:
            return None
        owner = self.context.owner
        key = manifest.test
        own = [name for name, x in manifest.entries.items() if owner.has_project_of(x, key)]
        absence = self._absence(manifest, own) if own else None
        if absence is None:
            return None
        return Unused(key, own, len(own) == len(manifest.entries), absence)

    def _absence(self, manifest: Manifest, own: list[str]) -> Absence | None:
        """Say why a manifest has no test, or return None if it may be in use elsewhere."""
        file, function = split_key(manifest.test)
        entries = [manifest.entries[name] for name in own]
        if not any(Path(file).is_relative_to(scope) for scope in self.facts.scopes):
            return None
        # In a shared folder, an entry that names no project may be any project's.
        is_ours = not self.context.owner.shares_folder or all(x.project for x in entries)
        if not (self.context.root / file).exists():
            return Absence.FILE_GONE if is_ours and not self._checkout()(file) else None
        if file not in self.facts.files:
            return None
        is_collected = function in self._functions.get(file, ())
        if not is_collected and is_ours and self._is_gone(file, function):
            return Absence.FUNCTION_GONE
        devices = {record.device for entry in entries for record in entry.records}
        if devices and devices.isdisjoint(self.facts.devices):
            return None
        return Absence.NO_SUCH_PARAMETERS if is_collected else Absence.NOT_COLLECTED

    def _is_gone(self, file: str, function: tuple[str, ...]) -> bool:
        """Tell whether the source proves that a test no longer exists."""
        classes = {each[:-1] for each in self._functions.get(file, ())}
        # A class that wasn't collected may inherit the test, so the class itself must be gone.
        while len(function) > 1 and function[:-1] not in classes:
            function = function[:-1]
        source = self._source(file)
        names = {x for y in self._functions.get(file, ()) for x in y}
        may_be_generated = self._generates_tests(file) or source.may_generate(function[-1], names)
        return source.lacks(function) and not may_be_generated

    def _has_generated_tests(self, file: str) -> bool:
        """Tell whether the source hides any collected test. If so, it may hide others too."""
        return any(map(self._source(file).lacks, self._functions.get(file, ())))


def split_key(key: str) -> tuple[str, tuple[str, ...]]:
    """Split a test's key into its file, and the names of its classes and its function."""
    file, _, test = key.partition("::")
    return file, tuple(test.partition("[")[0].split("::"))
