"""Ends a recording by committing each golden whose tests passed everywhere."""

import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import lru_cache, partial
from pathlib import Path

from pytest_numgold.calibration.probed import Probed, VariationCause
from pytest_numgold.check.context import Context
from pytest_numgold.check.decide import Update
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment.fields import Environment, remembered
from pytest_numgold.environment.matching import completed
from pytest_numgold.errors import CaseError, GitError, GoldenError
from pytest_numgold.git import git
from pytest_numgold.record.changes import describe_change
from pytest_numgold.record.guards import LostNumbersError
from pytest_numgold.record.plan import CaseRuns, Planner
from pytest_numgold.record.weakening import Version
from pytest_numgold.report import words
from pytest_numgold.report.calibration import UNDER_LAUNCHER
from pytest_numgold.report.changes import change_lines
from pytest_numgold.report.commands import rm_command
from pytest_numgold.report.refusals import lost_numbers_text
from pytest_numgold.results import Change, Note, TestRun
from pytest_numgold.store.arrays import nbytes
from pytest_numgold.store.files import Files
from pytest_numgold.store.layout import GoldensFolder
from pytest_numgold.store.manifest import Manifest
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.store.writer import Pending, Writer, interrupts_deferred

# This matches the default repr of an object, and bare pointers.
_ADDRESS = re.compile(r"\bat 0x[0-9a-fA-F]+|0x[0-9a-fA-F]{9,}")
# This matches the first folder of a path, which must also exist: /api/users is no path.
_ABSOLUTE_PATH = re.compile(r"(?<![\w./])(/[\w.]+(?=/)|[A-Za-z]:[\\/])")
# Git keeps every version of an array for good, so a test that stores more gets a warning.
_LARGE_BYTES = 20 << 20

# These are the tests that share one golden, each at its widths. Without `across` there is one.
Cases = list[list[TestRun]]


class Commit:
    """Writes the goldens that a run has staged, and keeps what the summary says of them."""

    def __init__(
        self, context: Context, writer: Writer, probed: Probed, seen: list[Environment]
    ) -> None:
        """Prepare a commit. `seen` are the environments that the tests ended in."""
        self.context = context
        self.writer = writer
        self.probed = probed
        self._complete = remembered(partial(completed, seen=seen))
        self.changes: list[Change] = []
        self.refusals: list[tuple[TestRun, str]] = []
        self._folders: list[str] = []
        self._unfinished: dict[str, str] = {}  # why, by the key of each golden

    def run(self, tests: dict[str, list[TestRun]]) -> None:
        """Commit the goldens of these tests, one goldens folder at a time."""
        by_folder: dict[tuple[str, str], Cases] = {}
        for runs in tests.values():
            by_folder.setdefault(runs[0].goldens, []).append(runs)
        for (root, folder), own in by_folder.items():
            if not (ready := self._ready(own)):
                continue
            self._folders.append(Files(Path(folder)).show(""))
            if Path(folder) == self.writer.root:
                self._commit(self.writer, self.context, ready)
                continue
            context = self.context.at(GoldensFolder(Path(root), Path(folder)))
            with closing(Writer(Path(folder), self.writer.staging)) as writer:
                self._commit(writer, context, ready)

    def summary_lines(self, *, verbose: bool) -> Iterator[str]:
        if self.changes:
            totals, *details = change_lines(self.changes, all_of_them=verbose)
            yield f"in {', '.join(self._folders)}: {totals}"
            yield from details
        if self.context.owner.rank is not None and any(map(_is_rewritten, self.changes)):
            yield UNDER_LAUNCHER
        yield from self.probed.notes
        for run, _ in self.refusals:
            yield f"not recorded, for the error above: {run.golden}"
        for key, reason in self._unfinished.items():
            yield f"not recorded, since it {reason}: {key}"

    def _ready(self, tests: Cases) -> dict[str, Cases]:
        """Return the cases of each golden that may be recorded.

        A case that was skipped is left out. One that failed holds back the others too.
        """
        goldens: dict[str, Cases] = {}
        for runs in sorted(tests, key=lambda runs: runs[0].position):
            goldens.setdefault(runs[0].golden, []).append(runs)
        ready = {}
        for key, cases in sorted(goldens.items()):
            ran = [runs for runs in cases if not all(run.skipped for run in runs)]
            if ran and all(map(_passed_everywhere, ran)):
                ready[key] = [runs for runs in ran if _captures(runs)]
            elif any(run.captures for runs in cases for run in runs):
                self._unfinished[key] = _why_unfinished([run for runs in cases for run in runs])
        return {key: cases for key, cases in ready.items() if cases}

    def _commit(self, writer: Writer, context: Context, ready: dict[str, Cases]) -> None:
        """Plan, stage and install the goldens of one folder, under its lock."""
        with ExitStack() as stack:
            try:
                stack.enter_context(writer.locked())
            except OSError as error:
                for cases in ready.values():
                    self._refuse(cases, error)
                return
            pending = {}
            changes = {}
            for key, cases in ready.items():
                recording = _Recording(writer, context, key)
                try:
                    changes[key] = recording.plan(self._by_name(cases))
                    pending[key] = recording.stage()
                except (GoldenError, OSError) as error:
                    self._refuse(cases, error)
            stack.enter_context(interrupts_deferred())
            errors = writer.install(pending)
            for key in pending:
                if key in errors:
                    self._refuse(ready[key], errors[key])
                else:
                    self.changes += changes[key]
            # Whatever can't be removed now is harmless, and the next recording tries again.
            with suppress(GoldenError, OSError):
                writer.sweep()

    def _by_name(self, cases: Cases) -> dict[str, list[CaseRuns]]:
        """Regroup what the cases staged by the name of the assertion."""
        staged: dict[str, list[CaseRuns]] = {}
        for runs in cases:
            by_name: dict[str, list[StagedCapture]] = {}
            for capture in _captures(runs):
                by_name.setdefault(capture.name, []).append(capture)
                capture.environment = self._complete(capture.environment)
            probes = self.probed.by_name(runs[0].test)
            for name, captures in by_name.items():
                case = CaseRuns(
                    runs=captures,
                    probes=probes.get(name, []),
                    cause=self.probed.causes.get(runs[0].test, VariationCause()),
                    width_count=len(runs),
                    left_out=_left_out_widths(runs[0]),
                    is_first=runs[0].position == 0,
                )
                staged.setdefault(name, []).append(case)
        return staged

    def _refuse(self, cases: Cases, error: Exception) -> None:
        """Fail the case that the error blames, or else the first."""
        blamed = error.case if isinstance(error, CaseError) else None
        runs = next((runs for runs in cases if runs[0].case == blamed), cases[0])
        self.refusals.append((runs[-1], str(error)))


class _Recording:
    """Records one golden, in the staging folder alone. Use it while the writer is locked."""

    def __init__(self, writer: Writer, context: Context, key: str) -> None:
        self.writer = writer
        self.context = context
        self.owner = context.owner
        self.settings = context.settings
        self.manifest = Manifest(key, {})
        self.planner = Planner(writer.folder, writer.arrays, manifest_path(key), self.settings)

    def plan(self, staged: Mapping[str, list[CaseRuns]]) -> list[Change]:
        """Plan each assertion from its cases. Raises GoldenError if the test can't be recorded."""
        self.manifest = self.writer.folder.manifest_of(self.manifest.test) or self.manifest
        changes = [self._merge(name, cases) for name, cases in staged.items()]
        if rewritten := [*filter(_is_rewritten, changes)]:
            rewritten[0].add_notes([*self._size_notes(), *_unstable_id_notes(self.manifest.test)])
        return changes

    def stage(self) -> Pending:
        known = self.planner.known
        used = {x.environment for entry in self.manifest.entries.values() for x in entry.records}
        environments = {x: known[x] for x in sorted(used & known.keys())}
        return self.writer.stage(self.manifest, environments, self.planner.damaged)

    def _merge(self, name: str, cases: list[CaseRuns]) -> Change:
        """Put the new entry of one assertion in the manifest, and describe the change."""
        entries = self.manifest.entries
        first = cases[0].runs[0]
        key = self.owner.key_for(name, self.manifest)
        stored = self.owner.find(name, self.manifest)
        is_own = key in entries
        try:
            plan = self.planner.plan(stored, cases, is_own=is_own)
        except LostNumbersError as error:
            command = rm_command(self.context.address(self.manifest.test), [key])
            raise GoldenError(lost_numbers_text(error.label, command)) from None
        entry = plan.entry
        if self.settings.accepts and entry.layout is None:
            for case in cases:
                entry.accept(case.case, _acceptance(self.owner.root, self.writer))
        # An older format is rewritten only for a change.
        if self.owner.is_named_by(entry) or entry != entries.get(key):
            entry.project = self.owner.project if self.owner.shares_folder else None
            if plan.update is Update.REPLACE or not is_own:
                entry.rank = self.owner.rank
            entry.some_widths = plan.some_widths
        old = self.planner.golden(plan.old) if plan.old and is_own else None
        comparison = Comparison(
            first.rules, self.settings.defaults, pictures=bool(self.settings.report)
        )
        new = self.planner.golden(entry)
        moved = first.conversion if plan.update is Update.REPLACE else None
        before = Version(stored, self.settings.defaults) if stored else None
        change = describe_change(
            self.manifest.test, key, old, new, comparison, moved=moved, stored=before
        )
        if is_own and plan.is_repaired:
            change.classify("repaired")
        change.add_notes(plan.notes)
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


def _is_rewritten(change: Change) -> bool:
    return change.action == "added" or bool(change.differences)


def _captures(runs: list[TestRun]) -> list[StagedCapture]:
    """Return the values that passed. Those that failed are staged only for a base."""
    captures = []
    for run in runs:
        failed = {check.name for check in run.checks if not check.passed}
        captures += [capture for capture in run.captures if capture.name not in failed]
    return captures


def _passed_everywhere(runs: list[TestRun]) -> bool:
    ran = {run.width for run in runs}
    return all(run.passed for run in runs) and ran.issuperset(runs[0].selected_widths)


def _left_out_widths(run: TestRun) -> list[int] | None:
    """Return the deselected widths, or None if only a pasted id or `--lf` named any."""
    if not run.planned_widths and None not in run.selected_widths:
        return None
    return [width for width in run.planned_widths if width not in run.selected_widths]


def _why_unfinished(runs: list[TestRun]) -> str:
    if any(not run.passed and not run.skipped for run in runs):
        return "failed"
    if any(run.skipped for run in runs):
        return "was skipped or is xfail"
    return "didn't run at every selected width"


def _unstable_id_notes(key: str) -> Iterator[Note]:
    """Warn of a test id that another run or machine wouldn't give the same test."""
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
    """Return the mark that `--accept-goldens` stores in an entry.

    It differs from what any older commit holds, and is the same if the command is repeated.
    """
    try:
        return git(root, "rev-parse", "HEAD")[:8]
    except GitError:
        return secrets.token_hex(4)
