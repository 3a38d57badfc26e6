"""This words what an explanation or a review found: the edits, worst first, and then the rest."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from pytest_numgold.moved import Cause, MovedValue, MovedValues, NamedEdit, Review, Verdict
from pytest_numgold.report import words
from pytest_numgold.report.evidence import stale_text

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
    Cause.VARIATION: (
        "seed its random numbers, as deterministic() does. If the variation is harmless, pass "
        "bitwise=False and a tolerance that covers it."
    ),
}

# These are edits that were judged together.
Group = list[NamedEdit]


def move_lines(found: MovedValues, *, strict: bool) -> Iterator[str]:
    """Yield the lines for the terminal."""
    paragraphs = [[headline(found.review)]] if found.review else []
    for group in edit_groups(found):
        paragraphs.append([edit_heading(group), *(f"  {line}" for line in group_lines(group))])
    if unnamed := unnamed_moves(found):
        listed = (f"  {move_line(move)}" for move in unnamed[:_MOST_LISTED])
        count = words.count(len(unnamed), "value")
        paragraphs.append([f"{count} moved, and no cause was found for them:", *listed])
    explained = explained_moves(found)
    closing = [f"{move_label(move)}: {move_text(move)}" for move in explained[:_MOST_VALUES]]
    if rest := explained[_MOST_VALUES:]:
        closing.append(f"and {words.count(len(rest), 'more value')}, which --golden-report lists")
    paragraphs.append([*closing, *remarks(found), *conclusion(found, strict=strict)])
    for number, paragraph in enumerate(filter(None, paragraphs)):
        if number:
            yield ""
        yield from paragraph


def headline(review: Review) -> str:
    counts = [(review.same, "same bits")]
    counts += [(review.verdicts.get(verdict, 0), verdict.value) for verdict in reversed(Verdict)]
    counts += [
        (review.unrepeatable, "doesn't repeat" if review.unrepeatable == 1 else "don't repeat")
    ]
    total = f"{words.count(sum(number for number, _ in counts), 'value')} against {review.base}"
    listed = ", ".join(f"{number:,} {text}" for number, text in counts if number)
    return f"{total}: {listed}" if listed else total


def edit_groups(found: MovedValues) -> list[Group]:
    return [list(edits) for _, edits in groupby(found.edits, key=lambda edit: edit.group)]


def _places(group: Group) -> list[str]:
    """Return one place for each definition, with all its hunks."""
    compiled = []
    spans: dict[tuple[str, str | None], list[str]] = {}
    for edit in group:
        if edit.files:
            compiled.append(f"{', '.join(edit.files)} (compiled)")
        else:
            span = "-".join(map(str, dict.fromkeys(edit.lines)))
            spans.setdefault((edit.file, edit.definition), []).append(span)
    return compiled + [
        f"{file}:{','.join(lines)}" + (f" in {definition}" if definition else "")
        for (file, definition), lines in spans.items()
    ]


def edit_heading(group: Group) -> str:
    edit, places = group[0], _places(group)
    if rest := places[_MOST_PLACES:]:
        places[_MOST_PLACES:] = [f"{len(rest)} more"]
    text = f"{edit.verdict.value}: {' and '.join(places)}"
    if len(places) > 1:
        text += ", which only count together"
    if edit.library:
        text += f", which uses {edit.library}"
    values = words.count(sum(edit.values.values()), "value")
    text += f", {values} in {words.count(len(edit.tests), 'test')}"
    if edit.move and math.isfinite(edit.move):
        text += f", by up to {edit.move:.1e}"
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


def moves_of(found: MovedValues, group: Group) -> list[MovedValue]:
    return [move for move in found.moves if group[0].group in move.groups]


def unnamed_moves(found: MovedValues) -> list[MovedValue]:
    return [move for move in found.moves if move.is_reviewed and not move.groups]


def explained_moves(found: MovedValues) -> list[MovedValue]:
    return [move for move in found.moves if not move.is_reviewed]


def move_label(move: MovedValue) -> str:
    width = f"[width={move.width}]" if move.width else ""
    return f"{move.test}{width} {move.name!r}"


def move_line(move: MovedValue) -> str:
    return f"{move.verdict and move.verdict.value}: {move_label(move)}: {move.evidence}"


def move_text(move: MovedValue) -> str:
    since = f" since {move.base}" if move.cause in (Cause.CODE, Cause.LIBRARIES) else ""
    verdict = f" ({move.verdict.value})" if move.verdict else ""
    passes = f". It passes with {move.tolerance}" if move.tolerance else ""
    return f"{_CAUSES[move.cause]}{since}{verdict}: {move.evidence}{passes}"


def remarks(found: MovedValues) -> Iterator[str]:
    """Yield what the comparison doesn't vouch for."""
    if found.review:
        yield from _quiet_edits(found, found.review)
        yield from _left_out(found.review)
    yield from found.notes


def _quiet_edits(found: MovedValues, review: Review) -> Iterator[str]:
    if review.quiet_edits:
        has_gaps = review.cant_run or review.on_one_side or review.unrepeatable
        where = " in what was compared" if has_gaps or unnamed_moves(found) else ""
        other = "other edit" if found.edits else "edit"
        yield f"{words.count(review.quiet_edits, other)} moved nothing{where}."
    if places := review.unexecuted_edits:
        yield f"No test runs {words.count(len(places), 'edit')}: {_listed(places, _MOST_VALUES)}"


def _left_out(review: Review) -> Iterator[str]:
    if review.cant_run:
        tests = words.count(sum(map(len, review.cant_run.values())), "test")
        yield f"{tests} can't run to the end at {review.base}, so the rest wasn't compared:"
        yield from _by_tests(review.cant_run)
    if review.on_one_side:
        values = words.count(review.on_one_side, "value")
        yield f"Left out {values} that the two versions don't both compute."
    if review.partly_unrepeatable:
        values = words.count(review.partly_unrepeatable, "value")
        yield f"Left out the parts that don't repeat of {values}, and compared the rest."
    if review.unreadable:
        types = [f"{name} ({number:,})" for name, number in review.unreadable.items()]
        yield f"Skipped what can't be read, or not without computing it: {_listed(types)}"
    if review.left_out:
        yield "Left out of some tests:"
        yield from _by_tests(review.left_out)


def conclusion(found: MovedValues, *, strict: bool) -> Iterator[str]:
    """Yield what to do about the failures that were explained, and how the review ended."""
    yield from _advice(found)
    review = found.review
    if review is None:
        return
    if review.staleness:
        ending = "That fails the review." if strict else "Only golden_strict = false lets it pass."
        yield f"{stale_text(review.staleness)} {ending}"
    if not review.has_compared:
        yield "The review failed, because it compared nothing."
    elif not review.is_complete:
        yield "The review failed, because it didn't finish."
    elif review.has_failed(strict=strict) and review.verdicts:
        yield "The review failed. Look at what it lists first, and check that the move is meant."
    elif Verdict.UNDECIDED in review.verdicts:
        yield "Look at what is undecided. Only golden_strict = false lets it pass."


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


def _by_tests(tests: dict[str, list[str]]) -> Iterator[str]:
    ranked = sorted(tests.items(), key=lambda item: (-len(item[1]), min(item[1])))
    for text, own in ranked[:_MOST_LISTED]:
        yield f"  {_listed(sorted(own), 1)}: {text}"
    if rest := ranked[_MOST_LISTED:]:
        yield f"  and {sum(len(own) for _, own in rest):,} more, which a .json report lists"


def _listed(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if items[most:] else "")
