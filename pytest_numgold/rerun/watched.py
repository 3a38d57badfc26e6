"""The values that a review captures on both versions: which of them move, and which only vary."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from pytest_numgold.capture.listings import Listing, Listings, Parts
from pytest_numgold.capture.parts import new_attributes, unpaired, unsteady_parts, without
from pytest_numgold.edits.search import Mix
from pytest_numgold.edits.verdict import Arrays, Judgement, by_names
from pytest_numgold.rerun.protocol import Rerun, Status
from pytest_numgold.rerun.reruns import Conditions, Reruns
from pytest_numgold.rerun.versions import BASE, Assertion, Versions
from pytest_numgold.results import TestRun, Verdict
from pytest_numgold.values.dtypes import Array

# A count or a choice that is drawn at random may repeat a few times by chance.
_CONFIRMATIONS = 6
_FEW, _SHORT = 8, 6  # such a value has at most so many numbers, of so many characters


class WatchedVersions(Versions):
    """Its values are those that a review has captured, without the parts that are left out."""

    def __init__(
        self, reruns: Reruns, tests: Sequence[TestRun], conditions: Conditions, deadline: float
    ) -> None:
        super().__init__(reruns, tests, conditions, deadline)
        assert reruns.context.staging is not None
        self.left_out: dict[Assertion, set[str]] = {}
        self._listings = Listings(reruns.context.staging)
        self.array = self._listings.array
        self.joined = lru_cache(maxsize=32)(self._join)

    def listing(self, run: TestRun | None) -> Listing:
        return self.joined(*run.watched.listings.items()) if run and run.watched else {}

    def own_names(self, run: TestRun | None) -> list[str]:
        """Without those of shared fixtures."""
        file = (files_of(run) or {}).get("")
        return list(self.joined(("", file))) if file else []

    def _join(self, *files: tuple[str, str]) -> Listing:
        return {
            f"{name} in the fixture {fixture}" if fixture else name: parts
            for fixture, file in files
            for name, parts in self._listings.listing(file).items()
        }

    def parts(self, value: Assertion, rerun: Rerun) -> Parts | None:
        parts = self.listing(rerun.run).get(value.name)
        return parts and without(parts, self.left_out.get(value, ()))

    def are_same(self, value: Assertion, first: Rerun, second: Rerun) -> bool | None:
        a, b = self.parts(value, first), self.parts(value, second)
        return None if a is None or b is None else a == b

    def arrays(
        self, value: Assertion, rerun: Rerun, like: tuple[Assertion, Rerun]
    ) -> Arrays | None:
        parts = self.parts(value, rerun)
        return {path: self.array(x) for path, x in parts.items()} if parts else None

    def judge(
        self,
        old: Mix | None,
        new: Mix | None,
        pairs: Sequence[tuple[Assertion, Assertion]],
        *,
        has_torch: bool,
    ) -> list[Judgement]:
        """No test has asked for these values, so a new name in one is no change of mathematics."""
        found = super().judge(old, new, pairs, has_torch=has_torch)
        for place, (value, _) in enumerate(pairs):
            if found[place].verdict is Verdict.CHANGED and math.isinf(found[place].move):
                runs = (
                    x[value.test] for x in self.run([(old, "plain"), (new, "plain")], [value.test])
                )
                found[place] = (
                    by_names(*(self.arrays(value, x, (value, x)) or {} for x in runs))
                    or found[place]
                )
        return found

    def functions_called(self, test: int) -> Iterable[tuple[str, int]]:
        run = self.run([(None, "plain")], [test])[0][test].run
        return run.watched.functions if run and run.watched else ()


class Repeats:
    """The runs of one test on both versions, after the session's and the base's first."""

    def __init__(self, versions: WatchedVersions, place: int, first_on_base: Rerun) -> None:
        self._versions, self.place, self._first = versions, place, first_on_base
        self.test = versions.tests[place]
        self.news: list[Rerun] = []
        self.olds: list[Rerun] = []
        self.names: list[str] = []  # of the values that count for this test
        self.is_like_session = True  # if not, the session's own run says nothing of these

    @property
    def has_repeated(self) -> bool:
        before, again = (self.test, self._first.run), (self.news[0].run, self.olds[0].run)
        return list(map(files_of, before)) == list(map(files_of, again))

    @property
    def depends_on_others(self) -> bool:
        """Whether its reruns agree on something else than it computed, or one stopped early."""
        if any(has_stopped(self.test, x) for x in self.news):
            return True
        reruns = [self._versions.listing(x.run) for x in self.news]
        return len({x.status for x in self.olds}) > 1 or any(
            unsteady_parts([parts, reruns[0].get(name)])
            - unsteady_parts([x.get(name) for x in reruns])
            for name, parts in self._versions.listing(self.test).items()
        )

    def unpaired(self) -> set[str]:
        new, old = (self._versions.own_names(x[0].run) for x in (self.news, self.olds))
        return unpaired(new, old, has_failed=self.news[0].status is not self.olds[0].status)

    def moved(self) -> list[Assertion]:
        """It also tells the versions which parts to leave out."""
        versions, moved = self._versions, []
        runs = [*(x.run for x in self.news), *([self.test] if self.is_like_session else [])]
        news = [versions.listing(run) for run in runs]
        olds = [versions.listing(x.run) for x in self.olds]
        for value in (Assertion(self.place, name) for name in self.names):
            new, old = ([x.get(value.name) for x in side] for side in (news, olds))
            if unsteady := unsteady_parts(new) | unsteady_parts(old):
                versions.varying.add(value)
            if left_out := unsteady | new_attributes(new[0] or {}, old[0] or {}):
                versions.left_out[value] = left_out
            if versions.are_same(value, self.news[0], self.olds[0]) is False:
                moved.append(value)
        return moved

    @property
    def may_have_moved_by_chance(self) -> bool:
        moved = self.moved()
        return bool(moved) and (not self.has_repeated or any(map(self._is_coarse, moved)))

    def _is_coarse(self, value: Assertion) -> bool:
        arrays = self._versions.arrays(value, self.news[0], (value, self.news[0])) or {}
        return _are_coarse(arrays.values())

    def has_stopped_repeating(self, value: Assertion) -> bool:
        """Whether a part varies that is steady on the base, as when an edit has lost a seed."""
        versions = self._versions
        new, old = (
            [versions.listing(x.run).get(value.name) or {} for x in side]
            for side in (self.news, [*self.olds, self._first])
        )
        paths = (unsteady_parts(new) - unsteady_parts(old)) & old[0].keys()
        arrays = (versions.array(old[0][path]) for path in paths)
        # A single integer may be a clock's, which the base has read twice within one tick.
        return not _are_coarse(x for x in arrays if x.dtype.kind in "fc" or x.size > _FEW)


def _are_coarse(arrays: Iterable[Array]) -> bool:
    """Whether they hold so little that two random draws of them may be equal."""
    numbers = [x for array in arrays for x in array.ravel()[: _FEW + 1].tolist()]
    return len(numbers) <= _FEW and all(len(repr(x)) <= _SHORT for x in numbers)


def run_on_both(versions: WatchedVersions, tests: Sequence[Repeats], way: str) -> None:
    now, old = versions.run([(None, way), (BASE, way)], [test.place for test in tests])
    for test in tests:
        test.news.append(now[test.place])
        test.olds.append(old[test.place])


def confirm(versions: WatchedVersions, tests: Sequence[Repeats]) -> None:
    doubtful = [test for test in tests if test.may_have_moved_by_chance]
    for number in range(_CONFIRMATIONS):
        run_on_both(versions, doubtful, f"again {number}")
        doubtful = [test for test in doubtful if test.moved()]


def files_of(run: TestRun | None) -> dict[str, str] | None:
    return run.watched.listings if run and run.watched else None


def has_stopped(test: TestRun, rerun: Rerun) -> bool:
    """Whether a rerun didn't get through a test that the session got through."""
    return rerun.run is None or (test.passed and rerun.status is not Status.PASSED)
