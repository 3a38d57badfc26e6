"""`--golden-explain`. The tests run again in other processes, so no outcome or golden changes."""

from pytest_numgold.compare.findings import Explanation
from pytest_numgold.errors import GoldenError
from pytest_numgold.explain.instruments import Instrument, InstrumentResult
from pytest_numgold.explain.search import explain
from pytest_numgold.rerun.reruns import Conditions, Reruns
from pytest_numgold.results import TestRun


def explain_tests(reruns: Reruns) -> dict[str, Explanation]:
    """By each test's key."""
    found = {}
    for key, runs in reruns.ledger.by_test().items():
        if not runs[0].skipped:
            found[key] = _explain_test(reruns, runs)
    reruns.finish()
    return found


def _explain_test(reruns: Reruns, runs: list[TestRun]) -> Explanation:
    def run(instrument: Instrument, width: int | None, number: int) -> InstrumentResult:
        conditions = Conditions(replica=number, width=width, instrument=instrument, slowdown=1000)
        [rerun] = reruns.run([max(runs, key=lambda run: run.seconds)], conditions)
        if not isinstance(rerun.observed, InstrumentResult):
            raise GoldenError(rerun.details)
        return rerun.observed

    try:
        return explain(run, runs[0].selected_widths, has_torch=runs[0].has_torch, thorough=True)
    except GoldenError as error:
        return Explanation(notes=[f"It couldn't run again: {error}"])
