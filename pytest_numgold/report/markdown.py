"""Renders a run, or the changes to goldens, as a comment for a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_numgold.moved import MovedValues, Review, Verdict
from pytest_numgold.report import accuracy, inputs, moves, review, words
from pytest_numgold.report.changes import change_details, change_label, change_totals, groups_of
from pytest_numgold.report.evidence import example_text
from pytest_numgold.report.model import (
    Report,
    environment_changes,
    error_groups,
    failures_of,
    movements,
    outcome_lines,
)
from pytest_numgold.report.notices import notices_by_test
from pytest_numgold.report.summary import reason_lines, total_lines
from pytest_numgold.results import Change

# GitHub takes 65,536 characters in a comment.
_MOST_CHARACTERS = 60_000
# No one table or cell may use up that room.
_MOST_ROWS = 20
_LONGEST_CELL = 400
_MOST_NOTES = 50

_HEADINGS = {
    Verdict.CHANGED: "Changed results",
    Verdict.LESS_ACCURATE: "Less accurate results",
    Verdict.UNDECIDED: "Results that may have changed",
    Verdict.ROUNDING: "Results that differ only by rounding",
}


def markdown_report(report: Report) -> str:
    blocks = []
    size = 0
    for block in filter(None, _blocks(report)):
        size += len(block) + 2
        if size > _MOST_CHARACTERS:
            blocks.append("The rest is left out, to fit a comment. The HTML report has all of it.")
            break
        blocks.append(block)
    return "\n\n".join(blocks)


def _blocks(report: Report) -> Iterator[str]:
    """Yield the paragraphs and tables, the most important first. Some may be empty."""
    checks = report.checks
    changes = report.changes
    if changes:
        yield f"**{report.title}: {change_totals(changes)}.** {_text(report.subtitle)}"
    else:
        yield f"**{report.title}.** {_text(report.subtitle)}"
    yield from (f"**{_text(line)}**" for line in list(outcome_lines(report))[:_MOST_ROWS])
    if report.moved and report.review:
        yield from _move_blocks(report.moved, strict=report.is_strict)
    yield _table(
        ["Changed since the recording", "Recorded", "Now"],
        ([_text(x or "unset") for x in change[:3]] for change in environment_changes(checks)),
    )
    yield "\n".join(
        f"- {_text(x.strip())}"
        for x in [*total_lines(report.results), *reason_lines(checks)][:_MOST_ROWS]
    )
    failures = []
    for failure in failures_of(report.results):
        if failure.checks:
            failures.append([_text(failure.test), _text(failure.checks[0].name), failure.cause])
        else:
            failures.append([_text(failure.test), "", _text(failure.cause)])
    failures += [[_text(test), "not recorded", _text(x)] for test, x in report.refusals.items()]
    yield _table(["Failed", "Golden", "Cause"], failures)
    errors = ((group, group.members[0].error.place) for group in error_groups(report.results))
    yield _table(
        ["Failed otherwise", "Where", "Error"],
        ([_text(x.label), _text(place) if place else "", _text(x.cause)] for x, place in errors),
    )
    if report.moved and not report.review:
        yield from _move_blocks(report.moved, strict=report.is_strict)
    dtypes, ratios = accuracy.table_of(report.results)
    yield _table(
        ["Error over the reference's", "Shape", *dtypes],
        ([_text(x), _text(shape), *map(accuracy.cell_text, row)] for x, shape, row in ratios),
    )
    notices = notices_by_test(report.results)
    yield _table(["Test", "Notice"], ([_text(test), _text(x.text)] for test, x in notices))
    yield _table(
        ["Moved most", "Array", "Error over magnitude", "Tolerance used"],
        (
            [
                _text(x.test),
                _text(x.array),
                f"{x.found.relative_error:.1e}",
                words.share(x.found.share),
            ]
            for x in movements(report.results)
        ),
    )
    for group in groups_of(changes):
        yield f"**{group.heading}**"
        rows = map(_change_row, group.examples())
        yield _table(["Test", "Golden", "Change", "Size", "Details"], rows, len(group.changes))


def _move_blocks(found: MovedValues, *, strict: bool) -> Iterator[str]:
    """Yield what moved. The edits come last, since they may not all fit."""
    if found.review:
        yield _text(review.headline(found.review))
    yield from (f"**{_text(line)}**" for line in moves.conclusion(found, strict=strict))
    if found.review:
        yield _fenced(review.trailer_lines(found.review, strict=strict))
        yield from _release_notes(found)
        yield from _other_inputs(found.review)
        yield _bullets(review.other_edit_lines(found.review))
    yield _bullets(moves.remarks(found))
    rows = ([_text(moves.move_line(move))] for move in moves.unnamed_moves(found))
    yield _table(["Moved, and no cause was found"], rows)
    explained = moves.explained_moves(found)
    rows = ([_text(moves.move_label(x)), _text(moves.move_text(x))] for x in explained)
    yield _table(["Value", "Why it failed"], rows)
    for group in found.groups:
        yield f"**Edit** {_text(moves.edit_heading(group))}"
        yield _fenced(list(moves.group_lines(group)), "diff")


def _release_notes(found: MovedValues) -> Iterator[str]:
    """Yield a list of the edits for each verdict, which says what the project's users see."""
    for verdict, heading in _HEADINGS.items():
        groups = [group for group in found.groups if group[0].verdict is verdict]
        if not groups:
            continue
        notes = [f"- {_release_note(group)}" for group in groups[:_MOST_NOTES]]
        if rest := groups[_MOST_NOTES:]:
            notes.append(f"- And {len(rest):,} more.")
        yield "\n".join([f"### {heading}", "", *notes])


def _release_note(group: moves.Group) -> str:
    edit = group[0]
    text = f"{_text(edit.definition)} in " if edit.definition else ""
    text += _text(edit.file) + (" (accepted)" if edit.is_accepted else "")
    if edit.commit:
        text += f", by {_text(edit.commit)}"
    if not edit.values:
        return f"{text}. It wasn't compared."
    text += f". It moves {moves.extent_text(edit)}."
    if (move := edit.examples[0]).old is not None:
        text += f" In {_text(move.name)} of {_text(move.test)}, {_text(example_text(move))}."
    return text


def _other_inputs(review: Review) -> Iterator[str]:
    if review.other_inputs:
        yield "### Results for inputs that no test has"
    for found in review.other_inputs[:_MOST_NOTES]:
        yield f"{_text(inputs.heading(found))}: {_text(inputs.difference_text(found))}"
        yield _fenced(inputs.test_lines(found), "python")


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"{'  ' * line.startswith(' ')}- {_text(line.strip())}" for line in lines)


def _fenced(lines: Sequence[str], language: str = "") -> str:
    text = "\n".join(lines)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text}\n{fence}" if lines else ""


def _change_row(change: Change) -> list[str]:
    details = "<br>".join(map(_text, list(change_details(change))[:6]))
    size = words.size(change.nbytes)
    return [_text(change_label(change)), _text(change.name), change.action, size, details]


def _table(heads: list[str], rows: Iterable[Sequence[str]], total: int = 0) -> str:
    """Write the first rows of a table, and count the rest of `total`."""
    listed = list(rows)
    if not listed:
        return ""
    shown = listed[:_MOST_ROWS]
    lines = [f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *shown)]
    rest = max(total, len(listed)) - len(shown)
    return "\n".join(lines) + (f"\n\nAnd {rest:,} more." if rest else "")


def _text(text: str) -> str:
    """Write text as a code span, in which no markup, link or mention comes alive."""
    text = words.clipped(text, _LONGEST_CELL)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    line = " ".join(text.splitlines()).replace("|", r"\|")
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"
