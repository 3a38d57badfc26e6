"""Renders a run, or the changes to goldens, as one self-contained HTML page."""

from collections import Counter
from typing import NamedTuple

import jinja2

from pytest_numgold.compare.differences import worst_first
from pytest_numgold.compare.findings import Explanation
from pytest_numgold.compare.pairing import point_to_blame
from pytest_numgold.report import (
    accuracy,
    changes,
    charts,
    explanations,
    failure,
    inputs,
    model,
    moves,
    review,
    summary,
    words,
)
from pytest_numgold.report.differences import array_lines, point_name
from pytest_numgold.report.evidence import example_text
from pytest_numgold.report.model import Report, natural, test_label
from pytest_numgold.report.notices import notices_by_test
from pytest_numgold.results import TestRun

# Beyond this many, failures and changes keep their text but lose their charts.
_MOST_CHARTED = 100
# The page lists this many of the passing checks that came closest to their limit.
_CLOSEST = 10


class Cell(NamedTuple):
    """Shows the result of one test at one width, in the grid of all tests."""

    state: str
    text: str
    share: float
    test_id: str


class Link(NamedTuple):
    """A link leads to another place on the page."""

    target: str
    text: str


def html_report(report: Report) -> bytes:
    results = report.results
    checks = report.checks
    grid: dict[str, dict[int | None, Cell]] = {}
    # Under `--dist each` a test has several results at one width; a failure must win the cell.
    for result in sorted(results, key=lambda result: result.has_failed):
        grid.setdefault(result.test, {})[result.width] = _cell(result)
    failures = model.failures_of(results)
    groups = changes.groups_of(report.changes)
    errors = model.error_groups(results)
    explained = [(test_label(x), x.test, each) for x in results for each in x.explanations]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pytest_numgold", "report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.globals.update(
        accuracy=accuracy,
        array_lines=array_lines,
        inputs=inputs,
        moves=moves,
        review=review,
        example_text=example_text,
        changes=changes,
        charts=charts,
        failure=failure,
        explanations=explanations,
        most_charted=_MOST_CHARTED,
        point_name=point_name,
        words=words,
        divergence=point_to_blame,
        worst_first=worst_first,
    )
    page = templates.get_template("page.html").render(
        report=report,
        outcome=list(model.outcome_lines(report)),
        totals=summary.total_lines(results),
        drift=model.environment_changes(checks),
        failures=failures,
        causes=Counter(each.cause for each in failures),
        reasons=list(summary.reason_lines(checks)),
        closest=[x for x in model.movements(results) if x.passed][:_CLOSEST],
        notices=notices_by_test(results),
        explained=explained,
        findings=_findings(report, explained),
        errors=errors,
        real_failures=sum(each.severity[0] for each in failures),
        charted=[n for n, each in enumerate(failures, 1) if each.has_picture][:_MOST_CHARTED],
        groups=groups,
        widths=sorted({result.width for result in results}, key=lambda width: width or 0),
        grid=sorted(grid.items(), key=lambda row: (_urgency(row[1]), natural(row[0]))),
    )
    return page.encode(errors="xmlcharrefreplace")


def _findings(
    report: Report, explained: list[tuple[str, str, Explanation]]
) -> dict[str, list[Link]]:
    """Return the links to what `--golden-explain` has found, by test."""
    links: dict[str, list[Link]] = {}
    for number, move in enumerate(moves.explained_moves(report.moved) if report.moved else [], 1):
        link = Link(f"finding-{number}", f"{move.name!r}: {moves.move_text(move)}")
        links.setdefault(move.test, []).append(link)
    for number, (_, test, explanation) in enumerate(explained, 1):
        if explanation.findings or explanation.notes:
            link = Link(f"bits-{number}", "what changed its bits")
            links.setdefault(test, []).append(link)
    return links


def _cell(result: TestRun) -> Cell:
    closest = filter(None, (check.closest for check in result.checks))
    share = max((found.share for found in closest), default=0.0)
    methods = {check.method for check in result.checks}
    failed = next((check for check in result.checks if not check.passed), None)
    if result.has_failed:
        state = "failed"
        text = f"failed: {model.cause_of(failed) if failed else model.failure_of(result)}"
    elif not result.passed:
        state = "tolerance"
        text = "xfail" if result.is_xfail else "skipped"
    elif "tolerance" in methods:
        reasons = dict.fromkeys(
            summary.reason_of(x).partition(";")[0] for x in result.checks if x.method == "tolerance"
        )
        state = "tolerance"
        text = f"passed: tolerance {words.share(share)}, as {'; '.join(reasons)}"
    else:
        state = "passed"
        kinds = [*sorted(methods), *["accurate"] * bool(result.accuracies)]
        text = f"passed: {' + '.join(kinds) or 'no golden'}"
    return Cell(state, text, share, test_label(result))


def _urgency(row: dict[int | None, Cell]) -> tuple[bool, float]:
    """Return a key that sorts the rows with a failure first, and then by how far they moved."""
    has_failed = any(cell.state == "failed" for cell in row.values())
    return not has_failed, -max(cell.share for cell in row.values())
