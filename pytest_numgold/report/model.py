"""Sorts what a report says into the order in which a reader needs it, whatever its form."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pytest_numgold.compare.differences import Difference, Pattern, worst_first
from pytest_numgold.compare.findings import Explanation
from pytest_numgold.environment.fields import PACKAGE
from pytest_numgold.moved import MovedValues, Review
from pytest_numgold.report import words
from pytest_numgold.results import Accuracy, Change, Check, Notice, TestError, TestRun

# A group of failures gets these words for its pattern, or else the pattern's own value.
_CAUSES = {
    Pattern.FLIPPED_BITS: "single flipped bits",
    Pattern.NON_FINITE: "NaNs or infinities",
    Pattern.FACTOR: "a constant factor",
    Pattern.OFFSET: "a constant offset",
    Pattern.ORDER: "another order",
    Pattern.CONFINED: "an error in one place",
    Pattern.PHASES: "other phases",
    Pattern.ONE_LEVEL: "samples one level off",
}
# This matches a number, an address, or a list of them.
_NUMBERS = re.compile(r"(?:(?:0x[0-9a-f]+|[-+]?\d[\d.]*(?:e[-+]?\d+)?)[, ]*)+")


class RunEnding(NamedTuple):
    """Says how a run of pytest has ended."""

    tests: int  # that ran, counting each width
    collection_errors: Mapping[str, str]
    was_interrupted: bool
    stopped_early: bool
    has_failed: bool


class Report(NamedTuple):
    """Holds all that a report is made from."""

    title: str
    subtitle: str
    results: Sequence[TestRun] = ()
    changes: Sequence[Change] = ()
    refusals: Mapping[str, str] = {}
    moved: MovedValues | None = None  # of an explanation, a review or both
    is_strict: bool = False
    outcome: RunEnding | None = None

    @property
    def review(self) -> Review | None:
        return self.moved.review if self.moved else None

    @property
    def checks(self) -> list[Check]:
        return [check for result in self.results for check in result.checks]


def reported_runs(
    tests: Mapping[str, list[TestRun]],
    late: Sequence[tuple[str, Notice]],
    explained: Mapping[str, Explanation],
) -> list[TestRun]:
    """Return the runs with something to say, with what was found out after each one's end."""
    results = []
    notices = dict(late)
    for key, runs in tests.items():
        if key not in explained and key not in notices:
            results += runs
            continue
        first, *others = runs
        explanations = list(first.explanations)
        if key in explained:
            explanations.append(explained[key])
        own = list(first.notices)
        if key in notices:
            own.append(notices.pop(key))
        results += [replace(first, explanations=explanations, notices=own), *others]
    for key, notice in notices.items():
        results.append(TestRun(test=key, nodeid=key, width=None, passed=True, notices=[notice]))
    return [
        run
        for run in results
        if run.checks or run.accuracies or run.notices or run.explanations or run.has_failed
    ]


class EnvironmentChange(NamedTuple):
    """Says how one field differs from the recording, and for how many checks."""

    name: str
    old: str
    new: str
    is_version: bool
    checks: int


def environment_changes(checks: Sequence[Check]) -> list[EnvironmentChange]:
    """Return what differs from the nearest recorded environments, with the versions first."""
    counts = Counter(tuple(x) for check in checks for x in check.drift if x[0] != "width")
    changes = [
        EnvironmentChange(name.removesuffix(".version"), old, new, _is_version(name), count)
        for (name, old, new), count in counts.items()
    ]
    return sorted(changes, key=lambda change: (not change.is_version, change.name))


def _is_version(field: str) -> bool:
    return field.endswith(".version") or field.startswith(PACKAGE)


class Movement(NamedTuple):
    """Names the array of one check that used most of its tolerance."""

    test: str  # with its width
    array: str
    found: Difference
    passed: bool


def movements(results: Sequence[TestRun]) -> list[Movement]:
    """Return the movement of each check that has one, the largest first."""
    moved = []
    for result in results:
        for check in result.checks:
            found = check.closest
            if found and found.share:
                label = check.name + found.path
                moved.append(Movement(test_label(result), label, found, check.passed))
    return sorted(moved, key=lambda each: (-each.found.share, natural(each.test)))


def test_label(result: TestRun) -> str:
    return result.test if result.width is None else f"{result.test}[width={result.width}]"


def natural(text: str) -> list[tuple[str, int]]:
    """Return a key under which 9 sorts before 10."""
    return [(word, int(number or -1)) for word, number in re.findall(r"(\D*)(\d{0,30})", text)]


class Failure(NamedTuple):
    """Holds an assertion at the widths where it fails alike."""

    test: str
    cause: str
    checks: list[Check]  # the worst first
    widths: list[int | None]
    error: TestError | None = None  # of an assertion that has no golden
    accuracy: Accuracy | None = None  # if that is `assert_accurate`

    @property
    def severity(self) -> tuple[bool, float]:
        return _severity(self.checks[0]) if self.checks else (True, math.inf)

    @property
    def has_picture(self) -> bool:
        found = [x for check in self.checks for x in check.differences]
        if self.accuracy and self.accuracy.difference:
            found.append(self.accuracy.difference)
        return any(x.picture for x in found) or any(check.traced for check in self.checks)


def _severity(check: Check) -> tuple[bool, float]:
    return max((found.severity for found in check.failures), default=(True, math.inf))


def failures_of(results: Sequence[TestRun]) -> list[Failure]:
    """Group and sort the failed assertions of a run.

    Real changes come before rounding, and those of one cause stay together.
    """
    failures: dict[tuple[object, ...], Failure] = {}
    for result in (result for result in results if result.has_failed):
        checks = [check for check in result.checks if not check.passed]
        for error in (x for x in _errors_of(result) if x.is_mismatch):
            inaccurate = next((x for x in reversed(result.accuracies) if x.problem), None)
            failure = Failure(result.test, failure_of(result, error), [], [], error, inaccurate)
            failures.setdefault(failure[:2], failure).widths.append(result.width)
        for check in checks:
            cause = cause_of(check)
            # A bitwise check also lists the arrays that a tolerant one lets pass.
            beyond = (x.path for x in check.failures if not x.tolerated)
            key = (result.test, check.name, cause, *beyond)
            failure = failures.setdefault(key, Failure(result.test, cause, [], []))
            failure.checks.append(check)
            failure.widths.append(result.width)

    worst: dict[str, tuple[bool, float]] = {}
    for failure in failures.values():
        failure.checks.sort(key=_severity, reverse=True)
        worst[failure.cause] = max(failure.severity, worst.get(failure.cause, failure.severity))

    def urgency(failure: Failure) -> tuple[object, ...]:
        is_real, share = failure.severity
        return not is_real, -worst[failure.cause][1], failure.cause, -share, natural(failure.test)

    return sorted(failures.values(), key=urgency)


class Raised(NamedTuple):
    """Holds the error of one test, at the widths where it is the same."""

    test: str
    error: TestError
    widths: list[int | None]


class ErrorGroup(NamedTuple):
    """Holds the tests whose errors differ only in their numbers."""

    cause: str
    members: list[Raised]

    @property
    def label(self) -> str:
        tests = list(dict.fromkeys(member.test for member in self.members))
        return f"{len(tests):,} tests, such as {tests[0]}" if len(tests) > 1 else tests[0]

    @property
    def widths(self) -> list[int | None]:
        return [width for member in self.members for width in member.widths]


def error_groups(results: Sequence[TestRun]) -> list[ErrorGroup]:
    """Group the errors that aren't a failed check, the largest group first."""
    groups: dict[tuple[str, str], ErrorGroup] = {}
    members: dict[tuple[object, ...], Raised] = {}
    failed = (result for result in results if result.has_failed)
    for result in sorted(failed, key=lambda result: natural(result.test)):
        for error in (x for x in _errors_of(result) if not x.is_mismatch):
            key = (result.test, error.phase, error.place, error.message)
            if key not in members:
                members[key] = Raised(result.test, error, [])
                kind = error.phase, _NUMBERS.sub("#", error.message.strip().partition("\n")[0])
                group = groups.setdefault(kind, ErrorGroup(failure_of(result, error), []))
                group.members.append(members[key])
            members[key].widths.append(result.width)
    return sorted(groups.values(), key=lambda group: -len(group.members))


def _errors_of(result: TestRun) -> Sequence[TestError]:
    """Return the errors of a failed run that its failed checks don't describe."""
    if all(check.passed for check in result.checks):
        return result.errors or [TestError("the test didn't pass")]
    return [x for x in result.errors if x.phase != "call" and not x.is_mismatch]


def failure_of(result: TestRun, error: TestError | None = None) -> str:
    """Say in one line why a test failed, if none of its goldens did."""
    error = error or _errors_of(result)[0]
    if error.is_mismatch and result.accuracies and (last := result.accuracies[-1]).problem:
        return words.clipped(f"{last.label} {last.problem}", 100)
    phase = "" if error.phase == "call" else f"in {error.phase}, "
    return words.clipped(phase + error.message.strip().partition("\n")[0], 100)


def outcome_lines(report: Report) -> Iterator[str]:
    """Say what makes a run red, which comes before anything that passed."""
    outcome = report.outcome
    if not outcome:
        return
    failed = {x.nodeid for x in report.results if x.has_failed or x.golden in report.refusals}
    if failed:
        yield f"{len(failed):,} of {words.count(outcome.tests, 'test')} failed."
    for file, error in outcome.collection_errors.items():
        cause = words.clipped(error.removeprefix("E ").strip(), 300)
        yield f"{file or 'The tests'} couldn't be collected: {cause}"
    if outcome.was_interrupted and not outcome.collection_errors:
        yield "The run was interrupted, so the other tests didn't run."
    elif outcome.stopped_early:
        yield "The run stopped early, so the other tests didn't run."
    elif outcome.has_failed and not (failed or outcome.collection_errors or report.review):
        yield "The run failed. pytest's own output says why." if outcome.tests else "No test ran."


def cause_of(check: Check) -> str:
    """Name the cause of a failed check in a few words."""
    if check.move:
        return "its golden has another id"
    if check.method in ("missing", "repeat"):
        return "no golden" if check.method == "missing" else "varies from run to run"
    return cause_in(check.failures)


def cause_in(differences: Sequence[Difference]) -> str:
    """Name the cause of some differences without numbers, so that like changes get like words."""
    if any(found.problem for found in differences):
        return "other shapes, dtypes or keys"
    differences = worst_first(differences)
    beyond = [found for found in differences if not found.tolerated]
    candidates = beyond or differences
    if candidates and (cause := candidates[0].cause):
        return _CAUSES.get(cause, cause.value)
    return "other values" if beyond else "other bits"
