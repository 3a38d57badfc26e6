"""`--golden-repeat`: unreported runs ahead of a test, whose values the test must match."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_numgold.plugin import internals

if TYPE_CHECKING:
    from pytest_numgold.values.leaf import Leaves


class Repeats:
    def __init__(self, item: pytest.Item) -> None:
        self.item = item  # the last run, and the one that is reported
        self.values: dict[str, Leaves] = {}
        self.failure: str | None = None
        self._names: set[str] | None = None

    def rehearse(self, total: int) -> None:
        """All the runs but the last."""
        for number in range(1, total):
            for report in internals.run_unreported(internals.twin_of(self.item), self.item):
                if report.failed:
                    self.failure = f"run {number} of {total} failed:\n{report.longreprtext}"
                if not report.passed:
                    return

    def end_call(self, item: pytest.Item, names: set[str]) -> None:
        self._names = names if self._names is None else self._names
        if odd := sorted(names ^ self._names):
            pytest.fail(f"{odd[0]!r} varies from run to run: only some assert it", pytrace=False)
        if item is self.item and self.failure:
            failure, self.failure = self.failure, None
            pytest.fail(failure, pytrace=False)
