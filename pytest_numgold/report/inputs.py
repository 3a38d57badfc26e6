"""This words what a review found on other inputs than the tests' own."""

from collections.abc import Iterator

from pytest_numgold.moved import Obstacle, OtherInput, Review, Variety
from pytest_numgold.report import words

# These limits keep one finding, and each list, within a screen. A JSON report has everything.
_LONGEST_TEST = 1500
_LONGEST_CALL = 200
_MOST_VARIED = 3
_MOST_LISTED = 10

_VARIETIES = {
    Variety.INTEGERS: "{} as integers",
    Variety.LAYOUT: "{} in another memory layout",
    Variety.NAN: "a NaN in {}",
    Variety.SHUFFLED: "{} in another order",
    Variety.DRAWN: "other numbers for {}",
    Variety.CONSTANT: "a constant of its source for {}",
    Variety.FAR: "other numbers for {}",
}
_OBSTACLES = {
    Obstacle.NO_COPY: "its argument {} can't be copied",
    Obstacle.TOO_LARGE: "its argument {} is too large to copy",
    Obstacle.NO_SAMPLE: "no call of it was seen on both versions with real arguments",
    Obstacle.NO_NUMBERS: "it takes or gives no numbers that can be varied and compared",
    Obstacle.NO_REPEAT: "its calls raise or don't repeat apart from their tests",
    Obstacle.NO_RESULT: "the old version gives no result for any variation of its calls",
    Obstacle.OUTSIDE: "it uses another process, the network, or files from compiled code",
    Obstacle.TOO_SLOW: "one call takes too long, or gives too much to compare",
    Obstacle.DIFFERS: "its results differ on the tests' own calls already",
}


def heading(found: OtherInput) -> str:
    place = f"{found.file}:{words.span(found.lines)} in {found.definition}"
    if not found.is_near:
        return f"differs far from the tests' inputs, which doesn't fail the review: {place}"
    accepted = ", and accepted" if found.is_accepted else ""
    return f"{found.verdict.value} on inputs like the tests'{accepted}: {place}"


def difference_text(found: OtherInput) -> str:
    varied = [_VARIETIES[variety].format(path) for path, variety in found.varied.items()]
    if rest := varied[_MOST_VARIED:]:
        varied[_MOST_VARIED:] = [words.count(len(rest), "more change")]
    place = (found.path or "result") + (words.index(tuple(found.index)) if found.index else "")
    now = "and now the call ends with" if found.has_raised else "and is"
    new = words.clipped(str(found.new), _LONGEST_CALL)
    inputs = " and ".join(varied) or "a test's own inputs"
    return f"with {inputs}, {place} was {found.old} {now} {new}"


def test_lines(found: OtherInput) -> list[str]:
    """Return a near call as a test, if that is short enough, and any other as one line."""
    if found.is_near and 0 < len(found.test) <= _LONGEST_TEST:
        return found.test.splitlines()
    call = words.clipped(found.call, _LONGEST_CALL)
    is_whole = call == found.call and "object.__new__" not in found.test
    if not found.test or (is_whole and not found.is_near):
        return [call]
    return [call, "# A .json or .html report has this call as a whole test."]


def paragraphs(review: Review, *, are_near: bool) -> Iterator[list[str]]:
    findings = [found for found in review.other_inputs if found.is_near == are_near]
    for found in findings[:_MOST_LISTED]:
        details = [difference_text(found), *test_lines(found)]
        yield [heading(found), *(f"  {line}".rstrip() for line in details)]
    if rest := findings[_MOST_LISTED:]:
        yield [f"and {words.count(len(rest), 'more function')}, which a .json report lists"]


def remarks(review: Review) -> Iterator[str]:
    """Yield how many other inputs were tried, and which functions got none."""
    if review.other_calls:
        yield f"Compared {words.count(review.other_calls, 'call')} on inputs that no test has."
    for name, count in list(review.stopped_calls.items())[:_MOST_LISTED]:
        yield f"Stopped {words.count(count, 'call')} of {name} that hung, crashed or filled memory."
    if review.untried:
        yield f"Didn't try {words.count(len(review.untried), 'function')} on other inputs:"
    for each in review.untried[:_MOST_LISTED]:
        reason = _OBSTACLES[each.obstacle].format(each.argument)
        yield f"  {each.definition} in {each.file}: {reason}"
    if rest := review.untried[_MOST_LISTED:]:
        yield f"  and {len(rest):,} more, which a .json report lists"
