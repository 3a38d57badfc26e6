"""A recording looks for why some tests' bits vary, and tries deterministic mode on them."""

from collections.abc import Sequence
from contextlib import suppress

from pytest_numgold.calibration.probed import VariationCause
from pytest_numgold.compare.findings import Fault, Finding
from pytest_numgold.divergence.instruments import Instrument, InstrumentResult, Replaying
from pytest_numgold.divergence.search import explain, located
from pytest_numgold.errors import GoldenError
from pytest_numgold.noise.probes import Probe, Trial
from pytest_numgold.report import words
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.runs import Request, Runs
from pytest_numgold.rerun.versions import WORKING_TREE

# A race may give the same bits twice.
_DETERMINISTIC_RUNS = [Trial(Probe.DETERMINISTIC, number) for number in range(3)]
# The search for a line takes two processes for each test. `--golden-explain` makes it for all.
_MOST_TRACED = 3


def find_causes(runs: Runs, varying: Sequence[int]) -> dict[str, VariationCause]:
    """Return what is known of each test that didn't repeat its bits, by its key."""
    by_key = {
        runs.tests[test].test: test
        for test in reversed(varying)
        if not all(value.may_vary for value in runs.session(test).values.values())
    }
    if not (tests := sorted(by_key.values())):
        return {}
    runs.say(f"looking for why the bits of {words.count(len(tests), 'test')} vary")
    findings = _operators(runs, [test for test in tests if runs.tests[test].has_torch])
    for test in [test for test in tests if not findings.get(test)][:_MOST_TRACED]:
        findings[test] = _line(runs, test)
    runs.run(Request(WORKING_TREE, test, x) for test in tests for x in _DETERMINISTIC_RUNS)
    return {x: VariationCause(findings.get(y, ()), _is_cured(runs, y)) for x, y in by_key.items()}


def _operators(runs: Runs, tests: Sequence[int]) -> dict[int, list[Finding]]:
    if not tests:
        return {}
    [seen] = runs.observe([WORKING_TREE], tests, Replaying([], thorough=False))
    return {
        test: [located(x) for x in result.findings if x.fault is Fault.RUN]
        for test, result in seen.items()
        if result
    }


def _line(runs: Runs, test: int) -> list[Finding]:
    def run_under(instrument: Instrument, width: int | None, number: int) -> InstrumentResult:
        [seen] = runs.observe([WORKING_TREE], [test], instrument)
        if not isinstance(result := seen[test], InstrumentResult):
            raise GoldenError("it couldn't run again")
        return result

    with suppress(GoldenError):
        return explain(run_under, [runs.tests[test].width], has_torch=False).findings
    return []


def _is_cured(runs: Runs, test: int) -> bool:
    first, *others = runs.run(Request(WORKING_TREE, test, x) for x in _DETERMINISTIC_RUNS).values()
    return first.status is Status.PASSED and all(
        (other.status, other.signature) == (first.status, first.signature) for other in others
    )
