"""Demanding the bits that a base revision computes on this machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from pytest_numgold.compare.records import Against, Check, GoldenRevision, Reason, Verdict
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment.fields import Environment
from pytest_numgold.environment.matching import drift
from pytest_numgold.errors import GoldenError
from pytest_numgold.golden.observation import Capture
from pytest_numgold.store.folder import Golden
from pytest_numgold.values.encoding import digest

__tracebackhide__ = True


class BaseValue(NamedTuple):
    digests: dict[str, str]  # empty where its bits aren't expected to repeat
    environment: Environment
    golden: GoldenRevision | None  # as the base has it
    arrays: Golden | None  # a report has none


class BaseRun(NamedTuple):
    """One run of a test at the base."""

    values: dict[str, BaseValue]
    problem: str | None = None  # why it may lack some


class Baseline(NamedTuple):
    """Of one test at one width."""

    label: str
    # The first run is at hand. Each further one, if there are any, takes another process.
    runs: Callable[[], Iterator[BaseRun]]


def check_against(
    baseline: Baseline, asserted: Capture, golden: Golden, check: Check, comparison: Comparison
) -> None:
    """Amend a check that its stored golden has passed."""
    runs = baseline.runs()
    first = next(runs)
    base = first.values.get(asserted.name)
    if skipped := _reason_to_skip(asserted, golden.entry.stamp, first):
        check.against = Against(baseline.label, skipped, first.problem)
        return
    assert base is not None
    if base.arrays is None:
        asserted = asserted.as_recorded(golden.entry)
        _refuse_other_environment(baseline.label, base.environment, check.environment)
    digests = {path: digest(leaf) for path, leaf in asserted.leaves.items()}
    verdict, base = _settle(digests, base, (run.values.get(asserted.name) for run in runs))
    check.method, check.reason = "bitwise", Reason.BASE
    check.against, check.drift = Against(baseline.label, verdict), []
    check.passed, check.known_bits = verdict is Verdict.SAME, False
    if not check.passed:
        check.drift = drift(base.environment, check.environment)
        check.reference_is_own = base.arrays is not None
        same = {path for path in digests if digests[path] == base.digests.get(path)}
        references = (base.arrays or golden).references
        check.differences = comparison.run(asserted.stored_form, references, same=same)


def _reason_to_skip(asserted: Capture, stamp: GoldenRevision, run: BaseRun) -> Verdict | None:
    base = run.values.get(asserted.name)
    if asserted.varies or (base and not base.digests):
        return Verdict.VARIES
    if base is None:
        return Verdict.CANT_RUN if run.problem else Verdict.NEW
    if stamp.accepted != (base.golden and base.golden.accepted):
        return Verdict.ACCEPTED
    if base.golden and stamp.was_recorded_since(base.golden):
        return Verdict.RERECORDED
    return None


def _settle(
    digests: dict[str, str], base: BaseValue, reruns: Iterator[BaseValue | None]
) -> tuple[Verdict, BaseValue]:
    """The code is to blame only once the base has repeated itself."""
    verdict = Verdict.MOVED
    while base.digests != digests:
        if not (again := next(reruns, None)):
            return verdict, base
        if again.digests == base.digests:
            return Verdict.MOVED, base
        verdict, base = Verdict.UNREPEATABLE, again
    return Verdict.SAME, base


def _refuse_other_environment(label: str, base: Environment, here: Environment) -> None:
    if changes := drift(base, here):
        raise GoldenError(other_environment_text(label, changes))


def other_environment_text(label: str, changes: list[tuple[str, str, str]]) -> str:
    fields = ", ".join(f"{name} {old or 'unset'} -> {new or 'unset'}" for name, old, new in changes)
    return (
        f"{label} was made in another environment ({fields}), so its bits say nothing about the "
        "code. Make it again on this machine, with the same libraries and widths."
    )
