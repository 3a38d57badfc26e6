"""`--golden-report`."""

from collections.abc import Mapping
from pathlib import Path

from pytest_numgold.git import revision_label
from pytest_numgold.report.json import json_report
from pytest_numgold.report.markdown import markdown_report
from pytest_numgold.report.model import Report
from pytest_numgold.results import Causes, Change, TestRun


def write_report(
    path: Path,
    root: Path,
    results: list[TestRun],
    changes: list[Change] | None,
    refusals: Mapping[str, str],
    causes: Causes | None,
) -> None:
    """Only a recording has `changes`."""
    report = Report(
        title="Golden check" if changes is None else "Golden recording",
        subtitle=_revisions(results, root),
        results=results,
        changes=changes or [],
        refusals=refusals,
        causes=causes,
    )
    if path.suffix.lower() == ".json":
        content = json_report(report)
    elif path.suffix.lower() == ".md":
        content = f"{markdown_report(report)}\n".encode(errors="backslashreplace")
    else:
        from pytest_numgold.report.html import html_report

        content = html_report(report)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _revisions(results: list[TestRun], root: Path) -> str:
    head = revision_label(root)
    bases = (x.against.base for result in results for x in result.checks if x.against)
    base = next(bases, None)
    tree = f"The working tree of {root.name}" + (f" at {head}" if head else "")
    return f"{tree}, against its stored goldens{f' and {base}' if base else ''}."
