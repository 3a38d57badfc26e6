"""One pass of an item through setup, call and teardown."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from pytest_numgold.golden import running
from pytest_numgold.golden.running import RunningTest
from pytest_numgold.plugin.markers import deterministic_seed
from pytest_numgold.plugin.matrix import SELECTED_WIDTHS, WIDTH
from pytest_numgold.plugin.outcome import Outcome

if TYPE_CHECKING:
    from pytest_numgold.compare.records import Check
    from pytest_numgold.environment.record import Environment

__tracebackhide__ = True


class Attempt:
    def __init__(self, item: pytest.Item, test: RunningTest) -> None:
        self.item, self.test = item, test
        self.width = item.stash.get(WIDTH, None)
        self.cleanups = ExitStack()  # run after its teardown
        self.passed = True
        self.stragglers = ""
        self.environment: Environment | None = None
        self._seed: int | None = None
        self._called, self._in_full, self._seconds = False, True, 0.0

    def begin(self, *, always_deterministic: bool) -> None:
        # Not back to None, since this pytest may itself be running inside a test.
        self.cleanups.callback(setattr, running, "current", running.current)
        running.current = self.test
        self._seed = deterministic_seed(self.item, always_deterministic)
        option = self.item.config.option
        if self._seed is not None and getattr(option, "randomly_reset_seed", False):
            # pytest-randomly would reseed between the fixtures and the call.
            option.randomly_reset_seed = False
            self.cleanups.callback(setattr, option, "randomly_reset_seed", True)
        if self.width is not None:
            from pytest_numgold.runtime.width import pools_at

            self.cleanups.enter_context(pools_at(self.width))

    def start_determinism(self) -> None:
        """Called after the wider fixtures, whose draws only the first of their tests would see."""
        if self._seed is not None:
            from pytest_numgold.runtime.determinism import deterministic

            seed, self._seed = self._seed, None
            stack = ExitStack()
            stack.enter_context(deterministic(seed))
            self.item.addfinalizer(stack.close)

    def look_at_process(self, environment: Environment | None) -> None:
        """At the end of the test. `environment` is given when it is news to a recording."""
        self.environment = environment
        if self.width is not None:
            from pytest_numgold.runtime.width import pools_not_at

            self.stragglers = pools_not_at(self.width)

    def hear(self, report: pytest.TestReport) -> None:
        """Subtests report too, before the call itself does."""
        ordinary_pass = report.passed and not hasattr(report, "wasxfail")
        self.passed &= not report.failed
        self._seconds += report.duration
        self._in_full &= ordinary_pass
        if report.when == "call":
            self._called = ordinary_pass

    def outcome(self) -> Outcome:
        test = self.test
        manifest = vars(test).get("manifest")  # only if the test has read it
        return Outcome(
            key=test.key,
            nodeid=self.item.nodeid,
            width=self.width,
            selected_widths=self.item.stash.get(SELECTED_WIDTHS, [self.width]),
            passed=self.passed and self._called,
            in_full=self._in_full,
            seconds=self._seconds,
            names=list(test.names),
            used_all=manifest is not None and manifest.entries.keys() <= test.names.keys(),
            stragglers=self.stragglers,
            environment=self.environment,
            checks=test.checks if test.context.policy.report else [*map(_slimmed, test.checks)],
            observations=test.observations,
        )


def _slimmed(check: Check) -> Check:
    """Down to what the summary needs."""
    closest = check.closest
    check.differences = [closest] if closest and closest.share else []
    check.environment, check.digests = {"device": check.environment["device"]}, {}
    return check
