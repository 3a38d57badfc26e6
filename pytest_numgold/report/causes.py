"""What an explanation says of failed values and of the edits that moved them, worst first."""

from collections.abc import Iterator
from itertools import groupby

from pytest_numgold.report import words
from pytest_numgold.results import Cause, Causes, MovedValue, NamedEdit, Verdict

_MOST_DIFF_LINES = 12
_MOST_PLACES = 3
_MOST_VALUES = 20
_CAUSES = {
    Cause.CODE: "the code moved it",
    Cause.LIBRARIES: "other libraries moved it",
    Cause.ENVIRONMENT: "the environment moved it",
    Cause.WIDTH: "the thread width moved it",
    Cause.VARIATION: "it varies from run to run",
    Cause.DISAGREEMENT: "its two values disagree",
    Cause.UNKNOWN: "the cause is unknown",
}
_ADVICE = {
    Cause.ENVIRONMENT: (
        "if the change of environment is harmless, measure the tolerance with --calibrate-goldens "
        "where the test passes, or record it here with --regen-goldens."
    ),
    Cause.LIBRARIES: (
        "read that library's release notes. If the move is harmless, record the result with "
        "--regen-goldens."
    ),
    Cause.WIDTH: "look at the operator or the line that depends on the width.",
    Cause.VARIATION: (
        "seed its random numbers, as deterministic() does. If the variation is harmless, pass "
        "bitwise=False and a tolerance that covers it."
    ),
}


def cause_lines(causes: Causes) -> Iterator[str]:
    for group in edit_groups(causes):
        yield group_heading(group)
        yield from (f"  {line}" for line in group_lines(group))
    for move in causes.moves[:_MOST_VALUES]:
        yield f"{move_label(move)}: {move_text(move)}"
    if rest := causes.moves[_MOST_VALUES:]:
        yield f"and {words.count(len(rest), 'more value')}, which --golden-report lists"
    yield from causes.notes
    yield from advice_lines(causes)


def edit_groups(causes: Causes) -> list[list[NamedEdit]]:
    return [list(edits) for _, edits in groupby(causes.edits, key=lambda edit: edit.group)]


def _places(group: list[NamedEdit]) -> list[str]:
    """One for each definition, with all its hunks."""
    spans: dict[tuple[str, str | None], list[str]] = {}
    compiled = [f"the compiled sources {', '.join(x.files)}" for x in group if x.files]
    for edit in (x for x in group if not x.files):
        span = "-".join(map(str, dict.fromkeys(edit.lines)))
        spans.setdefault((edit.file, edit.definition), []).append(span)
    return compiled + [
        f"{file}:{','.join(lines)}" + (f" in {definition}" if definition else "")
        for (file, definition), lines in spans.items()
    ]


def group_heading(group: list[NamedEdit]) -> str:
    places = _places(group)
    if rest := places[_MOST_PLACES:]:
        places[_MOST_PLACES:] = [f"{len(rest)} more"]
    together = ", which only count together" if places[1:] else ""
    library = f", which uses {group[0].library}" if group[0].library else ""
    return f"{group[0].verdict.value}: {' and '.join(places)}{together}{library}"


def diff_lines(group: list[NamedEdit]) -> Iterator[str]:
    for commit in dict.fromkeys(edit.commit for edit in group if not edit.library):
        yield f"commit {commit}" if commit else "not committed"
    for edit in group[:_MOST_PLACES]:
        yield from (words.clipped(line, 200) for line in edit.diff[:_MOST_DIFF_LINES])
        if rest := edit.diff[_MOST_DIFF_LINES:]:
            yield f"and {words.count(len(rest), 'more line')}"
    if others := group[_MOST_PLACES:]:
        yield f"and {words.count(len(others), 'more place')}, which a .json report lists"


def group_lines(group: list[NamedEdit]) -> Iterator[str]:
    yield from diff_lines(group)
    others = len(group[0].tests) - 1
    yield group[0].evidence + (f" (and {words.count(others, 'more test')})" if others else "")


def move_label(move: MovedValue) -> str:
    width = f"[width={move.width}]" if move.width else ""
    return f"{move.test}{width} {move.name!r}"


def move_text(move: MovedValue) -> str:
    since = f" since {move.base}" if move.cause in (Cause.CODE, Cause.LIBRARIES) else ""
    verdict = f" ({move.verdict.value})" if move.verdict else ""
    passes = f". It passes with {move.tolerance}" if move.tolerance else ""
    return f"{_CAUSES[move.cause]}{since}{verdict}: {move.evidence}{passes}"


def advice_lines(causes: Causes) -> Iterator[str]:
    by_code = [move for move in causes.moves if move.cause is Cause.CODE]
    if any(move.verdict is not Verdict.ROUNDING for move in by_code):
        serious = [x for x in causes.edits if x.verdict is not Verdict.ROUNDING]
        where = f"at {_places(serious)[0]}" if serious else "at what has changed"
        yield f"Next: look {where}. If it is meant, record the result with --regen-goldens."
    elif by_code and all(move.is_within_tolerance for move in by_code):
        yield "Next: the edits only change the rounding, so accept the bits with --accept-goldens."
    elif by_code:
        yield (
            "Next: the edits only change the rounding, but by more than the tolerance allows. "
            "Record the result with --regen-goldens --calibrate-goldens."
        )
    for cause, advice in _ADVICE.items():
        if any(move.cause is cause for move in causes.moves):
            yield f"Next: {advice}"
