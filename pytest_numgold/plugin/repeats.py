"""Runs a test several times for `--golden-repeat`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_numgold.plugin import internals

__tracebackhide__ = True

if TYPE_CHECKING:
    from pytest_numgold.values.leaf import Leaves

REPEATS: pytest.StashKey[RepeatedTest] = pytest.StashKey()


class RepeatedTest:
    """Makes the unreported runs of `--golden-repeat`, whose values the test must match."""

    def __init__(self, item: pytest.Item) -> None:
        self.item = item  # the last run, and the one that is reported
        self.values: dict[str, Leaves] = {}
        self.failure: str | None = None
        self._names: set[str] | None = None

    def run_extra(self, total: int) -> None:
        """Make all the runs but the last."""
        for number in range(1, total):
            for report in internals.run_unreported(internals.twin_of(self.item), self.item):
                if report.failed:
                    self.failure = f"run {number} of {total} failed:\n{report.longreprtext}"
                if not report.passed:
                    return

    def end_call(self, item: pytest.Item, names: set[str]) -> None:
        """Fail a run that asserted other names than the first, or whose repeats failed."""
        if self._names is None:
            self._names = names
        if odd := sorted(names ^ self._names):
            pytest.fail(f"{odd[0]!r} varies from run to run: only some assert it", pytrace=False)
        if item is self.item and self.failure:
            failure = self.failure
            self.failure = None
            pytest.fail(failure, pytrace=False)
