"""Finding the edits that move a value, by running mixes of two versions."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from pytest_numgold.edits.diff import Diff
from pytest_numgold.edits.source import Edit

# So few are split in four, since several of them are often guilty.
_FEW = 16

Mix = frozenset[Edit]


class Outcome(Enum):
    SAME = auto()
    MOVED = auto()
    BROKEN = auto()  # either mix didn't get as far as the values


class Culprit(NamedTuple):
    """Edits that move a value only together, when they are added to the mix `before`."""

    edits: Mix
    before: Mix

    @property
    def after(self) -> Mix:
        return self.before | self.edits


# How each of several mixes compares with one.
Compare = Callable[[Mix, Sequence[Mix]], list[Outcome]]


class Search:
    def __init__(self, diff: Diff, compare: Compare) -> None:
        self._diff, self._compare = diff, compare
        self.culprits: list[Culprit] = []  # so far, if `compare` raises

    def run(self, edits: Sequence[Edit], before: Mix = frozenset()) -> list[Culprit]:
        """An edit may matter only once another has been made, so it goes on until none is left."""
        while rest := [edit for edit in edits if edit not in before]:
            known = len(self.culprits)
            if self._outcome(before, rest) is Outcome.MOVED:
                self._isolate(rest, before)
            if len(self.culprits) == known:
                break
            before = before.union(*(culprit.after for culprit in self.culprits))
        return self.culprits

    def _outcome(self, before: Mix, edits: Iterable[Edit]) -> Outcome:
        return self._compare(before, [before.union(edits)])[0]

    def _isolate(self, edits: list[Edit], before: Mix) -> None:
        """Those that do nothing are cleared in halves."""
        groups, broken = [(edits, Outcome.MOVED)], []
        while groups:
            for [edit], outcome in (group for group in groups if len(group[0]) == 1):
                if outcome is Outcome.MOVED:
                    self._blame(edit, self._diff.needs([edit]), before)
                else:
                    broken.append(edit)
            splits = [(group, outcome, _split(group)) for group, outcome in groups if group[1:]]
            mixes = [before.union(part) for _, _, parts in splits for part in parts]
            outcomes, groups = iter(self._compare(before, mixes)), []
            for group, outcome, parts in splits:
                found = list(zip(parts, outcomes, strict=False))
                groups += [(part, x) for part, x in found if x is not Outcome.SAME]
                if outcome is Outcome.MOVED and all(x is Outcome.SAME for _, x in found):
                    together = _fewest(group, lambda x: self._outcome(before, x) is Outcome.MOVED)
                    self.culprits.append(Culprit(frozenset(together), before))
        joined: set[Edit] = set()
        for edit in broken:
            if edit not in joined:
                joined |= self._join(edit, edits, before)

    def _join(self, edit: Edit, edits: list[Edit], before: Mix) -> Mix:
        """With the fewest others that let it run. Returns those that needn't be tried again."""

        def runs(others: list[Edit]) -> bool:
            return self._outcome(before, [edit, *others]) is not Outcome.BROKEN

        others = self._diff.related(edit, edits)
        if not runs(others):
            others = [other for other in edits if other is not edit]
        return self._blame(edit, _fewest(others, runs), before)

    def _blame(self, edit: Edit, companions: list[Edit], before: Mix) -> Mix:
        """It answers only for what it adds to its companions, if they move it without it."""
        culprit = Culprit(frozenset([edit]), before.union(companions))
        if self._outcome(before, companions) is not Outcome.MOVED:
            culprit = Culprit(frozenset([edit, *companions]), before)
        if self._outcome(culprit.before, culprit.edits) is Outcome.MOVED:
            self.culprits.append(culprit)
        return culprit.edits


def _split(edits: list[Edit]) -> list[list[Edit]]:
    count = 2 if len(edits) > _FEW else min(4, len(edits))
    return [edits[len(edits) * i // count : len(edits) * (i + 1) // count] for i in range(count)]


def _fewest(edits: list[Edit], holds: Callable[[list[Edit]], bool]) -> list[Edit]:
    """Leaves out ever smaller parts, as long as `holds` still does."""
    size = len(edits)
    while size:
        for part in [edits[start : start + size] for start in range(0, len(edits), size)]:
            if holds(rest := [edit for edit in edits if edit not in part]):
                edits = rest
        size = (size + 1) // 2 if size > 1 else 0
    return edits
