"""`--golden-against`: what a base computes for the tests that have run, and what follows from it.

The base runs once those tests have ended and their fixtures are gone. So it shares no port, lock,
mock or timeout with them.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace as replace_fields
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pytest_numgold.check import baseline
from pytest_numgold.check.baseline import BaseValue
from pytest_numgold.check.context import Context
from pytest_numgold.compare.findings import Line
from pytest_numgold.environment.matching import drift, lasting_fields
from pytest_numgold.errors import BuildError, GitError, GoldenError, UsageError
from pytest_numgold.git import base_label, merge_base, top_of
from pytest_numgold.report import words
from pytest_numgold.report.failure import failure_text, headline
from pytest_numgold.report.json import read_report
from pytest_numgold.rerun.cache import BaseCache, Values
from pytest_numgold.rerun.protocol import Rerun, Status
from pytest_numgold.rerun.reruns import Conditions, Reruns
from pytest_numgold.results import Against, BaseVerdict, Notice, TestRun, Topic
from pytest_numgold.runtime.start import process_start
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder, Golden
from pytest_numgold.store.layout import GoldensFolder
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.owners import Owner
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.versions.interpreter import Interpreter

REPORT_FORM = (
    "Next: build the base, run its tests with --golden-report base.json, and then check this "
    "revision on the same machine with --golden-against base.json."
)
_UNREACHED = "it didn't reach the assertion"
_MISMATCHES = (BaseVerdict.MOVED, BaseVerdict.UNREPEATABLE)


class Mismatch(NamedTuple):
    """Why a test fails after all, or what its failure should now say."""

    text: str
    line: Line | None
    replaces: str | None = None  # the first line of the message that it had


class Comparisons:
    """Of one test run with the runs of its base."""

    def __init__(self, run: TestRun) -> None:
        self.run, self.checks = run, {check.name: check for check in run.checks}
        self.captures = {x.name: x for x in run.captures if x.entry.layout is None}
        self.bases: dict[str, list[BaseValue]] = {name: [] for name in self.captures}
        self.arrays: dict[str, Golden] = {}  # the base's
        self.refusal: str | None = None
        self.staleness: str | None = None

    def add(self, values: Mapping[str, BaseValue]) -> None:
        for name, runs in self.bases.items():
            runs.append(values.get(name, BaseValue()))

    def verdict(self, name: str) -> BaseVerdict:
        if self.staleness:
            return BaseVerdict.STALE
        digests, golden = self.captures[name].digests, self.checks[name].golden
        return baseline.verdict_of(digests, golden, self.bases[name])

    @property
    def is_settled(self) -> bool:
        settled = (baseline.is_settled(self.verdict(name), x) for name, x in self.bases.items())
        return self.refusal is not None or all(settled)

    @property
    def is_clean(self) -> bool:
        """Whether it found neither a mismatch nor a gap."""
        bad = (*_MISMATCHES, BaseVerdict.CANT_RUN)
        return self.refusal is None and all(self.verdict(name) not in bad for name in self.bases)


class Base:
    """A revision, another Python or a report."""

    label: str
    python: Interpreter | None = None

    def __init__(self, context: Context) -> None:
        self.context = context

    def compare(self, runs: Sequence[TestRun]) -> Iterator[tuple[TestRun, list[Mismatch]]]:
        """Updates the checks and notices of each run."""
        tests = [Comparisons(run) for run in runs if not run.is_xfail]
        tests = [test for test in tests if test.captures]
        self._compute(tests)
        for test in tests:
            if test.refusal:
                yield test.run, [Mismatch(test.refusal, None)]
                continue
            mismatches = [self._conclude(test, name) for name in test.captures]
            test.run.checks = list(test.checks.values())
            yield test.run, list(filter(None, mismatches))

    def _compute(self, tests: list[Comparisons]) -> None:
        raise NotImplementedError

    def _conclude(self, test: Comparisons, name: str) -> Mismatch | None:
        run, before, capture = test.run, test.checks[name], test.captures[name]
        verdict, bases = test.verdict(name), test.bases[name]
        against = Against(self.label, verdict, is_python=self.python is not None)
        if verdict is BaseVerdict.SAME:
            check = baseline.with_same_bits(before, against)
        elif verdict in _MISMATCHES:
            base = next(x for x in reversed(bases) if x.digests)
            arrays = staged_golden(self.context, run, capture), test.arrays[name]
            settings = self.context.settings
            check = baseline.with_other_bits(before, against, capture, base, arrays, settings)
        elif verdict in (BaseVerdict.CANT_RUN, BaseVerdict.STALE):
            problem = test.staleness or bases[-1].problem or ""
            check = replace(before, against=replace(against, problem=problem))
            text = f"it wasn't compared with {self.label}: {problem.splitlines()[-1]}"
            if (notice := Notice(Topic.BASE, text)) not in run.notices:
                run.notices = [*run.notices, notice]
        else:
            check = replace(before, against=against)
        test.checks[name] = check
        if check.method != "tolerance":
            run.tolerance_notices.pop(name, None)
        if check.passed or verdict not in (BaseVerdict.SAME, *_MISMATCHES):
            return None
        replaces = None if before.passed else headline(before)
        return Mismatch(failure_text(check), capture.line, replaces)


class RunningBase(Base):
    """One whose tests run now."""

    def __init__(self, context: Context, reruns: Callable[[], Reruns]) -> None:
        super().__init__(context)
        if context.owner.rank is not None:
            raise UsageError(f"--golden-against can't start a rank's base. {REPORT_FORM}")
        self._reruns = reruns

    def _run(self, tests: list[Comparisons], conditions: Conditions) -> None:
        """The tests of each xdist worker get a process of their own."""
        by_worker: dict[str, list[Comparisons]] = {}
        for test in tests:
            by_worker.setdefault(test.run.worker, []).append(test)
        batches = [([test.run for test in own], conditions) for own in by_worker.values()]
        answers = self._reruns().run_all(batches)
        for own, reruns in zip(by_worker.values(), answers, strict=True):
            for test, rerun in zip(own, reruns, strict=True):
                test.add(self._values(test, rerun))

    def _settle(self, tests: list[Comparisons], conditions: Conditions) -> None:
        """Other bits may come from what earlier tests left behind."""
        while unsettled := [test for test in tests if not test.is_settled]:
            self._run(unsettled, replace_fields(conditions, after_earlier_tests=True))

    def _values(self, test: Comparisons, rerun: Rerun) -> dict[str, BaseValue]:
        raise NotImplementedError


class FromPython(RunningBase):
    def __init__(self, context: Context, python: Interpreter, reruns: Callable[[], Reruns]) -> None:
        super().__init__(context, reruns)
        self.python, self.label = python, python.label

    def _compute(self, tests: list[Comparisons]) -> None:
        invocation, conditions = self._reruns().invocation, Conditions(python=self.python)
        invocation.say(f"running {words.count(len(tests), 'test')} with {self.label}")
        self._run(tests, conditions)
        self._settle(tests, conditions)

    def _values(self, test: Comparisons, rerun: Rerun) -> dict[str, BaseValue]:
        captures, values = {x.name: x for x in rerun.run.captures} if rerun.run else {}, {}
        for name in test.captures:
            value = BaseValue(golden=test.checks[name].golden)
            if rerun.run and (capture := captures.get(name)):
                test.arrays[name] = staged_golden(self.context, rerun.run, capture)
                values[name] = replace(
                    value, digests=capture.digests, environment=capture.environment
                )
            else:
                values[name] = replace(value, problem=rerun.details or _UNREACHED)
        return values


class FromRevision(RunningBase):
    def __init__(self, context: Context, revision: str, reruns: Callable[[], Reruns]) -> None:
        super().__init__(context, reruns)
        try:
            self.top = top_of(context.root)
        except GitError as error:
            raise UsageError(
                f"--golden-against {revision} needs a git repository ({error}). {REPORT_FORM}"
            ) from None
        self.commit = merge_base(self.top, revision, "--golden-against")
        self.label = base_label(revision, self.commit)

    def _compute(self, tests: list[Comparisons]) -> None:
        reruns = self._reruns()
        if reruns.ledger.staleness:
            for test in tests:
                test.staleness = reruns.ledger.staleness
            return
        selected = sorted(run.nodeid for run in reruns.ledger.in_order())
        environment = sorted(lasting_fields(self.context.environment(set())).items())
        # They say which tests were renamed.
        goldens = sorted(x.golden.reference for y in tests for x in y.checks.values() if x.golden)
        facts = (
            self.commit,
            sys.executable,
            self.context.settings.build,
            environment,
            selected,
            goldens,
        )
        folder = reruns.invocation.cache("numgold-base")
        cache = folder and BaseCache(folder, reruns.invocation, *facts)
        if not tests or (cache and _is_enough(cache.read(), tests)):
            return
        try:
            self._checkout = checkout = reruns.check_out(self.commit)
        except (GitError, BuildError) as error:
            for test in tests:
                test.refusal = self._refusal(str(error))
            return
        reruns.invocation.say(f"running {words.count(len(tests), 'test')} at {self.label}")
        checkout.follow_renames([test.run for test in tests])
        conditions = Conditions(checkout=checkout)
        self._run(tests, conditions)
        if not all(test.is_settled for test in tests):
            checkout.add_ignored_data(older_than=process_start().time)
        self._settle(tests, conditions)
        if cache and all(test.is_clean for test in tests):
            cache.write({test.run.nodeid: _for_cache(test) for test in tests}, checkout.inputs)

    def _values(self, test: Comparisons, rerun: Rerun) -> dict[str, BaseValue]:
        if rerun.status is Status.WRONG_CODE:
            test.refusal = f"{self._refusal(rerun.details)}\n{REPORT_FORM}"
        run, there, checkout = test.run, rerun.run, self._checkout
        key = checkout.old_keys.get((run.goldens[1], run.golden, run.case), run.golden)
        key, case = (there.golden, there.case) if there else (key, run.case)
        folder = checkout.place_of(run.goldens[1])
        is_in_git, manifest = folder.is_relative_to(checkout.folder) and folder.is_dir(), None
        with suppress(GoldenError, OSError):
            manifest = Folder(Files(folder)).manifest_of(key) if is_in_git else None
        owner = Owner(Path(run.goldens[0]), Path(run.goldens[1]))
        captures, values = {x.name: x for x in there.captures} if there else {}, {}
        for name in test.captures:
            entry = owner.find(name, manifest) if manifest else None
            golden = entry.revision(case) if entry else None
            if there and (capture := captures.get(name)):
                test.arrays[name] = staged_golden(self.context, there, capture)
                values[name] = BaseValue(
                    digests=capture.digests, environment=capture.environment, golden=golden
                )
            elif entry and (not entry.cases or case in entry.cases):
                problem = rerun.details or _UNREACHED
                values[name] = BaseValue(golden=golden, problem=problem)
            elif not is_in_git and rerun.status not in (Status.PASSED, Status.ABSENT):
                values[name] = BaseValue(problem=rerun.details)
        return values

    def _refusal(self, cause: str) -> str:
        return f"--golden-against can't run the code of {self.label}: {cause}"


class FromReport(Base):
    """A report holds digests but no arrays, so errors are measured against the stored golden."""

    def __init__(self, context: Context, path: Path) -> None:
        super().__init__(context)
        self.label = path.name
        try:
            self._tests = read_report(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(
                f"--golden-against can't read {path} as a --golden-report: {error}"
            ) from None
        runs = (run for widths in self._tests.values() for run in widths.values())
        if not (any_check := next((check for run in runs for check in run.checks), None)):
            raise UsageError(f"--golden-against: {path} holds no golden check")
        if changes := drift(any_check.environment, lasting_fields(context.environment(set()))):
            raise UsageError(baseline.other_environment_text(self.label, changes))

    def _compute(self, tests: list[Comparisons]) -> None:
        keys = {test.run.test for test in tests}
        self._unclaimed: dict[tuple[str, str], set[str]] = {}
        for key, widths in self._tests.items():
            checks = (x for run in widths.values() for x in run.checks if key not in keys)
            for check in checks:
                reference = check.golden.reference if check.golden else ""
                self._unclaimed.setdefault((check.name, reference), set()).add(key)
        for test in tests:
            test.add(self._values(test))
            for name, [base] in test.bases.items():
                verdict, changes = (
                    test.verdict(name),
                    drift(base.environment, test.checks[name].environment),
                )
                if changes and verdict in (BaseVerdict.SAME, BaseVerdict.MOVED):
                    test.refusal = baseline.other_environment_text(self.label, changes)
                elif verdict is BaseVerdict.MOVED:
                    test.arrays[name] = stored_golden(
                        self.context, test.run, test.captures[name]
                    ) or staged_golden(self.context, test.run, test.captures[name])

    def _old_key(self, test: Comparisons) -> str:
        """Of the test in the report that has this one's golden, as after `numgold mv`."""
        check = test.checks[next(iter(test.captures))]
        keys = self._unclaimed.get((check.name, check.golden.reference), ()) if check.golden else ()
        alike = [x for x in keys if x.partition("[")[2] == test.run.test.partition("[")[2]]
        return alike[0] if len(alike) == 1 else ""

    def _values(self, test: Comparisons) -> dict[str, BaseValue]:
        widths = self._tests.get(test.run.test) or self._tests.get(self._old_key(test), {})
        # One at another width gets as far as the comparison of environments, which refuses it.
        if not (run := widths.get(test.run.width) or next(iter(widths.values()), None)):
            return {}
        lacking = BaseValue(problem=None if run.passed else "it failed in the report")
        return dict.fromkeys(test.captures, lacking) | {
            x.name: BaseValue(digests=x.digests, environment=x.environment, golden=x.golden)
            for x in run.checks
        }


def stored_golden(context: Context, run: TestRun, capture: StagedCapture) -> Golden | None:
    context = context.at(GoldensFolder(*map(Path, run.goldens)))
    manifest = context.folder.manifest_of(run.golden)
    if not (entry := manifest and context.owner.find(capture.name, manifest)):
        return None
    return Golden(
        entry.without(capture.ignore), context.folder, manifest_path(run.golden), run.case
    )


def staged_golden(context: Context, run: TestRun, capture: StagedCapture) -> Golden:
    assert context.staging is not None
    return Golden(capture.entry, Folder(context.staging), manifest_path(run.golden))


def _is_enough(cached: Values, tests: list[Comparisons]) -> bool:
    """Takes the cached values, unless any of them would fail a test."""
    trials = [Comparisons(test.run) for test in tests]
    for trial in trials:
        values = cached.get(trial.run.nodeid, {})
        trial.add(values)
        if not (values.keys() >= trial.captures.keys() and trial.is_clean):
            return False
    for test, trial in zip(tests, trials, strict=True):
        test.bases = trial.bases
    return True


def _for_cache(test: Comparisons) -> dict[str, BaseValue]:
    values = {}
    for name, runs in test.bases.items():
        same = [run for run in runs if run.digests == test.captures[name].digests]
        values[name] = replace((same or runs)[-1], environment={})
    return values
