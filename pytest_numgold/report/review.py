"""This words what is particular to a review: its counts, its other edits and how it ended."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from pytest_numgold.moved import TRAILER, Example, OtherEdit, Review, State, Verdict
from pytest_numgold.report import words
from pytest_numgold.report.evidence import example_text, stale_text

# These limits keep each list within a screen. A JSON report has everything.
_MOST_LISTED = 5
_MOST_EDITS = 10
_MOST_EARLY = 20

_STATES = {
    State.INTERNAL: "with results that moved, though nothing that a test sees did",
    State.UNOBSERVED: "whose effect can't be observed in full",
    State.NOT_RUN: "whose changed lines no test executes",
    State.SAME: "whose results have the same bits in every call of the tests",
}


def early_lines(
    values: int,
    tests: int,
    examples: Iterable[tuple[str, str, Example | None]],
    *,
    is_confirmed: bool,
) -> Iterator[str]:
    """Yield what has moved, before it is judged. Each example has a test and a value's name."""
    if values:
        doubt = "" if is_confirmed else ", unless some only vary from run to run"
        yield f"{words.count(values, 'value')} moved in {words.count(tests, 'test')}{doubt}:"
    for test, name, example in islice(examples, _MOST_EARLY):
        yield f"  {test} {name!r}" + (f": {example_text(example)}" if example else "")
    if tests > _MOST_EARLY:
        yield f"  and {words.count(tests - _MOST_EARLY, 'more test')}"


def headline(review: Review) -> str:
    counts = [(review.same, "same bits"), (review.within_variation, "same but for variation")]
    counts += [(review.verdicts.get(verdict, 0), verdict.value) for verdict in reversed(Verdict)]
    counts += [
        (review.unrepeatable, "doesn't repeat" if review.unrepeatable == 1 else "don't repeat")
    ]
    total = f"{words.count(sum(number for number, _ in counts), 'value')} against {review.base}"
    listed = ", ".join(f"{number:,} {text}" for number, text in counts if number)
    return f"{total}: {listed}" if listed else total


def other_edit_lines(review: Review) -> Iterator[str]:
    """Yield the edits that have no verdict, by their state."""
    for state, meaning in _STATES.items():
        edits = [edit for edit in review.other_edits if edit.state is state]
        if not edits:
            continue
        yield f"{state.value}: {words.count(len(edits), 'edit')} {meaning}"
        # Changes to existing code say more than additions and whole files.
        edits.sort(key=lambda edit: (edit.definition is None, edit.is_addition))
        yield from (f"  {_other_edit_text(edit, review)}" for edit in edits[:_MOST_EDITS])
        if rest := edits[_MOST_EDITS:]:
            yield f"  and {len(rest):,} more, which a .json report lists"


def _other_edit_text(edit: OtherEdit, review: Review) -> str:
    if edit.definition is None:
        return edit.file
    text = f"{edit.file}:{words.span(edit.lines)} in {edit.definition}"
    if edit.is_addition:
        text += ", which is new"
    elif edit.is_removal:
        text += ", which was removed"
    if lines := edit.lines_not_run:
        noun = "line" if len(lines) == 1 else "lines"
        text += f"; no test executes its {noun} {_listed(list(map(str, lines)))}"
    if any((x.file, x.lines) == (edit.file, edit.lines) for x in review.other_inputs):
        text += "; it differs on other inputs"
    elif edit.is_reached:
        text += "; other inputs reach the change, and show no difference"
    return text


def left_out_lines(review: Review) -> Iterator[str]:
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


def ending_lines(review: Review, *, strict: bool) -> Iterator[str]:
    """Yield how the review ended. Its `trailer_lines` belong after these."""
    if review.staleness:
        ending = "That fails the review." if strict else "Only golden_strict = false lets it pass."
        yield f"{stale_text(review.staleness)} {ending}"
    if review.was_interrupted:
        yield "The review was interrupted, so this is only what it had found by then."
    elif not review.has_compared:
        yield "The review failed, because it compared nothing."
    elif not review.is_complete:
        yield "The review failed, because it didn't finish."
    elif review.unaccepted and review.has_failed(strict=strict):
        if review.unused_trailers:
            yield f"These trailers match no change: {_listed(review.unused_trailers)}"
        advice = "Look at what it lists first, and check that the move is meant."
        if review.trailers:
            advice = "If these changes are meant, say so in a commit message of this branch:"
        yield f"The review failed. {advice}"
    elif review.unaccepted:
        yield "Look at what is undecided. Only golden_strict = false lets it pass."


def trailer_lines(review: Review, *, strict: bool) -> list[str]:
    """Return the lines to paste into a commit message."""
    if not (review.is_complete and review.has_compared and review.has_failed(strict=strict)):
        return []
    return [f"{TRAILER}: {name}" for name in review.trailers]


def _by_tests(tests: dict[str, list[str]]) -> Iterator[str]:
    ranked = sorted(tests.items(), key=lambda item: (-len(item[1]), min(item[1])))
    for text, own in ranked[:_MOST_LISTED]:
        yield f"  {_listed(sorted(own), 1)}: {text}"
    if rest := ranked[_MOST_LISTED:]:
        yield f"  and {sum(len(own) for _, own in rest):,} more, which a .json report lists"


def _listed(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if items[most:] else "")
