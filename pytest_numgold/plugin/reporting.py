"""`--golden-report`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pytest_numgold.compare.records import TestResult
from pytest_numgold.plugin.outcome import Outcome

if TYPE_CHECKING:
    from pytest_numgold.plugin.committing import Commits


def results_of(tests: dict[str, list[Outcome]]) -> list[TestResult]:
    runs = (run for each in tests.values() for run in each if run.checks)
    return [TestResult(run.key, run.width, run.passed, run.checks) for run in runs]


def write_report(path: Path, tests: dict[str, list[Outcome]], commits: Commits | None) -> None:
    changes, refusals = (commits.changes, commits.refusals) if commits else ([], {})
    if path.suffix.lower() == ".json":
        from pytest_numgold.report.jsonreport import json_report

        content = json_report(results_of(tests), changes, refusals)
    else:
        from pytest_numgold.report.page import html_report

        content = html_report(results_of(tests), changes, refusals)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
