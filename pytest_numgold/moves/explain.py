"""`--golden-explain` says why a test failed, and what makes its bits differ between runs or widths.

The tests run again in other processes, so no outcome or golden changes.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from pytest_numgold.capture.value import Value, ValueId
from pytest_numgold.check.decide import Decision, decide, records_for
from pytest_numgold.compare.findings import Explanation
from pytest_numgold.divergence.instruments import Instrument, InstrumentResult
from pytest_numgold.divergence.search import explain
from pytest_numgold.environment.matching import usual_width
from pytest_numgold.errors import BuildError, GitError, GoldenError
from pytest_numgold.git import git, recording_commit, top_of
from pytest_numgold.moved import Cause, Verdict
from pytest_numgold.moves.against import BaseCheck, stored_golden
from pytest_numgold.moves.agreements import judge_disagreement
from pytest_numgold.moves.collect import Collector, deadline_for, time_limit
from pytest_numgold.moves.find import Depth, find_moves
from pytest_numgold.moves.history import Kind, Move
from pytest_numgold.record import guards
from pytest_numgold.report import evidence as wording
from pytest_numgold.report import words
from pytest_numgold.rerun.conditions import Conditions
from pytest_numgold.rerun.reruns import Reruns
from pytest_numgold.rerun.runs import OutOfTimeError, Run, Runs
from pytest_numgold.rerun.versions import WORKING_TREE, Base, Commit
from pytest_numgold.results import TestRun
from pytest_numgold.store.names import manifest_path

# An instrument that hashes and replays every operator may take this many times as long as a test.
_INSTRUMENT_SLOWDOWN = 1000


class Explainer:
    """This explains each test of the session, at the first of its widths that failed."""

    def __init__(self, reruns: Reruns, against: BaseCheck | None, collector: Collector) -> None:
        self._reruns = reruns
        self._context = reruns.context
        # A report can't run, so the commit that recorded a golden takes its place.
        self._against = against if against and (against.commit or against.python) else None
        self._collector = collector
        self._widths = reruns.ledger.by_test()
        self._runs = Runs(reruns)
        self._bases: dict[str | None, tuple[Base, str]] = {}
        self._unsteady: set[int] = set()
        self._explanations: dict[str, Explanation] = {}

    def run(self) -> dict[str, Explanation]:
        """Give the collector each value's cause, and return where the bits diverge, by test."""
        chosen = {id(next(filter(_has_failed, x), x[0])) for x in self._widths.values()}
        everything = enumerate(self._runs.tests)
        tests = {test: run for test, run in everything if id(run) in chosen and not run.skipped}
        if not tests:
            return {}
        self._runs.say(f"explaining {words.count(len(tests), 'test')}")
        for python in {None, self._against.python if self._against else None}:
            self._reruns.prepare_forks({}, python)
        if staleness := self._reruns.ledger.staleness:
            self._collector.note(wording.stale_text(staleness))
        self._runs.deadline = deadline_for([*tests.values()])
        try:
            self._explain(list(tests))
        except OutOfTimeError:
            self._collector.note(wording.out_of_time_text(time_limit([*tests.values()])))
        self._reruns.finish()
        return dict(sorted(self._explanations.items()))

    def _explain(self, tests: list[int]) -> None:
        # A test without a base is compared with itself, which shows whether it varies.
        by_base: dict[tuple[Base, str], list[int]] = {}
        for test in tests:
            by_base.setdefault(self._base_of(self._runs.tests[test]), []).append(test)
        for (base, problem), own in by_base.items():
            self._explain_values(base, problem, own)
        for test in tests:
            self._explain_disagreement(test)
            self._explain_bits(test)

    def _base_of(self, test: TestRun) -> tuple[Base, str]:
        """Return a test's base, or else the working tree and the reason why it has none."""
        if not (test.captures and _has_failed(test)):
            return WORKING_TREE, ""
        try:
            commit = None if self._against else self._recording_commit(test)
        except GitError as error:
            return WORKING_TREE, str(error)
        if commit not in self._bases:  # so that a build which fails is tried only once
            try:
                self._bases[commit] = self._check_out(commit), ""
            except (GitError, BuildError) as error:
                self._bases[commit] = WORKING_TREE, str(error)
        return self._bases[commit]

    def _check_out(self, commit: str | None) -> Base:
        if commit:
            return Commit(self._reruns, commit, commit[:8])
        assert self._against is not None
        return self._against.checked_out()

    def _recording_commit(self, test: TestRun) -> str:
        manifest = Path(test.goldens[1], manifest_path(test.golden)).resolve()
        try:
            top = top_of(self._context.root)
        except GitError as error:
            raise GitError(f"naming an edit needs a git repository ({error})") from None
        commit = None
        with suppress(GitError):  # nothing is committed yet, or it lies outside
            commit = recording_commit(top, manifest)
        if commit is None:
            raise GitError("no commit has recorded its golden; name a base with --golden-against")
        if git(top, "--no-optional-locks", "status", "--porcelain", "--", str(manifest)):
            self._collector.note(wording.uncommitted_golden_text(test.test))
        shallow = top / git(top, "rev-parse", "--git-path", "shallow")
        if shallow.exists() and commit in shallow.read_text():
            self._collector.note(wording.SHALLOW_CLONE)
        return commit

    def _explain_values(self, base: Base, problem: str, tests: list[int]) -> None:
        """Explain the goldens of some tests. `problem` says why they have no base."""
        found = find_moves(self._runs, base, tests, Depth.CAUSES)
        label = "" if base is WORKING_TREE else base.label
        self._collector.add_findings(found.findings, label, is_python=self._is_python)
        moves = {move.id: move for move in found.moves}
        self._unsteady |= {move.id.test for move in found.moves if move.is_unsteady}
        for test in found.compared:
            if not _has_failed(self._runs.tests[test]):
                continue
            history = found.histories.get(test)
            session = self._runs.session(test)
            # A rerun goes on past a golden that failed.
            for name, value in (
                session.values | (history.news[0].values if history else {})
            ).items():
                value_id = ValueId(test, name)
                if value_id in moves:
                    self._explain_move(moves[value_id], value, label, problem)
                elif problem:
                    self._explain_without_edit(value_id, value, Cause.UNKNOWN, problem)
                else:
                    self._explain_without_edit(
                        value_id, value, Cause.ENVIRONMENT, wording.same_bits_text(label)
                    )
        if not found.is_complete:
            raise OutOfTimeError

    @property
    def _is_python(self) -> bool:
        return self._against is not None and self._against.python is not None

    def _explain_move(self, move: Move, value: Value, label: str, problem: str) -> None:
        test, name = move.id
        if name not in move.new.values:
            self._collector.add(move.id, Cause.UNKNOWN, wording.no_rerun_text(move.new.details))
        elif move.kind is Kind.ONE_SIDED:
            text = problem or wording.not_computed_text(label, move.old.details)
            self._explain_without_edit(move.id, value, Cause.UNKNOWN, text)
        elif move.varies_here and self._fails_for_variation(move, value):
            self._collector.add(move.id, Cause.VARIATION, wording.VARIATION)
        elif move.kind is Kind.VARIES and not move.is_random:
            cause = Cause.UNKNOWN if problem else Cause.ENVIRONMENT
            text = problem or wording.within_variation_text(label)
            self._explain_without_edit(move.id, value, cause, text)
        elif move.kind is Kind.VARIES:
            self._explain_without_edit(
                move.id, value, Cause.UNKNOWN, wording.base_varies_text(label)
            )
        if move.judgement:
            _, is_within = self._against_golden(test, value)
            cause = Cause.LIBRARIES if self._is_python else Cause.CODE
            self._collector.add_judged(
                move.id, cause, move.judgement, base=label, is_within_tolerance=is_within
            )
            if not self._against_golden(test, move.old.values[name])[1]:
                self._collector.note(
                    wording.beyond_at_base_text(name, self._runs.tests[test].test, label)
                )

    def _fails_for_variation(self, move: Move, value: Value) -> bool:
        """Tell whether its variation may be why a value fails, since that isn't always so."""
        if move.is_random:
            return True
        if move.kind is Kind.MOVED:
            return False
        passes, is_tolerated = self._against_golden(move.id.test, value)
        if is_tolerated:
            return not (passes and value.may_vary)
        return not all(variation.is_by_order for variation in move.variations.values())

    def _explain_disagreement(self, test: int) -> None:
        number = self._runs.tests[test].disagreement
        if number is None or not _has_failed(self._runs.tests[test]):
            return
        value = ValueId(test, f"assert_agrees #{number}")
        rerun, found, is_unsteady, tolerance = judge_disagreement(self._runs, test, number)
        if found is None:
            self._collector.add(value, Cause.UNKNOWN, wording.no_rerun_text(rerun.details))
        elif is_unsteady and found.verdict is Verdict.CHANGED:
            self._collector.add(value, Cause.VARIATION, wording.VARIATION)
        else:
            arguments = wording.tolerance_text(*tolerance) if tolerance else None
            self._collector.add_judged(value, Cause.DISAGREEMENT, found, tolerance=arguments)

    def _against_golden(self, test: int, value: Value) -> tuple[bool, bool]:
        """Tell whether a value passes against its stored golden, and whether it is tolerated."""
        assert value.asserted is not None
        run, (capture, staged, _) = self._runs.tests[test], value.asserted
        with suppress(GoldenError):
            if golden := stored_golden(self._context, run, capture):
                moved = guards.distance(capture, staged, golden, self._context.settings.defaults)
                look_up = golden.folder.environment
                records = records_for(golden.entry, run.case, capture.environment, look_up)
                is_within = all(found.tolerated for found in moved)
                return is_within and decide(capture, records) is not Decision.MOVED, is_within
        return True, True

    def _explain_without_edit(
        self, value_id: ValueId, value: Value, cause: Cause, evidence: str
    ) -> None:
        """Give a failing value this cause, unless it passes at another width."""
        run = self._runs.tests[value_id.test]
        check = next((check for check in run.checks if check.name == value_id.name), None)
        if check.passed if check else self._against_golden(value_id.test, value)[0]:
            return
        if width := self._passing_width(value_id, value):
            self._collector.add(value_id, Cause.WIDTH, wording.passing_width_text(width, evidence))
            return
        if cause is Cause.ENVIRONMENT and check:
            evidence += wording.drift_text(check.drift)
            if check.gpu_draws:
                evidence += f". {wording.gpu_draws_text(check.gpu_draws)}"
        self._collector.add(value_id, cause, evidence)

    def _passing_width(self, value_id: ValueId, value: Value) -> int | None:
        """Return a recorded width at which the value has other bits, and passes."""
        run = self._runs.tests[value_id.test]
        own = usual_width(value.environment or {})
        recorded = (width for check in run.checks for width in check.recorded_widths)
        width = next((width for width in recorded if width != own), None)
        if width is None:
            return None
        rerun: Run = self._runs.at_width(value_id.test, width)
        other = rerun.values.get(value_id.name)
        if not (
            other and other.differing_parts(value) and self._against_golden(value_id.test, other)[0]
        ):
            return None
        self._widths[run.test] = [
            msgspec.structs.replace(rerun.result or run, width=width),
            msgspec.structs.replace(run, width=own),
        ]
        return width

    def _explain_bits(self, test: int) -> None:
        """Find the operators and the line that make a test's bits differ between runs or widths."""
        run = self._runs.tests[test]
        causes = self._collector.causes_in(run.test)
        if causes and causes <= {Cause.CODE, Cause.LIBRARIES, Cause.DISAGREEMENT}:
            return
        runs = self._widths[run.test]
        bits = {(x.name, x.entry.reference_bits, x.bits) for each in runs for x in each.captures}
        varies = test in self._unsteady or len(bits) > len({name for name, *_ in bits})
        varies |= any(check.method == "repeat" for each in runs for check in each.checks)
        usual = Conditions(
            may_fork=self._runs.conditions(test).may_fork, slowdown=_INSTRUMENT_SLOWDOWN
        )

        def run_under(instrument: Instrument, width: int | None, number: int) -> InstrumentResult:
            conditions = replace(usual, replica=number, width=width, instrument=instrument)
            [rerun] = self._reruns.run([run], conditions)
            if not isinstance(rerun.observed, InstrumentResult):
                raise GoldenError(rerun.details)
            return rerun.observed

        widths = list(dict.fromkeys(each.width for each in runs))
        try:
            found = explain(
                run_under, widths, has_torch=run.has_torch, thorough=True, varies=varies
            )
        except GoldenError as error:
            found = Explanation(notes=[f"It couldn't run again: {error}"])
        if found.findings or found.notes or not causes:
            self._explanations[run.test] = found


def _has_failed(run: TestRun) -> bool:
    failed = any(not check.passed and check.method != "missing" for check in run.checks)
    return not run.passed and (failed or run.disagreement is not None)
