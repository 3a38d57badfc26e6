"""What the searches of a run have found, as one list with the worst first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import asdict

from pytest_numgold.edits.verdict import Judgement, worst
from pytest_numgold.rerun.upgrades import LineSearch
from pytest_numgold.rerun.variants import EditSearch
from pytest_numgold.rerun.versions import Assertion, Versions
from pytest_numgold.results import NamedEdit, Place

Search = EditSearch | LineSearch


class Blame(NamedTuple):
    places: tuple[Place, ...]
    values: dict[tuple[str, int | None, str], Judgement]  # by test, width and name


def search_for(versions: Versions, values: Sequence[Assertion]) -> Search:
    return (LineSearch if versions.python else EditSearch)(versions, values)


def blames_of(searches: Iterable[Search]) -> list[Blame]:
    """Several searches may have found the same places."""
    blames: dict[tuple[Place, ...], Blame] = {}
    for search in searches:
        for places, values in search.suspects():
            blame = blames.setdefault(places, Blame(places, {}))
            for value, judgement in values.items():
                test = search.versions.tests[value.test]
                blame.values[test.test, test.width, value.name] = judgement
    return sorted(blames.values(), key=lambda blame: worst(blame.values.values()).urgency)


def named_edits(blames: Sequence[Blame]) -> Iterator[NamedEdit]:
    for group, (places, values) in enumerate(blames):
        (test, _, name), found = min(values.items(), key=lambda item: item[1].urgency)
        for place in places:
            yield NamedEdit(
                **asdict(place),
                verdict=found.verdict,
                tests=sorted({test for test, _, _ in values}),
                evidence=f"{test} {name!r}: {found.evidence}",
                group=group,
                move=found.move,
                values=dict(Counter(each.verdict for each in values.values())),
            )
