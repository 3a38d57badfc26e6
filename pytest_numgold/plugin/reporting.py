"""`--golden-report`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_numgold.compare.findings import Explanation
from pytest_numgold.compare.records import TestResult
from pytest_numgold.git import revision_label
from pytest_numgold.golden.context import Context
from pytest_numgold.golden.gaps import LATE_THREAD
from pytest_numgold.golden.strays import Origin
from pytest_numgold.plugin.outcome import Outcome
from pytest_numgold.report.model import Report

if TYPE_CHECKING:
    from pytest_numgold.plugin.committing import Commits


def results_of(
    tests: dict[str, list[Outcome]], late: list[Origin], explained: Mapping[str, Explanation]
) -> list[TestResult]:
    """`late` are the tests whose threads asserted after they had ended."""
    results = []
    for key, runs in tests.items():
        for run in runs:
            found = [*run.explanations]
            found += [explained[key]] if key in explained and run is runs[0] else []
            if run.checks or run.notices or found:
                results.append(
                    TestResult(key, run.width, run.passed, run.checks, [*run.notices], found)
                )
    by_key = {result.test: result for result in results}
    for key in dict(late):
        if key not in by_key:
            results.append(by_key.setdefault(key, TestResult(key, None, True, [], [])))
        by_key[key].notices.append(LATE_THREAD)
    return results


def write_report(
    path: Path, results: list[TestResult], commits: Commits | None, context: Context
) -> None:
    changes, refusals = (commits.changes, commits.refusals) if commits else ([], {})
    title = "Golden recording" if commits else "Golden check"
    report = Report(title, _revisions(results, context.root), results, changes, refusals)
    if path.suffix.lower() == ".json":
        from pytest_numgold.report.json import json_report

        content = json_report(report)
    elif path.suffix.lower() == ".md":
        from pytest_numgold.report.markdown import markdown_report

        content = f"{markdown_report(report)}\n".encode(errors="backslashreplace")
    else:
        from pytest_numgold.report.html import html_report

        content = html_report(report)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _revisions(results: list[TestResult], root: Path) -> str:
    head = revision_label(root)
    bases = (x.against.base for result in results for x in result.checks if x.against)
    base = next(bases, None)
    tree = f"The working tree of {root.name}" + (f" at {head}" if head else "")
    return f"{tree}, against its stored goldens{f' and {base}' if base else ''}."
