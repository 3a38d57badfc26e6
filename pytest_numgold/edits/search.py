"""This search chooses which mixes of two versions to run. It runs none itself."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from pytest_numgold.edits.diff import Diff
from pytest_numgold.edits.source import Edit

# So few edits are split in four, and not in two, since several of them are often guilty.
_FEW = 16

# A mix is the base with these edits.
Edits = frozenset[Edit]


class MixOutcome(Enum):
    """This says how the values of one mix compare with those of another."""

    SAME = auto()
    MOVED = auto()
    BROKEN = auto()  # either mix didn't get as far as the values


class Culprit(NamedTuple):
    """These edits move a value only together, when they are added to the mix `before`."""

    edits: Edits
    before: Edits = frozenset()

    @property
    def after(self) -> Edits:
        return self.before | self.edits

    @property
    def mixes(self) -> tuple[Edits, Edits]:
        return self.before, self.after


# How each of several mixes compares with one.
Compare = Callable[[Edits, Sequence[Edits]], list[MixOutcome]]


class MixSearch:
    """This finds the edits that move a value, by delta debugging over mixes of two versions."""

    def __init__(self, diff: Diff, compare: Compare) -> None:
        self._diff = diff
        self._compare = compare
        self.culprits: list[Culprit] = []  # so far, if `compare` raises

    def run(self, edits: Sequence[Edit], before: Edits = frozenset()) -> list[Culprit]:
        """Return the culprits, in rounds, since an edit may matter only after another."""
        while rest := [edit for edit in edits if edit not in before]:
            known = len(self.culprits)
            if self._outcome(before, rest) is MixOutcome.MOVED:
                self._isolate(rest, before)
            if len(self.culprits) == known:
                break
            before = before.union(*(culprit.after for culprit in self.culprits))
        return self.culprits

    def _outcome(self, before: Edits, edits: Iterable[Edit]) -> MixOutcome:
        return self._compare(before, [before.union(edits)])[0]

    def _isolate(self, edits: list[Edit], before: Edits) -> None:
        """Find the culprits among edits that move a value, by clearing idle ones in halves."""
        groups = [(edits, MixOutcome.MOVED)]
        broken = []
        while groups:
            for [edit], outcome in (group for group in groups if len(group[0]) == 1):
                if outcome is MixOutcome.MOVED:
                    self._blame(edit, self._diff.needs([edit]), before)
                else:
                    broken.append(edit)
            splits = [(group, outcome, _split(group)) for group, outcome in groups if group[1:]]
            mixes = [before.union(part) for _, _, parts in splits for part in parts]
            outcomes = iter(self._compare(before, mixes))
            groups = []
            for group, outcome, parts in splits:
                found = list(zip(parts, outcomes, strict=False))
                groups += [(part, x) for part, x in found if x is not MixOutcome.SAME]
                if outcome is MixOutcome.MOVED and all(x is MixOutcome.SAME for _, x in found):
                    together = _fewest(
                        group, lambda x: self._outcome(before, x) is MixOutcome.MOVED
                    )
                    self.culprits.append(Culprit(frozenset(together), before))
        joined: set[Edit] = set()
        for edit in broken:
            if edit not in joined:
                joined |= self._join(edit, edits, before)

    def _join(self, edit: Edit, edits: list[Edit], before: Edits) -> Edits:
        """Try an edit with the fewest others that let it run, and return those that were tried."""

        def runs(others: list[Edit]) -> bool:
            return self._outcome(before, [edit, *others]) is not MixOutcome.BROKEN

        others = self._diff.related(edit, edits)
        if not runs(others):
            others = [other for other in edits if other is not edit]
        return self._blame(edit, _fewest(others, runs), before)

    def _blame(self, edit: Edit, companions: list[Edit], before: Edits) -> Edits:
        """Blame an edit with its companions, or alone if they move the value without it."""
        culprit = Culprit(frozenset([edit]), before.union(companions))
        if self._outcome(before, companions) is not MixOutcome.MOVED:
            culprit = Culprit(frozenset([edit, *companions]), before)
        if self._outcome(culprit.before, culprit.edits) is MixOutcome.MOVED:
            self.culprits.append(culprit)
        return culprit.edits


def _split(edits: list[Edit]) -> list[list[Edit]]:
    count = 2 if len(edits) > _FEW else min(4, len(edits))
    return [edits[len(edits) * i // count : len(edits) * (i + 1) // count] for i in range(count)]


def _fewest(edits: list[Edit], holds: Callable[[list[Edit]], bool]) -> list[Edit]:
    """Leave out ever smaller parts, as long as `holds` still does."""
    size = len(edits)
    while size:
        for part in [edits[start : start + size] for start in range(0, len(edits), size)]:
            if holds(rest := [edit for edit in edits if edit not in part]):
                edits = rest
        size = (size + 1) // 2 if size > 1 else 0
    return edits
