"""One pass of an item through setup, call and teardown."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from pytest_numgold.golden import running
from pytest_numgold.golden.context import Role
from pytest_numgold.golden.running import RunningTest
from pytest_numgold.golden.strays import Origin, ThreadWatcher
from pytest_numgold.plugin.markers import deterministic_seed
from pytest_numgold.plugin.matrix import PLANNED_WIDTHS, SELECTED_WIDTHS
from pytest_numgold.plugin.outcome import Outcome
from pytest_numgold.runtime.fixed import starting_at

if TYPE_CHECKING:
    from pytest_numgold.compare.records import Check
    from pytest_numgold.environment.fields import Environment

__tracebackhide__ = True


class Attempt:
    def __init__(
        self, item: pytest.Item, key: str, position: int, test: RunningTest, strays: ThreadWatcher
    ) -> None:
        self.item, self.test, self.position, self.strays = item, test, position, strays
        self.key = key
        self.width = test.width
        self.cleanups = ExitStack()  # run after its teardown
        self.passed = True
        self.unresized_pools = ""
        self.environment: Environment | None = None
        self._seed: int | None = None
        self._called, self._in_full, self._seconds = False, True, 0.0
        self._call_ended = self._expected_failure = False

    def begin(self, *, always_deterministic: bool) -> None:
        # Not back to None, since this pytest may itself be running inside a test.
        self.cleanups.callback(setattr, running, "current", running.current)
        self.cleanups.callback(self.strays.end_test, Origin(self.key, self.item.nodeid))
        running.current = self.test
        self._seed = deterministic_seed(self.item, always_deterministic)
        option = self.item.config.option
        if self._seed is not None and getattr(option, "randomly_reset_seed", False):
            # pytest-randomly would reseed between the fixtures and the call.
            option.randomly_reset_seed = False
            self.cleanups.callback(setattr, option, "randomly_reset_seed", True)
        if self.width is not None:
            from pytest_numgold.runtime.pools import pools_at

            self.cleanups.enter_context(pools_at(self.width))
            self.cleanups.enter_context(starting_at(self.width))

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
            from pytest_numgold.runtime.pools import pools_not_at

            self.unresized_pools = pools_not_at(self.width, self.test.spawning.widths())

    def end_call(self) -> None:
        self._call_ended = True

    def hear(self, report: pytest.TestReport) -> None:
        """Subtests report too, before the call itself does. A gap may fail the report."""
        self.passed &= not report.failed
        self._expected_failure |= hasattr(report, "wasxfail")
        self._seconds += report.duration
        self._in_full &= report.passed
        if report.when == "call":
            self._called = report.passed and not self._expected_failure
        if report.when == "teardown" or (report.when == "call" and self._call_ended):
            self._look_for_gaps(at_end=report.when == "teardown")
            gaps = [notice for notice in self.test.notices if notice.is_gap]
            if gaps and self.test.context.policy.strict and self._is_green and report.passed:
                from pytest_numgold.report.notices import strict_failure_text

                report.outcome, report.longrepr = "failed", strict_failure_text(gaps)
                self.passed = False

    @property
    def _is_green(self) -> bool:
        return self.passed and not self._expected_failure

    def _look_for_gaps(self, *, at_end: bool) -> None:
        test, in_child = self.test, self.strays.child_asserted()
        if not self._is_green or test.context.role is Role.CHILD:
            return
        # Its fixtures may still assert as they are torn down.
        complete = at_end and self._called and self._in_full and test.may_have_unreached_entries()
        if not (in_child or test.errors or complete):
            return
        from pytest_numgold.golden import gaps

        found = [gaps.CHILD_PROCESS] if in_child else []
        found += [*gaps.swallowed(test), *(gaps.unreached(test) if complete else ())]
        test.notices += [notice for notice in found if notice not in test.notices]

    def outcome(self) -> Outcome:
        test = self.test
        return Outcome(
            key=self.key,
            home=(str(test.context.owner.root), str(test.context.files.root)),
            golden=test.key,
            position=self.position,
            nodeid=self.item.nodeid,
            width=self.width,
            selected_widths=self.item.stash.get(SELECTED_WIDTHS, [self.width]),
            planned_widths=self.item.stash.get(PLANNED_WIDTHS, []),
            passed=self.passed and self._called,
            skipped=self.passed and not self._called,
            seconds=self._seconds,
            unresized_pools=self.unresized_pools,
            environment=self.environment,
            checks=test.checks if test.context.policy.report else [*map(_slimmed, test.checks)],
            observations=test.observations,
            notices=test.notices,
            explanations=test.explanations,
        )


def _slimmed(check: Check) -> Check:
    """Down to what the summary needs."""
    closest = check.closest
    check.differences = [closest] if closest and closest.share else []
    check.environment, check.digests = {"device": check.environment["device"]}, {}
    return check
