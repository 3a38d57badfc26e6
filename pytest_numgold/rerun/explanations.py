"""`--golden-explain`: why a test failed, and what makes its bits differ between runs or widths.

The tests run again in other processes, so no outcome or golden changes.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from pytest_numgold.check.current import agreement_names
from pytest_numgold.check.decide import Decision, decide, records_for
from pytest_numgold.compare.findings import Explanation
from pytest_numgold.divergence.instruments import Instrument, InstrumentResult
from pytest_numgold.divergence.search import explain
from pytest_numgold.environment.matching import usual_width
from pytest_numgold.errors import BuildError, GitError, GoldenError
from pytest_numgold.git import git, recording_commit, top_of
from pytest_numgold.record import guards
from pytest_numgold.report import words
from pytest_numgold.rerun.base import Base, FromRevision, staged_golden, stored_golden
from pytest_numgold.rerun.blame import Search, blames_of, named_edits, search_for
from pytest_numgold.rerun.protocol import Rerun
from pytest_numgold.rerun.reruns import Conditions, Reruns
from pytest_numgold.rerun.versions import (
    BASE,
    FORKED,
    Assertion,
    OutOfTimeError,
    Versions,
    captures_of,
    time_limit,
)
from pytest_numgold.results import Cause, Causes, MovedValue, TestRun, Verdict
from pytest_numgold.runtime.start import process_start
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.versions.interpreter import Interpreter

# Each is tried where the one before it doesn't compute what the test did.
_WAYS = (
    FORKED,
    replace(FORKED, may_fork=False),
    replace(FORKED, may_fork=False, after_earlier_tests=True),
)


class Explainer:
    def __init__(self, reruns: Reruns, base: Base | None) -> None:
        self.reruns, self.context = reruns, reruns.context
        self.against = base if isinstance(base, FromRevision) else None
        self.python = base.python if base else None
        self.explanations: dict[str, Explanation] = {}  # by each test's key
        self.causes = Causes()
        self._widths = reruns.ledger.by_test()
        self._searches: list[Search] = []

    def run(self) -> None:
        tests = [next(filter(_has_failed, runs), runs[0]) for runs in self._widths.values()]
        order = {id(run): place for place, run in enumerate(self.reruns.ledger.in_order())}
        tests = sorted((x for x in tests if not x.skipped), key=lambda run: order[id(run)])
        if not tests:
            return
        self.reruns.invocation.say(f"explaining {words.count(len(tests), 'test')}")
        self.reruns.prepare_forks({})
        if self.python:
            self.reruns.prepare_forks({}, self.python)
        if staleness := self.reruns.ledger.staleness:
            self._note(f"The tests didn't run the present source: {staleness}.")
        limit = time_limit(tests)
        deadline = time.monotonic() + limit
        try:
            for conditions in _WAYS:
                versions = Versions(self.reruns, tests, conditions, deadline)
                tests = self._explain_repeating(versions, is_last=conditions is _WAYS[-1])
        except OutOfTimeError:
            self.causes.notes.append(
                f"The search stopped at its limit of {limit:.0f} s, so more may be to blame. "
                "Select fewer tests, or name a nearer base with --golden-against."
            )
        self.reruns.finish()
        self.causes.edits = list(named_edits(blames_of(self._searches)))
        self.causes.moves.sort(
            key=lambda x: x.verdict.rank if x.verdict else Verdict.UNDECIDED.rank
        )
        self.explanations = dict(sorted(self.explanations.items()))

    def _explain_repeating(self, versions: Versions, *, is_last: bool) -> list[TestRun]:
        """Returns the tests that gave other values than they had."""
        places = range(len(versions.tests))
        now, again = versions.run([(None, "plain"), (None, "calls")], places)
        unsteady: dict[int, list[Assertion]] = {}
        for place, test in enumerate(versions.tests):
            own = {x.name: x for x in (*test.captures, *_goldens(now[place])) if not x.entry.layout}
            versions.varying |= {Assertion(place, name) for name, x in own.items() if not x.digests}
            first = Rerun(run=test)
            unsteady[place] = [
                value
                for value in (Assertion(place, name) for name in own)
                if not versions.are_same(value, now[place], again[place])
                or versions.are_same(value, first, now[place]) is False
            ]
        chosen = [place for place in places if is_last or not unsteady[place]]
        by_base: dict[str | Interpreter, list[Assertion]] = {}
        for place in (place for place in chosen if _has_failed(versions.tests[place])):
            values = [Assertion(place, x.name) for x in _goldens(now[place])]
            for value in unsteady[place]:
                self._explain_unsteady(versions, value, now[place], again[place])
            self._explain_disagreement(versions, place, now[place], again[place])
            if steady := [value for value in values if value not in unsteady[place]]:
                self._add_to_its_base(versions, steady, now[place], by_base)
        for base, values in by_base.items():
            self._explain_with_base(versions, values, base)
        for place in chosen:
            self._explain_bits(versions, versions.tests[place], varies=bool(unsteady[place]))
        return [versions.tests[place] for place in places if place not in chosen]

    def _add(
        self, versions: Versions, value: Assertion, cause: Cause, evidence: str, **more: Any
    ) -> None:
        test = versions.tests[value.test]
        self.causes.moves.append(
            MovedValue(
                test=test.test,
                name=value.name,
                width=test.width,
                cause=cause,
                evidence=evidence,
                **more,
            )
        )

    def _note(self, text: str) -> None:
        if text not in self.causes.notes:
            self.causes.notes.append(text)

    def _explain_unsteady(
        self, versions: Versions, value: Assertion, now: Rerun, again: Rerun
    ) -> None:
        same = versions.are_same(value, now, again)
        if same is None:
            details = now.details or again.details or "it didn't get as far"
            self._add(versions, value, Cause.UNKNOWN, f"it couldn't run again: {details}")
        elif same:
            self._add(versions, value, Cause.VARIATION, "a new process computes other bits")
        else:
            self._add(versions, value, Cause.VARIATION, "two more runs gave two results")

    def _explain_disagreement(
        self, versions: Versions, place: int, now: Rerun, again: Rerun
    ) -> None:
        test = versions.tests[place]
        if test.disagreement is None:
            return
        expected, actual = (Assertion(place, name) for name in agreement_names(test.disagreement))
        shown = Assertion(place, f"assert_agrees #{test.disagreement}")
        same = [versions.are_same(value, now, again) for value in (expected, actual)]
        if None in same:
            self._add(versions, shown, Cause.UNKNOWN, f"it couldn't run again: {now.details}")
            return
        [found] = versions.judge(None, None, [(expected, actual)], has_torch=test.has_torch)
        if found.verdict is Verdict.CHANGED and not all(same):
            self._add(versions, shown, Cause.VARIATION, "two more runs gave two results")
            return
        tolerance = None
        if found.verdict in (Verdict.ROUNDING, Verdict.LESS_ACCURATE):
            tolerance = versions.tolerance(expected, actual)
        facts = {"verdict": found.verdict, "tolerance": tolerance}
        self._add(versions, shown, Cause.DISAGREEMENT, found.evidence, **facts)

    def _add_to_its_base(
        self,
        versions: Versions,
        values: list[Assertion],
        now: Rerun,
        by_base: dict[str | Interpreter, list[Assertion]],
    ) -> None:
        try:
            by_base.setdefault(self._base_of(versions.tests[values[0].test]), []).extend(values)
        except GitError as error:
            for value in values:
                self._explain_without_edit(versions, value, now, Cause.UNKNOWN, str(error))

    def _base_of(self, test: TestRun) -> str | Interpreter:
        """A commit, or another Python."""
        if base := self.python or (self.against and self.against.commit):
            return base
        manifest = Path(test.goldens[1], manifest_path(test.golden)).resolve()
        try:
            top = top_of(self.context.root)
        except GitError as error:
            raise GitError(f"naming an edit needs a git repository ({error})") from None
        commit = None
        with suppress(GitError):  # nothing is committed yet, or it lies outside
            commit = recording_commit(top, manifest)
        if commit is None:
            raise GitError("no commit has recorded its golden; name a base with --golden-against")
        if git(top, "--no-optional-locks", "status", "--porcelain", "--", str(manifest)):
            self._note(
                f"The golden of {test.test} has changed since its last commit, so edits from "
                "before it was recorded may be named too."
            )
        shallow = top / git(top, "rev-parse", "--git-path", "shallow")
        if shallow.exists() and commit in shallow.read_text():
            self._note(
                "This clone is shallow, so the golden may be older than its first commit. "
                "Run `git fetch --unshallow`."
            )
        return commit

    def _use_base(self, versions: Versions, tests: list[TestRun], base: str | Interpreter) -> str:
        """Returns its label."""
        if isinstance(base, Interpreter):
            versions.python = base
            return base.label
        checkout, folders = self.reruns.check_out(base), [Path(x.goldens[1]) for x in tests]
        checkout.follow_renames(tests)
        versions.base = checkout, checkout.diff(left_out=folders)
        return self.against.label if self.against else base[:8]

    def _explain_with_base(
        self, versions: Versions, values: list[Assertion], source: str | Interpreter
    ) -> None:
        places = sorted({value.test for value in values})
        [now] = versions.run([(None, "plain")], places)
        try:
            label = self._use_base(versions, [versions.tests[x] for x in places], source)
        except (GitError, BuildError) as error:
            for value in values:
                self._explain_without_edit(
                    versions, value, now[value.test], Cause.UNKNOWN, str(error)
                )
            return
        [old] = versions.run([(BASE, "plain")], places)
        has_data = versions.base and versions.base[0].add_ignored_data(process_start().time)
        [again] = versions.run([(BASE, "again")], places)
        if has_data and not all(versions.are_same(x, old[x.test], again[x.test]) for x in values):
            versions.forget_base()
            old, again = versions.run([(BASE, "plain"), (BASE, "again")], places)
        moved = []
        for value in values:
            base, own = old[value.test], now[value.test]
            if (same := versions.are_same(value, base, own)) is None:
                text = f"{label} doesn't compute it ({base.details or 'the assertion is new'})"
                self._explain_without_edit(versions, value, own, Cause.UNKNOWN, text)
            elif same:
                text = f"{label} computes the same bits here"
                self._explain_without_edit(versions, value, own, Cause.ENVIRONMENT, text)
            elif not versions.are_same(value, base, again[value.test]):
                text = f"{label} doesn't repeat its own bits"
                self._explain_without_edit(versions, value, own, Cause.UNKNOWN, text)
            else:
                moved.append(value)
                test = versions.tests[value.test].test
                if not self._check(versions, value, base)[1]:
                    self._note(f"{value.name!r} of {test} is beyond its tolerance at {label} too.")
        if moved:
            self._explain_edits(versions, moved, now, label)

    def _explain_edits(
        self, versions: Versions, values: list[Assertion], now: dict[int, Rerun], label: str
    ) -> None:
        search = search_for(versions, values)
        self._searches.append(search)
        try:
            search.run()
        finally:
            for value, found in search.judgements().items():
                within = self._check(versions, value, now[value.test])[1]
                facts = {"verdict": found.verdict, "move": found.move, "base": label}
                cause = Cause.LIBRARIES if self.python else Cause.CODE
                self._add(
                    versions, value, cause, found.evidence, is_within_tolerance=within, **facts
                )
            for note in search.notes(label):
                self._note(note)

    def _check(self, versions: Versions, value: Assertion, rerun: Rerun) -> tuple[bool, bool]:
        """Whether a rerun's value passes against its stored golden, and is within its tolerance."""
        test, capture = versions.tests[value.test], captures_of(rerun)[value.name]
        assert rerun.run is not None
        with suppress(GoldenError):
            if golden := stored_golden(self.context, test, capture):
                staged = staged_golden(self.context, rerun.run, capture)
                moved = guards.distance(capture, staged, golden, self.context.settings.defaults)
                look_up = golden.folder.environment
                records = records_for(golden.entry, test.case, capture.environment, look_up)
                within = all(found.tolerated for found in moved)
                return within and decide(capture, records) is not Decision.MOVED, within
        return True, True

    def _explain_without_edit(
        self, versions: Versions, value: Assertion, now: Rerun, cause: Cause, evidence: str
    ) -> None:
        """Unless it passes. If it passes at another width, then that is the cause."""
        test = versions.tests[value.test]
        check = next((check for check in test.checks if check.name == value.name), None)
        if check.passed if check else self._check(versions, value, now)[0]:
            return
        own = usual_width(captures_of(now)[value.name].environment)
        recorded = (width for check in test.checks for width in check.recorded_widths)
        if other := next((width for width in recorded if width != own), None):
            [rerun] = self.reruns.run([test], replace(versions.conditions, width=other))
            is_other = versions.are_same(value, now, rerun) is False
            if is_other and self._check(versions, value, rerun)[0]:
                self._add(
                    versions, value, Cause.WIDTH, f"it passes at width {other}, and {evidence}"
                )
                self._widths[test.test] = [
                    msgspec.structs.replace(rerun.run or test, width=other),
                    msgspec.structs.replace(test, width=own),
                ]
                return
        if cause is Cause.ENVIRONMENT and check and check.drift:
            fields = ", ".join(
                f"{name} {old or 'unset'} -> {new or 'unset'}" for name, old, new in check.drift
            )
            evidence += f", and the nearest record differs in {words.clipped(fields, 300)}"
        elif cause is Cause.ENVIRONMENT and check:
            evidence += ", so the cause is outside git, and no field of the environment shows it"
        self._add(versions, value, cause, evidence)

    def _explain_bits(self, versions: Versions, test: TestRun, *, varies: bool) -> None:
        """The operators and the line that make its bits differ between runs or widths."""
        causes = {move.cause for move in self.causes.moves if move.test == test.test}
        if causes and causes <= {Cause.CODE, Cause.LIBRARIES, Cause.DISAGREEMENT}:
            return
        runs = self._widths[test.test]
        bits = {(x.name, x.entry.reference_bits, x.bits) for run in runs for x in run.captures}
        varies |= len(bits) > len({name for name, *_ in bits})
        varies |= any(check.method == "repeat" for run in runs for check in run.checks)

        def run(instrument: Instrument, width: int | None, number: int) -> InstrumentResult:
            conditions = Conditions(
                may_fork=versions.conditions.may_fork,
                replica=number,
                width=width,
                instrument=instrument,
                slowdown=1000,
            )
            [rerun] = self.reruns.run([test], conditions)
            if not isinstance(rerun.observed, InstrumentResult):
                raise GoldenError(rerun.details)
            return rerun.observed

        widths = list(dict.fromkeys(each.width for each in runs))
        try:
            found = explain(run, widths, has_torch=test.has_torch, thorough=True, varies=varies)
        except GoldenError as error:
            found = Explanation(notes=[f"It couldn't run again: {error}"])
        if found.findings or found.notes or not causes:
            self.explanations[test.test] = found


def _has_failed(run: TestRun) -> bool:
    failed = any(not check.passed and check.method != "missing" for check in run.checks)
    return not run.passed and (failed or run.disagreement is not None)


def _goldens(rerun: Rerun) -> Sequence[StagedCapture]:
    return rerun.run.captures if rerun.run else ()
