"""Which parts of a value say nothing about the code, and are left out of a review."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence

from pytest_numgold.capture.listings import Listing, Parts

# Up to the end of the last attribute in a path. A key's own dots stand between quotes.
_ATTRIBUTE = re.compile(r"(?:\[(?:'[^']*'|[^\]])*\]|\.\w+)*\.\w+")


def unsteady_parts(runs: Sequence[Parts | None]) -> set[str]:
    """Those that differ between runs of one version, of which some may lack the value."""
    listings = [parts or {} for parts in runs]
    paths = set[str]().union(*listings)
    return {path for path in paths if len({parts.get(path) for parts in listings}) > 1}


def new_attributes(first: Parts, second: Parts) -> set[str]:
    """The parts of attributes that only one version has. Those are an object's own business."""
    found = set()
    for own, other in ((first, second), (second, first)):
        for path in own.keys() - other.keys():
            if match := _ATTRIBUTE.match(path):
                starts = (f"{match[0]}.", f"{match[0]}[")
                if match[0] not in other and not any(x.startswith(starts) for x in other):
                    found.add(path)
    return found


def unpaired(new: Sequence[str], old: Sequence[str], *, has_failed: bool) -> set[str]:
    """Of two runs' values in their order, those whose equal names may stand for other calls.

    Calls are numbered by their line, so one that a version lacks shifts the rest. After a failure,
    as of a subtest, the runs may have any state.
    """
    pairs = enumerate(zip(new, old, strict=False))
    parting = next((place for place, (a, b) in pairs if a != b), min(len(new), len(old)))
    calls, others = (Counter(map(_line_of, names)) for names in (new, old))
    return {x for x in new[parting:] if has_failed or calls[_line_of(x)] != others[_line_of(x)]}


def named_like(listing: Listing, original: Listing) -> Listing:
    """A decorator or an alias changes the name of a call, so a line's calls pair by their order."""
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


def without(parts: Parts, left_out: Container[str]) -> Parts:
    return {path: digest for path, digest in parts.items() if path not in left_out}
