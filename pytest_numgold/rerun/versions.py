"""A version is something that the tests can run on, or whose results are known."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path

from pytest_numgold.capture.value import Value
from pytest_numgold.edits.diff import Diff
from pytest_numgold.edits.source import Edit
from pytest_numgold.git import changed_files
from pytest_numgold.rerun.reruns import Reruns
from pytest_numgold.results import TestRun
from pytest_numgold.runtime.start import process_start
from pytest_numgold.versions.checkout import Checkout
from pytest_numgold.versions.interpreter import Interpreter


class WorkingTree(Enum):
    """This is the code that the session itself has run."""

    VERSION = "the working tree"


WORKING_TREE = WorkingTree.VERSION


class Commit:
    """This is a revision in a checkout of its own, with its own tests or the working tree's."""

    def __init__(
        self, reruns: Reruns, commit: str, label: str, is_test: Callable[[str], bool] | None = None
    ) -> None:
        """The files that `is_test` picks are taken from the working tree.

        It raises GitError or BuildError if the revision can't be checked out and built.
        """
        self.commit = commit
        self.label = label
        self.checkout: Checkout = reruns.check_out(commit)
        self._reruns = reruns
        self._has_data = False
        if is_test:
            self.checkout.take(filter(is_test, changed_files(self.checkout.top, commit)))
        else:
            self.checkout.follow_renames([x for x in reruns.ledger.in_order() if x.captures])

    @cached_property
    def diff(self) -> Diff:
        """Return the edits since it. Goldens and this run's report are no edits."""
        left_out = {Path(run.goldens[1]) for run in self._reruns.ledger.in_order()}
        if report := self._reruns.context.settings.report:
            left_out.add(report)
        return self.checkout.diff(left_out)

    def add_ignored_data(self) -> None:
        """Give it the data that git ignores, which most tests do without."""
        if not self._has_data:
            self._has_data = True
            self.checkout.add_ignored_data(older_than=process_start().time)


@dataclass(frozen=True)
class Mix:
    """This is a commit with some of the working tree's edits."""

    base: Commit
    edits: frozenset[Edit]


@dataclass(frozen=True, eq=False)
class Report:
    """This is the JSON report of an earlier run. It holds digests, but no arrays."""

    label: str
    look_up: Callable[[TestRun], tuple[dict[str, Value], bool]]  # its values, and if it passed


Base = Commit | Interpreter | Report | WorkingTree
Version = Base | Mix


def in_shares(tests: Sequence[TestRun], count: int) -> list[list[int]]:
    """Return the places of the tests for each of `count` processes.

    Each takes the tests of one xdist worker, or else whole files of about equal times.
    """
    by_worker = grouped(range(len(tests)), lambda place: tests[place].worker)
    if len(by_worker) > 1:
        return by_worker

    def seconds(places: list[int]) -> float:
        return sum(tests[place].seconds for place in places)

    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0.0] * count
    files = grouped(range(len(tests)), lambda place: tests[place].file)
    for places in sorted(files, key=seconds, reverse=True):
        least = loads.index(min(loads))
        shares[least] += places
        loads[least] += seconds(places)
    return [sorted(share) for share in shares if share]


def grouped(places: Iterable[int], key: Callable[[int], object]) -> list[list[int]]:
    groups: dict[object, list[int]] = {}
    for place in places:
        groups.setdefault(key(place), []).append(place)
    return list(groups.values())
