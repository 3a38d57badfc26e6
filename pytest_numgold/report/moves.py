"""This words what an explanation or a review found: the edits, worst first, and then the rest."""

import math
from collections.abc import Iterator

from pytest_numgold.moved import Cause, MovedValue, MovedValues, NamedEdit, Verdict
from pytest_numgold.report import inputs, review, words
from pytest_numgold.report.evidence import example_text
from pytest_numgold.report.explanations import VARIATION_CURES

# These limits keep one edit, and each list, within a screen. A JSON report has everything.
_MOST_DIFF_LINES = 12
_LONGEST_DIFF_LINE = 200
_MOST_PLACES = 3
_MOST_LISTED = 5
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
    Cause.VARIATION: f"look at the operator or the line that varies. {VARIATION_CURES}",
}

# These are edits that were judged together.
Group = list[NamedEdit]


def move_lines(found: MovedValues, *, strict: bool) -> Iterator[str]:
    """Yield the lines for the terminal."""
    paragraphs = [[review.headline(found.review)]] if found.review else []
    edits = [[edit_heading(x), *(f"  {line}" for line in group_lines(x))] for x in found.groups]
    serious = sum(group[0].verdict is not Verdict.ROUNDING for group in found.groups)
    paragraphs += edits[:serious]
    if found.review:
        paragraphs += inputs.paragraphs(found.review, are_near=True)
        paragraphs += inputs.paragraphs(found.review, are_near=False)
    paragraphs += edits[serious:]
    if unnamed := unnamed_moves(found):
        listed = (f"  {move_line(move)}" for move in unnamed[:_MOST_LISTED])
        count = words.count(len(unnamed), "value")
        paragraphs.append([f"{count} moved, and no cause was found for them:", *listed])
    explained = explained_moves(found)
    closing = [f"{move_label(move)}: {move_text(move)}" for move in explained[:_MOST_VALUES]]
    if rest := explained[_MOST_VALUES:]:
        closing.append(f"and {words.count(len(rest), 'more value')}, which --golden-report lists")
    if found.review:
        paragraphs.append(list(review.other_edit_lines(found.review)))
    paragraphs.append([*closing, *remarks(found), *conclusion(found, strict=strict)])
    if found.review:
        paragraphs.append(review.trailer_lines(found.review, strict=strict))
    for number, paragraph in enumerate(filter(None, paragraphs)):
        if number:
            yield ""
        yield from paragraph


def early_edit_lines(groups: list[Group]) -> Iterator[str]:
    """Yield the edits that move values, while a review still looks at the others."""
    if groups:
        yield f"found {words.count(len(groups), 'cause')} of the moves:"
    yield from (f"  {edit_heading(group)}" for group in groups[:_MOST_VALUES])
    if rest := groups[_MOST_VALUES:]:
        yield f"  and {len(rest):,} more"


def _places(group: Group) -> list[str]:
    """Return one place for each definition, with all its hunks."""
    compiled = []
    spans: dict[tuple[str, str | None], list[str]] = {}
    for edit in group:
        if edit.files:
            compiled.append(f"{', '.join(edit.files)} (compiled)")
        else:
            spans.setdefault((edit.file, edit.definition), []).append(words.span(edit.lines))
    return compiled + [
        f"{file}:{','.join(lines)}" + (f" in {definition}" if definition else "")
        for (file, definition), lines in spans.items()
    ]


def edit_heading(group: Group) -> str:
    edit, places = group[0], _places(group)
    if rest := places[_MOST_PLACES:]:
        places[_MOST_PLACES:] = [f"{len(rest)} more"]
    text = f"{verdict_text(edit)}: {' and '.join(places)}"
    if len(places) > 1:
        text += ", which only count together"
    if edit.library:
        text += f", which uses {edit.library}"
    return f"{text}, {extent_text(edit)}" if edit.values else text


def verdict_text(judged: NamedEdit | MovedValue) -> str:
    assert judged.verdict is not None
    return judged.verdict.value + (", and accepted" if judged.is_accepted else "")


def extent_text(edit: NamedEdit) -> str:
    """Say how many values an edit moves, and how far."""
    values = words.count(sum(edit.values.values()), "value")
    text = f"{values} in {words.count(len(edit.tests), 'test')}"
    if edit.move and math.isfinite(edit.move):
        text += f", by up to {edit.move:.1e} of a value's size"
    if len(edit.values) > 1:
        counts = (f"{edit.values[x]:,} {x.value}" for x in Verdict if x in edit.values)
        text += f" ({', '.join(counts)})"
    return text


def diff_lines(group: Group) -> Iterator[str]:
    for commit in dict.fromkeys(edit.commit for edit in group if not edit.library):
        yield f"commit {commit}" if commit else "not committed"
    for edit in group[:_MOST_PLACES]:
        yield from (words.clipped(x, _LONGEST_DIFF_LINE) for x in edit.diff[:_MOST_DIFF_LINES])
        if rest := edit.diff[_MOST_DIFF_LINES:]:
            yield f"and {words.count(len(rest), 'more line')}"
    if others := group[_MOST_PLACES:]:
        yield f"and {words.count(len(others), 'more place')}, which a .json report lists"


def group_lines(group: Group) -> Iterator[str]:
    yield from diff_lines(group)
    others = len(group[0].tests) - 1
    yield group[0].evidence + (f" (and {words.count(others, 'more test')})" if others else "")
    for move in group[0].examples[:1]:
        if move.old is not None:
            yield f"for example, {example_text(move)}"


def unnamed_moves(found: MovedValues) -> list[MovedValue]:
    return [move for move in found.moves if move.is_reviewed and not move.groups]


def explained_moves(found: MovedValues) -> list[MovedValue]:
    return [move for move in found.moves if not move.is_reviewed]


def move_label(move: MovedValue) -> str:
    width = f"[width={move.width}]" if move.width else ""
    return f"{move.test}{width} {move.name!r}"


def move_line(move: MovedValue) -> str:
    example = f"; {example_text(move)}" if move.old is not None else ""
    return f"{verdict_text(move)}: {move_label(move)}: {move.evidence}{example}"


def move_text(move: MovedValue) -> str:
    since = f" since {move.base}" if move.cause in (Cause.CODE, Cause.LIBRARIES) else ""
    verdict = f" ({move.verdict.value})" if move.verdict else ""
    passes = f". It passes with {move.tolerance}" if move.tolerance else ""
    return f"{_CAUSES[move.cause]}{since}{verdict}: {move.evidence}{passes}"


def remarks(found: MovedValues) -> Iterator[str]:
    """Yield what the comparison doesn't vouch for."""
    if found.review:
        yield from inputs.remarks(found.review)
        yield from review.left_out_lines(found.review)
    yield from found.notes


def conclusion(found: MovedValues, *, strict: bool) -> Iterator[str]:
    """Yield what to do about the failures that were explained, and how the review ended."""
    yield from _advice(found)
    if found.review:
        yield from review.ending_lines(found.review, strict=strict)


def _advice(found: MovedValues) -> Iterator[str]:
    explained = explained_moves(found)
    by_code = [move for move in explained if move.cause is Cause.CODE]
    if any(move.verdict is not Verdict.ROUNDING for move in by_code):
        groups = {group for move in by_code for group in move.groups}
        serious = [
            x for x in found.edits if x.group in groups and x.verdict is not Verdict.ROUNDING
        ]
        where = f"at {_places(serious)[0]}" if serious else "at what has changed"
        yield f"Next: look {where}. If it is meant, record the result with --regen-goldens."
    elif by_code and all(move.is_within_tolerance for move in by_code):
        yield "Next: the edits only change the rounding, so accept the bits with --accept-goldens."
    elif by_code:
        yield (
            "Next: the edits only change the rounding, but by more than the tolerance allows. "
            "Record the result with --regen-goldens."
        )
    for cause, advice in _ADVICE.items():
        if any(move.cause is cause for move in explained):
            yield f"Next: {advice}"
