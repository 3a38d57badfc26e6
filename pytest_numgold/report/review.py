"""What a review says: its totals, the edits worst first, and all that it couldn't compare."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_numgold.report import words
from pytest_numgold.report.causes import edit_groups, group_heading, group_lines, move_label
from pytest_numgold.results import MovedValue, NamedEdit, Review, Verdict

_MOST_LISTED = 5
_MOST_PLACES = 20


def review_lines(review: Review, *, strict: bool) -> Iterator[str]:
    yield headline(review)
    for group in edit_groups(review):
        yield ""
        yield edit_heading(group)
        yield from (f"  {line}" for line in group_lines(group))
    if unnamed := unnamed_moves(review):
        yield ""
        yield f"{words.count(len(unnamed), 'value')} moved, and no cause was found for them:"
        yield from (f"  {move_line(move)}" for move in unnamed[:_MOST_LISTED])
    if closing := [*remarks(review), *conclusion(review, strict=strict)]:
        yield from ["", *closing]


def headline(review: Review) -> str:
    verdicts = Counter(move.verdict for move in review.moves)
    counts = [
        (review.same, "same bits"),
        *((verdicts[verdict], verdict.value) for verdict in reversed(Verdict)),
        (review.unrepeatable, "doesn't repeat" if review.unrepeatable == 1 else "don't repeat"),
    ]
    total = f"{words.count(sum(number for number, _ in counts), 'value')} against {review.base}"
    listed = ", ".join(f"{number:,} {text}" for number, text in counts if number)
    return f"{total}: {listed}" if listed else total


def edit_heading(group: list[NamedEdit]) -> str:
    edit = group[0]
    values, tests = sum(edit.values.values()), len(edit.tests)
    text = f"{group_heading(group)}, {words.count(values, 'value')} in {words.count(tests, 'test')}"
    if edit.move and math.isfinite(edit.move):
        text += f", by up to {edit.move:.1e}"
    if len(edit.values) > 1:
        text += (
            f" ({', '.join(f'{edit.values[x]:,} {x.value}' for x in Verdict if x in edit.values)})"
        )
    return text


def moves_of(review: Review, group: list[NamedEdit]) -> list[MovedValue]:
    return [move for move in review.moves if group[0].group in move.groups]


def unnamed_moves(review: Review) -> list[MovedValue]:
    return [move for move in review.moves if not move.groups]


def move_line(move: MovedValue) -> str:
    return f"{move.verdict and move.verdict.value}: {move_label(move)}: {move.evidence}"


def remarks(review: Review) -> Iterator[str]:
    """What a quiet review doesn't vouch for."""
    if review.quiet_edits:
        has_gaps = review.cant_run or review.on_one_side or review.unrepeatable
        where = " in what was compared" if has_gaps or unnamed_moves(review) else ""
        other = "other edit" if review.edits else "edit"
        yield f"{words.count(review.quiet_edits, other)} moved nothing{where}."
    if places := review.unexecuted_edits:
        yield f"No test runs {words.count(len(places), 'edit')}: {_listed(places, _MOST_PLACES)}"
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
    yield from review.notes


def conclusion(review: Review, *, strict: bool) -> Iterator[str]:
    if review.staleness:
        advice = "" if strict else " With --golden-strict, this fails the run."
        yield f"The tests didn't run the present source: {review.staleness}.{advice}"
    if not (review.same or review.moves):
        yield "The review failed, because it compared nothing."
    elif review.has_failed(strict=strict) and review.is_complete and review.moves:
        yield "The review failed. Look at what it lists first, and check that the move is meant."
    elif not review.is_complete:
        yield "The review failed, because it didn't finish."
    elif any(move.verdict is Verdict.UNDECIDED for move in review.moves):
        yield "Look at what is undecided. With --golden-strict, it fails the run."


def _by_tests(tests: dict[str, list[str]]) -> Iterator[str]:
    ranked = sorted(tests.items(), key=lambda item: (-len(item[1]), min(item[1])))
    for text, own in ranked[:_MOST_LISTED]:
        yield f"  {_listed(sorted(own), 1)}: {text}"
    if rest := ranked[_MOST_LISTED:]:
        yield f"  and {sum(len(own) for _, own in rest):,} more, which a .json report lists"


def _listed(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if items[most:] else "")
