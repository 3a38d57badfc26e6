"""These functions pair the values of two runs, and find those that have no partner."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from pytest_numgold.capture.listings import Listing, Parts
from pytest_numgold.capture.names import OUTCOME, place_of_argument, place_of_result
from pytest_numgold.capture.passive import NOTHING
from pytest_numgold.values.encoding import digest

# Up to the end of the last attribute in a path. A key's own dots stand between quotes.
_ATTRIBUTE = re.compile(r"(?:\[(?:'[^']*'|[^\]])*\]|\.\w+)*\.\w+")
# Up to the last key that is a name, as in `.options['rate']`.
_NAMED_KEY = re.compile(r".*\['[^']*'\]")
_END_OF_STEP = re.compile(r"[.\[<]|\Z")
NOTHING_DIGEST = digest(NOTHING)
_ARGUMENTS = "the arguments at "


def incidental_parts(new: Parts, old: Parts, *, is_attribute: bool = False) -> set[str]:
    """Return the parts that are an object's own affair, since no number has moved in them.

    They are the attributes that only one version has, and what a public attribute has gained.
    The value itself `is_attribute` if it is a module's.
    """
    emptied = {x for x, part in old.items() if part == NOTHING_DIGEST and not x.endswith(".grad")}
    found = emptied | {path for path in new if not emptied.isdisjoint(_with_outer_parts([path]))}
    in_new, in_old = _with_outer_parts(new), _with_outer_parts(old)
    for own, other, in_other in ((new, old, in_old), (old, new, in_new)):
        for path in own.keys() - other.keys():
            if (match := _ATTRIBUTE.match(path)) and match[0] not in in_other:
                found.add(path)
    for path in new.keys() - old.keys():
        match = _NAMED_KEY.match(path)
        is_public = match and "._" not in path and (is_attribute or _ATTRIBUTE.match(match[0]))
        if match and is_public and match[0] not in in_old:
            found.add(path)
    return found


def _with_outer_parts(paths: Iterable[str]) -> set[str]:
    """Return some paths, and those of all the parts that they lie in."""
    return {path[: end.start()] for path in paths for end in _END_OF_STEP.finditer(path)}


def unpaired(
    new: Mapping[str, Mapping[str, str]], old: Mapping[str, Mapping[str, str]], *, has_failed: bool
) -> set[str]:
    """Return the new run's values whose names may stand for other calls in the old one.

    Calls are numbered by their line, so one that a version lacks shifts the rest. After a failure,
    as of a subtest, the runs may have any state.
    """
    pairs = enumerate(zip(new, old, strict=False))
    parting = next((place for place, (a, b) in pairs if a != b), min(len(new), len(old)))
    calls, others = (Counter(map(_line_of, names)) for names in (new, old))
    uneven = {line for line in calls if calls[line] != others[line]}
    found = {x for x in list(new)[parting:] if has_failed or _line_of(x) in uneven}
    if has_failed:
        return found
    # A cache may spare any call, and so shift the next onto its name.
    for own, other in ((new, old), (old, new)):
        known = {(_line_of(x), *y.items()) for x, y in other.items() if _line_of(x) in uneven}
        for name in new.keys() & old.keys() if known else ():
            if new[name] != old[name] and (_line_of(name), *own[name].items()) in known:
                found.add(name)
    return found


def named_like(listing: Listing, original: Listing) -> Listing:
    """Name a line's values as `original` does, since a decorator or an alias changes a name."""
    if list(listing) == list(original):
        return listing
    has_stopped = listing.get(OUTCOME) != original.get(OUTCOME)
    own, others = _by_place(listing), _by_place(original)
    renamed: dict[str, str] = {}
    for place, names in own.items():
        theirs = others[place]
        if place.startswith(_ARGUMENTS):  # keywords may come in any order
            names, theirs = (
                [x for x in names if x not in original],
                [x for x in theirs if x not in listing],
            )
        # It made only the first calls, unless it went on past a subtest that failed.
        if has_stopped and set(theirs[len(names) :]).isdisjoint(names):
            theirs = theirs[: len(names)]
        if len(names) == len(theirs) and set(names) != set(theirs):
            renamed |= zip(names, theirs, strict=True)
    return {renamed.get(name, name): parts for name, parts in listing.items()}


def _by_place(listing: Listing) -> defaultdict[str, list[str]]:
    """Return the names of each line's results, and those of its arguments."""
    found = defaultdict[str, list[str]](list)
    for name in listing:
        line = _line_of(name)
        if place := place_of_argument(line):
            found[_ARGUMENTS + place].append(name)
        elif ", calls " not in name and (place := place_of_result(line)):
            found[place].append(name)
    return found


def _line_of(name: str) -> str:
    return name.partition(", call")[0]
