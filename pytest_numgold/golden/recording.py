"""Merging the staged runs of one test into its manifest."""

import re
import secrets
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from pytest_numgold.compare.records import Change, Note
from pytest_numgold.compare.values import Comparison
from pytest_numgold.errors import DamagedGoldenError, GitError
from pytest_numgold.git import git
from pytest_numgold.golden.changes import describe_change
from pytest_numgold.golden.context import Context
from pytest_numgold.golden.merging import Merger, Staged
from pytest_numgold.golden.policy import Standing
from pytest_numgold.report import words
from pytest_numgold.store.arrays import nbytes
from pytest_numgold.store.manifest import Manifest
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.writer import Pending, Writer

_ADDRESS = re.compile(r"\bat 0x[0-9a-fA-F]+|0x[0-9a-fA-F]{9,}")
# Its first folder, which must exist: /api/users is no path.
_ABSOLUTE_PATH = re.compile(r"(?<![\w./])(/[\w.]+(?=/)|[A-Za-z]:[\\/])")
_LARGE_BYTES = 20 << 20
_LOST_WITH_MANIFEST = Note(
    "its manifest was unreadable, so entries and environments that this run didn't cover are "
    "gone. To keep those, restore it from git instead.",
    is_warning=True,
)


class Recording:
    """Use while the writer is locked. It writes only to the staging folder."""

    def __init__(self, writer: Writer, context: Context, key: str) -> None:
        self.writer, self.owner, self.policy = writer, context.owner, context.policy
        self.manifest = Manifest(key, {})
        self.merger = Merger(writer, manifest_path(key), context.policy)

    def plan(self, staged: Mapping[str, list[Staged]]) -> list[Change]:
        """From each assertion's cases. A GoldenError means that this test can't be recorded."""
        readable = self._read()
        changes = [self._merge(name, cases) for name, cases in staged.items()]
        for change in () if readable else changes:
            change.action = "repaired"
            change.add_notes([_LOST_WITH_MANIFEST])
        if rewritten := [x for x in changes if x.action == "added" or x.differences]:
            rewritten[0].add_notes([*self._size_notes(), *_unstable_id_notes(self.manifest.test)])
        return changes

    def stage(self) -> Pending:
        known = self.merger.known
        used = {x.environment for entry in self.manifest.entries.values() for x in entry.records}
        environments = {x: known[x] for x in sorted(used & known.keys())}
        return self.writer.stage(self.manifest, environments, self.merger.damaged)

    def _read(self) -> bool:
        try:
            self.manifest = self.writer.folder.manifest_of(self.manifest.test) or self.manifest
        except DamagedGoldenError:
            if not self.policy.replaces(Standing.DAMAGED):
                raise
            return False
        return True

    def _merge(self, name: str, cases: list[Staged]) -> Change:
        entries, first = self.manifest.entries, cases[0].runs[0]
        key, stored = self.owner.key_for(name, self.manifest), self.owner.find(name, self.manifest)
        is_own = key in entries
        merged = self.merger.merge(stored, cases, is_own=is_own)
        entry = merged.entry
        if self.policy.accepts_bits and entry.layout is None:
            entry.accepted = _acceptance(self.owner.root, self.writer)
        # Format 1 is rewritten only for a change.
        if entry.format > 1 or entry != entries.get(key):
            entry.project = self.owner.project if self.owner.shares_folder else None
            entry.rank = self.owner.rank if merged.is_replaced or not is_own else entry.rank
            entry.some_widths = merged.some_widths
        old = self.merger.version(merged.old) if merged.old and is_own else None
        comparison = Comparison(first.rules, self.policy.defaults, pictures=self.policy.report)
        new = self.merger.version(entry)
        change = describe_change(self.manifest.test, key, old, new, comparison)
        if is_own and merged.is_repaired:
            change.action = "repaired"
        change.add_notes(merged.notes)
        entries[key] = entry
        return change

    def _size_notes(self) -> Iterator[Note]:
        arrays = {x.digest: x for entry in self.manifest.entries.values() for x in entry.arrays}
        if (total := sum(map(nbytes, arrays.values()))) > _LARGE_BYTES:
            yield Note(
                f"this test stores {words.size(total)}, which git keeps for good. Pass "
                'store="sketch" to store under 1% of that, or track the arrays with Git LFS.',
                is_warning=True,
            )


def _unstable_id_notes(key: str) -> Iterator[Note]:
    parameters = key.partition("[")[2]
    tops = (Path(found[0]) for found in _ABSOLUTE_PATH.finditer(parameters))
    if _ADDRESS.search(parameters) or any(top.is_dir() for top in tops):
        yield Note(
            "its id holds an address or an absolute path, so another run or machine won't find "
            "this golden. Give the parameters fixed names with ids=.",
            is_warning=True,
        )


@lru_cache(maxsize=1)
def _acceptance(root: Path, run: Writer) -> str:
    """Differs from what any older commit holds, and is the same if the command is repeated."""
    try:
        return git(root, "rev-parse", "HEAD")[:8]
    except GitError:
        return secrets.token_hex(4)
