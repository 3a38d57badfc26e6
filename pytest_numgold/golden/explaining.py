"""Failing with an explanation, which also goes into the running test's report."""

from collections.abc import Callable
from typing import NoReturn

from pytest_numgold.compare.findings import Explanation
from pytest_numgold.explain.watching import Watch
from pytest_numgold.golden import running
from pytest_numgold.report.findings import explanation_lines
from pytest_numgold.runtime.determinism import generators_kept

__tracebackhide__ = True


def fail_explained(explain: Callable[[], Explanation], *lines: str) -> NoReturn:
    explanation = Explanation()
    try:
        if not Watch.is_active:
            with generators_kept():
                explanation = explain()
    except Exception as error:  # noqa: BLE001
        explanation.notes.append(f"The search for the cause stopped at {error!r}.")
    if not explanation.findings and not explanation.notes:
        explanation.notes.append("No operator or line of the project differed when it ran again.")
    if running.current:
        running.current.explanations.append(explanation)
    raise AssertionError("\n".join([*lines, *explanation_lines(explanation)]))
