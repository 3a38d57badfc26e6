"""A commit's trailer `Changes-results: FILE::DEFINITION` tells a review that a change is meant."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from pytest_numgold.git import git
from pytest_numgold.moved import TRAILER, MovedValues, Place, Verdict

# Git reads only a message's last paragraph, but a squashed merge leaves trailers anywhere in it.
_LINE = re.compile(rf"^[ \t*-]*{TRAILER}[ \t]*:(.*)$", re.IGNORECASE | re.MULTILINE)
_BETWEEN_PATTERNS = re.compile(r",\s*(?=[^\s,]+::)")


class Trailers:
    """These are the patterns that the commits of a branch accept."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns = list(dict.fromkeys(patterns))
        self._used: set[str] = set()

    @classmethod
    def since(cls, top: Path, commit: str) -> "Trailers":
        return cls.in_messages(git(top, "log", "--format=%B", f"{commit}..HEAD"))

    @classmethod
    def in_messages(cls, text: str) -> "Trailers":
        parts = (x for line in _LINE.findall(text) for x in _BETWEEN_PATTERNS.split(line))
        patterns = (x.strip().strip("`'\"").replace("\\", "/").removeprefix("./") for x in parts)
        return cls(filter(None, patterns))

    def accept(self, name: str) -> bool:
        """Tell whether a pattern matches a name. One for a file or a class covers all inside it."""
        file, _, definition = name.partition("::")
        ends = (x.start() for x in re.finditer(r"\.|::|\[|$", definition))
        scopes = [file, *(f"{file}::{definition[:end]}" for end in ends)]
        matching = {x for x in self._patterns for y in scopes if x == y or fnmatchcase(y, x)}
        self._used |= matching
        return bool(matching)

    @property
    def unused(self) -> list[str]:
        return [pattern for pattern in self._patterns if pattern not in self._used]


def accept_changes(found: MovedValues, trailers: Trailers | None) -> None:
    """Mark what the trailers accept, and tell the review what is left. Another Python has none."""
    review = found.review
    assert review is not None
    lacking: dict[str, None] = {}
    unaccepted = set()

    def are_accepted(names: list[str], verdict: Verdict) -> bool:
        missing = [name for name in names if not (trailers and trailers.accept(name))]
        if missing:
            unaccepted.add(verdict)
        lacking.update(dict.fromkeys(missing))
        return not missing

    reviewed = [move for move in found.moves if move.is_reviewed]
    # An edit that only `--golden-explain` has named may be from before the review's base.
    groups = {group for move in reviewed for group in move.groups}
    serious = {
        edits[0].group: are_accepted(_names_of(edits), edits[0].verdict)
        for edits in found.groups
        if edits[0].verdict is not Verdict.ROUNDING
        and (edits[0].group in groups or not edits[0].values)
    }
    found.edits = [replace(x, is_accepted=serious.get(x.group, False)) for x in found.edits]
    for move in reviewed:
        if move.verdict is None or move.verdict is Verdict.ROUNDING:
            continue
        own = [serious[group] for group in move.groups if group in serious]
        if own and move.is_explained:
            move.is_accepted = all(own)
        else:  # No edit accounts for it, so it goes by its test.
            move.is_accepted = are_accepted([move.test.partition("[")[0]], move.verdict)
    for other in (x for x in review.other_inputs if x.is_near):
        other.is_accepted = are_accepted([f"{other.file}::{other.definition}"], other.verdict)
    review.unaccepted = sorted(unaccepted, key=lambda verdict: verdict.rank)
    if trailers:
        review.trailers, review.unused_trailers = list(lacking), trailers.unused


def _names_of(places: Sequence[Place]) -> list[str]:
    """Return the names of edits that were judged together. New code comes with what uses it."""
    needed = [place for place in places if not place.is_addition] or places
    names = (f"{x.file}::{x.definition}" if x.definition else x.file for x in needed)
    return list(dict.fromkeys(names))
