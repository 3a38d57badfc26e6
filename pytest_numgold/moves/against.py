"""`--golden-against` demands of each golden the bits that a base computes on this machine.

The base runs once the tests have ended and their fixtures are gone. So it shares no port, lock,
mock or timeout with them.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pytest_numgold.capture.value import Asserted, Value, ValueId
from pytest_numgold.check import baseline
from pytest_numgold.check.context import Context
from pytest_numgold.compare.findings import Line
from pytest_numgold.environment.matching import drift
from pytest_numgold.errors import BuildError, GitError, GoldenError, UsageError
from pytest_numgold.git import base_label, merge_base, top_of
from pytest_numgold.moved import Judgement, Verdict
from pytest_numgold.moves.find import Depth, find_moves
from pytest_numgold.moves.history import Kind, Move
from pytest_numgold.moves.reported import ReportedTests
from pytest_numgold.report import evidence as wording
from pytest_numgold.report import words
from pytest_numgold.report.failure import failure_text, headline, judged_text
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.reruns import Reruns
from pytest_numgold.rerun.runs import Run, Runs
from pytest_numgold.rerun.versions import Base, Commit, Report
from pytest_numgold.results import (
    Against,
    BaseVerdict,
    Check,
    GoldenRevision,
    Notice,
    TestRun,
    Topic,
)
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder, Golden
from pytest_numgold.store.layout import GoldensFolder
from pytest_numgold.store.manifest import Entry
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.owners import Owner
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.versions.interpreter import Interpreter


class Mismatch(NamedTuple):
    """This says why a test fails after all, or what its failure should now say."""

    text: str
    line: Line | None
    replaces: str | None = None  # the first line of the message that it had


class _Answer(NamedTuple):
    """This is what the base says of one golden."""

    verdict: BaseVerdict
    value: Value | None = None  # the base's, if it has other bits
    problem: str | None = None  # why it wasn't compared
    is_accepted: bool = False
    judgement: Judgement | None = None  # of a move that was accepted


class BaseCheck:
    """This compares the session's goldens with a revision, another Python or a report."""

    def __init__(
        self, context: Context, source: str | Interpreter | Path, reruns: Callable[[], Reruns]
    ) -> None:
        """It raises UsageError, before any test has run, if there can be no such base."""
        self._context = context
        self._reruns = reruns
        self.python = source if isinstance(source, Interpreter) else None
        self.commit: str | None = None
        self.base: Base | None = self.python  # a revision is checked out once it is needed
        self._reported: ReportedTests | None = None
        if isinstance(source, Path):
            self._reported = ReportedTests(source, context, lambda: reruns().ledger.in_order())
            self.base = Report(source.name, self._reported.look_up)
            self.label = source.name
        elif context.owner.rank is not None:
            raise UsageError(f"--golden-against can't start a rank's base. {wording.REPORT_FORM}")
        elif isinstance(source, Interpreter):
            self.label = source.label
        else:
            self.commit = _commit_of(source, context.root)
            self.label = base_label(source, self.commit)

    def compare(self) -> Iterator[tuple[TestRun, list[Mismatch]]]:
        """Update the checks and the notices of each test, and yield it with its mismatches."""
        runs = Runs(self._reruns())
        tests = [
            x for x, run in enumerate(runs.tests) if not run.is_xfail and runs.session(x).values
        ]
        refusals: dict[int, str] = {}
        answers: dict[ValueId, _Answer] = {}
        if self.commit and (staleness := runs.reruns.ledger.staleness):
            stale = _Answer(BaseVerdict.STALE, problem=staleness)
            answers = {ValueId(x, name): stale for x in tests for name in runs.session(x).values}
        elif tests:
            try:
                answers = self._ask_base(runs, tests, refusals)
            except (GitError, BuildError) as error:
                refusals = dict.fromkeys(tests, wording.cant_run_text(self.label, str(error)))
        for test in tests:
            run = runs.tests[test]
            if test in refusals:
                yield run, [Mismatch(refusals[test], None)]
                continue
            values = runs.session(test).values
            found = (self._conclude(run, y, answers[ValueId(test, x)]) for x, y in values.items())
            yield run, list(filter(None, found))

    def checked_out(self) -> Base:
        """Return the base. This raises GitError or BuildError if a revision can't run."""
        if self.base is None:
            assert self.commit is not None
            self.base = Commit(self._reruns(), self.commit, self.label)
        return self.base

    def _ask_base(
        self, runs: Runs, tests: list[int], refusals: dict[int, str]
    ) -> dict[ValueId, _Answer]:
        base = self.checked_out()
        if not isinstance(base, Report):
            where = "with" if self.python else "at"
            runs.say(f"running {words.count(len(tests), 'test')} {where} {self.label}")
        first_looks = runs.first_look(base, tests)
        answers = {}
        by_depth: dict[Depth, set[ValueId]] = {}
        for test in tests:
            for name, value in runs.session(test).values.items():
                answer = self._first_answer(runs.tests[test], value, first_looks[test])
                answers[ValueId(test, name)] = answer
                if answer.verdict is not BaseVerdict.SAME:
                    continue
                is_judged = answer.is_accepted and not isinstance(base, Report)
                depth = Depth.VERDICTS if is_judged else Depth.BITS
                by_depth.setdefault(depth, set()).add(ValueId(test, name))
                if refusal := self._other_environment(value, first_looks[test]):
                    refusals[test] = refusal
        self._note_wrong_code(first_looks.items(), refusals)
        # The verdicts come first, since the other search puts its tests into slow processes.
        for depth, ids in sorted(by_depth.items(), reverse=True):
            own = sorted({x.test for x in ids} - refusals.keys())
            found = find_moves(runs, base, own, depth, ids)
            self._note_wrong_code(((x, y.olds[0]) for x, y in found.histories.items()), refusals)
            for move in found.moves:
                answers[move.id] = _answer_of(move, is_accepted=answers[move.id].is_accepted)
        return answers

    def _note_wrong_code(self, runs: Iterable[tuple[int, Run]], refusals: dict[int, str]) -> None:
        for test, run in runs:
            if run.status is Status.WRONG_CODE:
                refusal = wording.cant_run_text(self.label, run.details)
                refusals[test] = f"{refusal}\n{wording.REPORT_FORM}"

    def _other_environment(self, value: Value, there: Run) -> str | None:
        """Return the refusal of a report whose value comes from another environment."""
        theirs = there.values.get(_asserted(value).capture.name)
        if not (self._reported and theirs):
            return None
        changes = drift(theirs.environment or {}, value.environment or {})
        return wording.other_environment_text(self.label, changes) if changes else None

    def _first_answer(self, run: TestRun, value: Value, there: Run) -> _Answer:
        """Return why a golden isn't compared, or else the answer that holds unless it has moved."""
        name = _asserted(value).capture.name
        theirs = there.values.get(name)
        golden = _check_of(run, name).golden
        if self._reported:
            old_golden = self._reported.golden_of(run, name)
            is_expected = there.status is not Status.PASSED
        elif isinstance(self.base, Commit):
            old_golden, is_expected = _golden_at(self.base, run, name, there)
        else:
            old_golden, is_expected = golden, True
        verdict = baseline.excuse(
            golden,
            old_golden,
            may_vary=bool(self._reported) and (value.may_vary or bool(theirs and theirs.may_vary)),
            is_computed=theirs is not None,
            is_expected=is_expected,
        )
        if verdict:
            return _Answer(verdict)
        return _Answer(BaseVerdict.SAME, is_accepted=baseline.is_accepted(golden, old_golden))

    def _conclude(self, run: TestRun, value: Value, answer: _Answer) -> Mismatch | None:
        capture, staged, _ = _asserted(value)
        before = _check_of(run, capture.name)
        against = Against(
            self.label,
            answer.verdict,
            answer.problem,
            is_python=self.python is not None,
            is_accepted=answer.is_accepted,
            evidence=judged_text(answer.judgement) if answer.judgement else None,
        )
        if answer.verdict is BaseVerdict.SAME:
            check = baseline.with_same_bits(before, against)
        elif answer.value:
            # A report holds no arrays, so the errors are measured against the stored golden.
            theirs = answer.value.asserted
            other = (
                theirs.staged if theirs else stored_golden(self._context, run, capture) or staged
            )
            base = baseline.BaseValue(answer.value.digests, answer.value.environment or {}, other)
            check = baseline.with_other_bits(
                before, against, capture, staged, base, self._context.settings
            )
        else:
            check = replace(before, against=against)
        if answer.problem:
            notice = Notice(Topic.BASE, wording.uncompared_text(self.label, answer.problem))
            if notice not in run.notices:
                run.notices = [*run.notices, notice]
        run.checks = [check if each is before else each for each in run.checks]
        if check.method != "tolerance":
            run.tolerance_notices.pop(capture.name, None)
        agrees = answer.verdict in (BaseVerdict.SAME, BaseVerdict.WITHIN_VARIATION)
        if check.passed or not (agrees or answer.value):
            return None
        text = failure_text(check, is_explained=self._context.settings.explain)
        return Mismatch(text, capture.line, None if before.passed else headline(before))


def _commit_of(revision: str, root: Path) -> str:
    try:
        top = top_of(root)
    except GitError as error:
        raise UsageError(
            f"--golden-against {revision} needs a git repository ({error}). {wording.REPORT_FORM}"
        ) from None
    return merge_base(top, revision, "--golden-against")


def _answer_of(move: Move, *, is_accepted: bool) -> _Answer:
    old, new = (run.values.get(move.id.name) for run in (move.old, move.new))
    if move.kind is Kind.ONE_SIDED or not (old and new):
        return _Answer(BaseVerdict.CANT_RUN, problem=move.old.details or wording.UNREACHED)
    formats = {value.asserted.capture.entry.format for value in (old, new) if value.asserted}
    if len(formats) > 1 and old.digests.keys() != new.digests.keys():
        return _Answer(BaseVerdict.CANT_RUN, problem=wording.OTHER_FORMAT)
    if move.kind is Kind.VARIES and not move.is_random:
        return _Answer(BaseVerdict.WITHIN_VARIATION)
    if move.kind is not Kind.MOVED and new.may_vary:
        return _Answer(BaseVerdict.VARIES)
    if move.kind is not Kind.MOVED:
        return _Answer(BaseVerdict.UNREPEATABLE, old)
    if move.judgement and move.judgement.verdict is Verdict.ROUNDING:
        return _Answer(BaseVerdict.ACCEPTED, is_accepted=True, judgement=move.judgement)
    return _Answer(BaseVerdict.MOVED, old, is_accepted=is_accepted, judgement=move.judgement)


def _asserted(value: Value) -> Asserted:
    assert value.asserted is not None
    return value.asserted


def _check_of(run: TestRun, name: str) -> Check:
    return next(check for check in run.checks if check.name == name)


def _golden_at(
    base: Commit, run: TestRun, name: str, there: Run
) -> tuple[GoldenRevision | None, bool]:
    """Return a golden as a commit has it, and whether that commit should compute its value."""
    checkout = base.checkout
    folder = checkout.place_of(run.goldens[1])
    if not (folder.is_relative_to(checkout.folder) and folder.is_dir()):  # git doesn't have them
        return None, there.status not in (Status.PASSED, Status.ABSENT)
    key, case = checkout.old_keys.get((run.goldens[1], run.golden, run.case), run.golden), run.case
    if there.result:
        key, case = there.result.golden, there.result.case
    entry: Entry | None = None
    with suppress(GoldenError, OSError):
        if manifest := Folder(Files(folder)).manifest_of(key):
            entry = Owner(Path(run.goldens[0]), Path(run.goldens[1])).find(name, manifest)
    if entry is None or not (name in there.values or not entry.cases or case in entry.cases):
        return None, False
    return entry.revision(case), True


def stored_golden(context: Context, run: TestRun, capture: StagedCapture) -> Golden | None:
    context = context.at(GoldensFolder(*map(Path, run.goldens)))
    manifest = context.folder.manifest_of(run.golden)
    entry = manifest and context.owner.find(capture.name, manifest)
    if not entry:
        return None
    path = manifest_path(run.golden)
    return Golden(entry.without(capture.ignore), context.folder, path, run.case)
