"""These functions pair the values of two runs, and find those that have no partner."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from pytest_numgold.capture.listings import Listing, Parts

# Up to the end of the last attribute in a path. A key's own dots stand between quotes.
_ATTRIBUTE = re.compile(r"(?:\[(?:'[^']*'|[^\]])*\]|\.\w+)*\.\w+")


def new_attributes(first: Parts, second: Parts) -> set[str]:
    """Return the parts of attributes that only one version has. They are an object's affair."""
    found = set()
    for own, other in ((first, second), (second, first)):
        for path in own.keys() - other.keys():
            if match := _ATTRIBUTE.match(path):
                starts = (f"{match[0]}.", f"{match[0]}[")
                if match[0] not in other and not any(x.startswith(starts) for x in other):
                    found.add(path)
    return found


def unpaired(new: Sequence[str], old: Sequence[str], *, has_failed: bool) -> set[str]:
    """Return the new run's values whose names may stand for other calls in the old one.

    Calls are numbered by their line, so one that a version lacks shifts the rest. After a failure,
    as of a subtest, the runs may have any state.
    """
    pairs = enumerate(zip(new, old, strict=False))
    parting = next((place for place, (a, b) in pairs if a != b), min(len(new), len(old)))
    calls, others = (Counter(map(_line_of, names)) for names in (new, old))
    return {x for x in new[parting:] if has_failed or calls[_line_of(x)] != others[_line_of(x)]}


def named_like(listing: Listing, original: Listing) -> Listing:
    """Name a line's calls as `original` does, since a decorator or an alias changes a name."""
    own, others = (defaultdict[str, list[str]](list) for _ in range(2))
    for by_place, names in ((own, listing), (others, original)):
        for name in names:
            by_place[_line_of(name).partition("() at ")[2] or name].append(name)
    renamed: dict[str, str] = {}
    for place, calls in own.items():
        if len(calls) == len(others[place]) and set(calls) != set(others[place]):
            renamed |= zip(calls, others[place], strict=True)
    return {renamed.get(name, name): parts for name, parts in listing.items()}


def _line_of(name: str) -> str:
    return name.partition(", call ")[0]
