"""A run, or the changes to goldens, as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jinja2

from pytest_numgold.compare.records import Change, TestResult
from pytest_numgold.report import charts, summary, words
from pytest_numgold.report.differences import array_lines, point_name
from pytest_numgold.report.failure import headline
from pytest_numgold.report.notices import notices_by_test

# Beyond this many, failures and changes keep their text but lose their charts.
_MOST_CHARTED = 100


class Cell(NamedTuple):
    state: str
    text: str
    share: float | None = None


def html_report(
    results: Sequence[TestResult], changes: Sequence[Change], refusals: Mapping[str, str]
) -> bytes:
    widths = sorted({result.width for result in results}, key=lambda width: width or 0)
    grid: dict[str, dict[int | None, Cell]] = {}
    # Under `--dist each` a test has several results at one width; a failure must win the cell.
    for result in sorted(results, key=lambda result: not result.passed):
        grid.setdefault(result.test, {})[result.width] = _cell(result)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pytest_numgold", "report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.globals.update(
        array_lines=array_lines,
        charts=charts,
        headline=headline,
        most_charted=_MOST_CHARTED,
        point_name=point_name,
        summary=summary,
        words=words,
    )
    page = templates.get_template("page.html").render(
        totals=summary.total_lines(results),
        failures=[(x, check) for x in results for check in x.checks if not check.passed],
        refusals=refusals.items(),
        notices=notices_by_test(results),
        changes=sorted(
            (x for x in changes if x.action != "unchanged"), key=lambda x: not x.differences
        ),
        widths=widths,
        grid=sorted(grid.items(), key=lambda row: (_urgency(row[1]), row[0])),
    )
    return page.encode(errors="xmlcharrefreplace")


def _cell(result: TestResult) -> Cell:
    shares = [found.share for check in result.checks if (found := check.closest)]
    methods = " + ".join(sorted({check.method for check in result.checks})) or "nothing checked"
    state = "failed" if not result.passed else "tolerance" if "tolerance" in methods else "passed"
    text = methods if result.passed else f"failed: {methods}"
    if not result.passed and all(check.passed for check in result.checks):
        text = "the test didn't pass"
    return Cell(state, text, max(shares, default=None))


def _urgency(row: dict[int | None, Cell]) -> tuple[bool, float]:
    cells = row.values()
    return all(x.state != "failed" for x in cells), -max(x.share or 0 for x in cells)
