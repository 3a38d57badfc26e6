"""Writes the file of `--golden-report`."""

from pathlib import Path

from pytest_numgold.git import revision_label
from pytest_numgold.moved import Review
from pytest_numgold.report.json import json_report
from pytest_numgold.report.markdown import markdown_report
from pytest_numgold.report.model import Report
from pytest_numgold.results import TestRun


def write_report(path: Path, report: Report) -> None:
    """Write a report in the form that the path's suffix names."""
    if path.suffix.lower() == ".json":
        content = json_report(report)
    elif path.suffix.lower() == ".md":
        content = f"{markdown_report(report)}\n".encode(errors="backslashreplace")
    else:
        from pytest_numgold.report.html import html_report

        content = html_report(report)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def subtitle(root: Path, results: list[TestRun], review: Review | None) -> str:
    """Say which versions a run has compared."""
    head = revision_label(root)
    bases = (x.against.base for result in results for x in result.checks if x.against)
    base = next(bases, None)
    tree = f"The working tree of {root.name}" + (f" at {head}" if head else "")
    if review:
        return f"{tree}, against {review.base}."
    return f"{tree}, against its stored goldens{f' and {base}' if base else ''}."
