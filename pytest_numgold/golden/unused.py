"""Which goldens a run has proven unused. Imports no NumPy."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pytest_numgold.golden.definitions import SourceFile
from pytest_numgold.store import names, scan

_DEVICE_WORD = re.compile(r"(?<![a-z])(cuda|gpu|mps|xpu|tpu|hip|rocm|cupy)(?![a-z])", re.IGNORECASE)


class Usage(NamedTuple):
    """Of a test that passed in full at every width."""

    names: set[str]
    devices: set[str]
    widths: set[int | None]
    used_all: bool  # its manifest is known to hold no other entry


class Facts(NamedTuple):
    """Paths are from the root, with slashes."""

    scopes: list[str]  # the files and folders that pytest was asked to run
    files: set[str]  # collected without an error or a skip
    collected: set[str]
    passed: dict[str, Usage]


class Unused(NamedTuple):
    key: str
    name: str | None  # None for all of the test's goldens
    reason: str


def find_unused(root: Path, golden_dir: Path, facts: Facts) -> list[Unused]:
    search = _Search(root, facts, golden_dir.resolve().is_relative_to(root.resolve()))
    claimed = {names.manifest_path(key): key for key in facts.collected}
    unused: list[Unused] = []
    for path in sorted(set(_manifests_in_scope(root, golden_dir, facts.scopes))):
        usage = facts.passed.get(claimed.get(path, ""))
        if path in claimed and (usage is None or usage.used_all):
            continue
        data = scan.read_json(golden_dir / path)
        key = scan.key_of(data, path)
        if key and (records := _records(data)) is not None:
            unused += _unused_entries(key, records, usage) if usage else search.test(key, records)
    return unused


def _manifests_in_scope(root: Path, golden_dir: Path, scopes: list[str]) -> Iterator[str]:
    for scope in scopes:
        mirror = names.file_folder if (root / scope).is_file() else names.directory_folder
        for prefix, files in scan.walk(golden_dir, mirror(scope)):
            yield from (prefix + name for name in files if name.endswith(".json"))


# Each entry's devices and widths.
Records = dict[str, tuple[set[str], set[Any]]]


def _records(data: Any) -> Records | None:
    try:
        return {
            name: (
                {str(record["device"]) for record in entry.get("records", ())},
                {record["width"] for record in entry.get("records", ())},
            )
            for name, entry in data["entries"].items()
        }
    except (AttributeError, KeyError, TypeError):
        return None


def _needs_other_device(label: str, recorded: set[str], here: set[str]) -> bool:
    return bool(recorded - here) or (here == {"cpu"} and bool(_DEVICE_WORD.search(label)))


def _unused_entries(key: str, records: Records, usage: Usage) -> Iterator[Unused]:
    all_widths = set().union(*(widths for _, widths in records.values()))
    for name, (devices, widths) in records.items():
        only_at_other_widths = widths and widths < all_widths and not widths & usage.widths
        elsewhere = only_at_other_widths or _needs_other_device(name, devices, usage.devices)
        if name not in usage.names and not elsewhere:
            yield Unused(key, name, "the test passed without it")


class _Search:
    """For manifests whose test wasn't collected."""

    def __init__(self, root: Path, facts: Facts, owns_folder: bool) -> None:
        self.owns_folder = owns_folder  # one outside the root may serve other projects too
        self.root, self.facts = root, facts
        self.sources: dict[Path, SourceFile] = {}
        self.cases: dict[str, list[str]] = {}
        for key in facts.collected:
            self.cases.setdefault(_split(key)[0], []).append(key)
        self.classes = {function.rpartition("::")[0] for function in self.cases}

    def test(self, key: str, records: Records) -> Iterator[Unused]:
        file = key.partition("::")[0]
        if not any(Path(file).is_relative_to(scope) for scope in self.facts.scopes):
            return
        function, case = _split(key)
        if not (self.root / file).exists():
            if self.owns_folder:
                yield Unused(key, None, "its file is gone")
        elif file in self.facts.files:
            source = self._source(self.root / file)
            if function not in self.cases:
                if self._function_is_gone(function, source):
                    yield Unused(key, None, "its function is gone")
            elif self._case_is_gone(self.cases[function], case, records, source):
                yield Unused(key, None, "its parameters are gone")

    def _function_is_gone(self, function: str, source: SourceFile) -> bool:
        path = function.split("::")[1:]
        # A class that wasn't collected may inherit the test, so the class itself must be gone.
        while len(path) > 1 and function.rpartition("::")[0] not in self.classes:
            path.pop()
            function = function.rpartition("::")[0]
        return source.lacks(path)

    def _case_is_gone(
        self, cases: list[str], case: str, records: Records, source: SourceFile
    ) -> bool:
        usages = [self.facts.passed.get(key) for key in cases]
        if not all(usages):
            return False
        here = set().union(*(usage.devices for usage in usages if usage))
        recorded = set().union(*(devices for devices, _ in records.values()))
        # A parameter that the source still spells out may wait for a library or a device.
        folders = [x for x in source.path.parents if x.is_relative_to(self.root)]
        spelled = source.words.union(*(self._source(x / "conftest.py").words for x in folders))
        in_use = set().union(*(_runs_of_parts(_split(key)[1]) for key in cases))
        waiting = (_runs_of_parts(case) - in_use) & spelled
        return not waiting and not _needs_other_device(case, recorded, here)

    def _source(self, path: Path) -> SourceFile:
        return self.sources.setdefault(path, SourceFile(path))


def _runs_of_parts(case: str) -> set[str]:
    """Every parameter that an id may hold, given that parameters have dashes too."""
    parts = case.split("-")
    ends = range(len(parts) + 1)
    return {"-".join(parts[start:end]) for start in ends for end in ends} - {""}


def _split(key: str) -> tuple[str, str]:
    """The key of the function, and the id of its parameters."""
    file, _, test = key.partition("::")
    function, _, case = test.partition("[")
    return f"{file}::{function}", case.removesuffix("]")
