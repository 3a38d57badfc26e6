"""Implements pytest's hooks around each test, in whichever process runs it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Generator
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import pytest
from msgspec.structs import replace

from pytest_numgold.check import current
from pytest_numgold.check.context import Context, Role
from pytest_numgold.check.current import Repeat, RunningTest
from pytest_numgold.check.threads import MAILBOX_VARIABLE, Origin, ThreadWatcher, watching
from pytest_numgold.environment.matching import on_accelerator
from pytest_numgold.plugin import internals
from pytest_numgold.plugin.collection import CollectedTests, key_of
from pytest_numgold.plugin.failures import error_of
from pytest_numgold.plugin.markers import deterministic_seed, golden_options, require_keys_to_match
from pytest_numgold.plugin.repeats import REPEATS, RepeatedTest
from pytest_numgold.plugin.widths import PLANNED_WIDTHS, SELECTED_WIDTHS, WIDTH
from pytest_numgold.results import Check, TestError, TestRun
from pytest_numgold.runtime.fixed import starting_at
from pytest_numgold.runtime.gpus import GpuUse, as_running_test, gpu_started
from pytest_numgold.runtime.variables import started_xla_backends, variables_set
from pytest_numgold.runtime.working_tree import as_in_working_tree

__tracebackhide__ = True

if TYPE_CHECKING:
    from pytest_numgold.environment.fields import Environment


# This attribute of a teardown report carries a TestRun. Unlike user_properties, it stays out of
# JUnit XML.
ATTRIBUTE = "numgold"


class Runner:
    """Sets up the width and the running test for the assertions, and reports what they did."""

    def __init__(self, config: pytest.Config, context: Context) -> None:
        self.config = config
        self.settings = context.settings
        self.context = context
        self.collection = CollectedTests(context, has_one_folder=self.settings.has_one_folder)
        self.threads = ThreadWatcher(context.root)
        self._attempt: Attempt | None = None
        self._setup_error: Exception | None = None
        self._environments: list[Environment] = []
        self._gpus: dict[object, set[str]] = {}  # that each file and shared fixture has used

    def pytest_sessionstart(self) -> None:
        stack = ExitStack()
        self.config.add_cleanup(stack.close)
        stack.enter_context(watching(self.threads))
        stack.enter_context(variables_set({MAILBOX_VARIABLE: self.threads.mailbox}))
        stack.callback(self._end_interrupted_test)

    def _end_interrupted_test(self) -> None:
        """Clean up after a test whose teardown never came. Its width must not outlive pytest."""
        if self._attempt:
            self._attempt.cleanups.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        use = GpuUse()
        report = yield
        if isinstance(collector, pytest.File) and (used := use.used):
            self._gpus[collector.path] = used
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.threads.share_threads(before=set())
        if self.settings.records:
            # Hypothesis draws on constants of loaded modules, and now every worker has the same.
            for item in session.items:
                if draw := getattr(getattr(item, "obj", None), "numgold_draw", None):
                    with suppress(Exception):  # the test itself will raise it again
                        draw()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        if self.settings.repeat > 1 and self.context.role is not Role.CHILD:
            item.stash[REPEATS] = repeats = RepeatedTest(item)
            repeats.run_extra(self.settings.repeat)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        try:
            self.begin(item)
        except Exception as error:  # noqa: BLE001
            self._setup_error = error
        yield

    # Raised inside the other plugins' wrappers, whose teardown needs their setup to have begun.
    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_raise_setup_error(self) -> None:
        error = self._setup_error
        self._setup_error = None
        if error:
            raise error

    def begin(self, item: pytest.Item) -> None:
        """Make a test the running one."""
        collected, case = self.collection.locate(item)
        repeats = item.stash.get(REPEATS, None)
        test = RunningTest(
            collected,
            key=case.golden,
            case=case.name,
            width=item.stash.get(WIDTH, None),
            marked=partial(golden_options, item),
            repeat=Repeat(repeats.values, item is repeats.item) if repeats else None,
        )
        test.gpus.inherited = partial(self._gpus_before, item)
        self._attempt = Attempt(
            item, key_of(item, self.context.root), case.position, test, self.threads
        )
        self._attempt.begin(always_deterministic=self.settings.deterministic)

    def _gpus_before(self, item: pytest.Item) -> set[str]:
        """Return the GPUs that a test's module and its shared fixtures used as they were set up."""
        owners = (item.path, *internals.fixture_definitions(item)) if self._gpus else ()
        return {gpu for owner in owners for gpu in self._gpus.get(owner, ())}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            if self._attempt:
                self._attempt.start_determinism()
            return (yield)
        self._enter_wide_fixture(fixturedef.argname)
        threads = set(threading.enumerate())
        use = GpuUse()
        try:
            return (yield)
        finally:
            if used := use.used:
                self._gpus[fixturedef] = used
            else:
                self._gpus.pop(fixturedef, None)
            self.threads.share_threads(before=threads)
            self.pytest_fixture_post_finalizer(fixturedef)
            # The last finalizer added runs first, just before the fixture's own teardown.
            request.addfinalizer(partial(self._enter_wide_fixture, fixturedef.argname))

    def _enter_wide_fixture(self, name: str) -> None:
        """Note that a fixture with a scope wider than one test is being set up or torn down."""
        if self._attempt:
            self._attempt.test.wide_fixtures.append(name)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if self._attempt and fixturedef.argname in self._attempt.test.wide_fixtures:
            self._attempt.test.wide_fixtures.remove(fixturedef.argname)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        attempt = self._attempt
        if attempt is None:
            return (yield)
        attempt.start_determinism()
        try:
            yield
        finally:
            attempt.end_call()
        attempt.test.raise_thread_failure()
        if attempt.test.paths:
            require_keys_to_match(item, attempt.test.paths)
        if repeats := item.stash.get(REPEATS, None):
            repeats.end_call(item, set(attempt.test.names))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        attempt = self._attempt
        if attempt is None:
            return (yield)
        with attempt.cleanups:
            if nextitem is not None and nextitem.stash.get(WIDTH, None) != attempt.width:
                attempt.cleanups.callback(internals.tear_down_fixtures, item.session)
            is_rerun = self.context.role is Role.CHILD
            if (attempt.width is not None or self.context.staging) and not is_rerun:
                attempt.cleanups.callback(self._look_at_process, attempt)
            yield
            if attempt.passed:
                attempt.test.raise_thread_failure()

    def _look_at_process(self, attempt: Attempt) -> None:
        """Read the pools at the end of a test, and the environment if a recording needs it."""
        news = None
        if self.settings.records and not attempt.test.is_extra_repeat:
            environment = self.context.environment(set())
            if environment not in self._environments:
                self._environments.append(environment)
                news = environment
        attempt.look_at_process(news)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        attempt = self._attempt
        if attempt is None or attempt.item is not item:
            return report
        attempt.on_report(report)
        if report.failed and self.settings.report:
            attempt.errors.append(error_of(report, call, self.context.root))
        if report.when == "teardown":
            self._attempt = None
            test = attempt.test
            if test.repeat and test.repeat.is_last and attempt.passed:
                test.repeat.values.clear()
            is_wanted = self.context.staging or self.settings.explain or self.settings.report
            if (
                is_wanted
                or test.names
                or test.accuracies
                or test.notices
                or test.explanations
                or attempt.unresized_pools
            ):
                setattr(report, ATTRIBUTE, attempt.result())
        return report


class Attempt:
    """Follows one pass of an item through setup, call and teardown."""

    def __init__(
        self, item: pytest.Item, key: str, position: int, test: RunningTest, threads: ThreadWatcher
    ) -> None:
        self.item = item
        self.test = test
        self.position = position
        self.threads = threads
        self.key = key
        self.width = test.width
        self.cleanups = ExitStack()  # run after its teardown
        self.passed = True
        self.errors: list[TestError] = []
        self.unresized_pools = ""
        self.environment: Environment | None = None
        self._seed: int | None = None
        self._called = False
        self._in_full = True
        self._seconds = 0.0
        self._call_ended = False
        self._expected_failure = False

    def begin(self, *, always_deterministic: bool) -> None:
        """Set the running test and its width, until `cleanups` is closed."""
        # Not back to None, since this pytest may itself be running inside a test.
        self.cleanups.callback(setattr, current, "running", current.running)
        self.cleanups.callback(self.threads.end_test, Origin(self.key, self.item.nodeid))
        current.running = self.test
        self.cleanups.enter_context(as_running_test(self.test.gpus))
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
        """Seed the test, if it asks for that.

        This comes after the wider fixtures, whose draws only the first of their tests would see.
        """
        if self._seed is not None:
            from pytest_numgold.runtime.determinism import deterministic

            seed = self._seed
            self._seed = None
            stack = ExitStack()
            stack.enter_context(deterministic(seed))
            self.item.addfinalizer(stack.close)

    def look_at_process(self, environment: Environment | None) -> None:
        """Note the state at the test's end. `environment` is given if it is new to a recording."""
        self.environment = environment
        if self.width is not None:
            from pytest_numgold.runtime.pools import pools_not_at

            self.unresized_pools = pools_not_at(self.width, self.test.spawning.widths())

    def end_call(self) -> None:
        self._call_ended = True

    def on_report(self, report: pytest.TestReport) -> None:
        """Take in the report of one phase.

        Subtests report too, before the call itself does. A gap may fail the report.
        """
        self.passed &= not report.failed
        self._expected_failure |= hasattr(report, "wasxfail")
        self._seconds += report.duration
        self._in_full &= report.passed
        if report.when == "call":
            self._called = report.passed and not self._expected_failure
        is_strict = self.test.context.settings.strict
        if report.when == "teardown" or (is_strict and report.when == "call" and self._call_ended):
            self._look_for_gaps(at_end=report.when == "teardown")
            gaps = [notice for notice in self.test.notices if notice.is_gap]
            if gaps and is_strict and self._is_green and report.passed:
                from pytest_numgold.report.notices import strict_failure_text

                report.outcome = "failed"
                report.longrepr = strict_failure_text(gaps)
                self.passed = False

    @property
    def _is_green(self) -> bool:
        return self.passed and not self._expected_failure

    def _look_for_gaps(self, *, at_end: bool) -> None:
        """Add a notice for each check that a passing test has swallowed or never reached."""
        test = self.test
        in_child = self.threads.child_asserted()
        if not self._is_green or test.context.role is Role.CHILD:
            return
        # Its fixtures may still assert as they are torn down.
        complete = at_end and self._called and self._in_full and test.may_have_unreached_entries()
        if not (in_child or test.errors or complete):
            return
        from pytest_numgold.check import gaps

        found = []
        if in_child:
            found.append(gaps.CHILD_PROCESS)
        found += gaps.swallowed(test)
        if complete:
            found += gaps.unreached(test)
        test.notices += [notice for notice in found if notice not in test.notices]

    def result(self) -> TestRun:
        """Return all that the controller needs to know of this attempt."""
        test = self.test
        settings = self.test.context.settings
        is_needed_whole = settings.report or settings.reruns_failures
        return TestRun(
            test=self.key,
            goldens=(
                as_in_working_tree(str(test.context.owner.root)),
                as_in_working_tree(str(test.context.files.root)),
            ),
            golden=test.key,
            case=test.case,
            position=self.position,
            nodeid=self.item.nodeid,
            width=self.width,
            selected_widths=self.item.stash.get(SELECTED_WIDTHS, (self.width,)),
            planned_widths=self.item.stash.get(PLANNED_WIDTHS, ()),
            passed=self.passed and self._called,
            skipped=self.passed and not self._called,
            is_xfail=self._expected_failure,
            errors=self.errors or (),
            seconds=self._seconds,
            has_torch="torch" in sys.modules,
            has_jax=bool(started_xla_backends()),
            accuracies=test.accuracies or (),
            has_gpu=bool(test.gpus.used) or any(on_accelerator(x.environment) for x in test.checks),
            has_started_gpu=gpu_started(),
            unresized_pools=self.unresized_pools,
            environment=self.environment,
            checks=test.checks if is_needed_whole else tuple(map(_slimmed, test.checks)),
            captures=test.captures or (),
            notices=test.notices or (),
            tolerance_notices=test.tolerance_notices,
            disagreement=test.disagreement,
            live_captures=test.live_captures or (),
            explanations=test.explanations or (),
            watched=test.watched,
        )


def _slimmed(check: Check) -> Check:
    """Cut a check down to what the summary needs."""
    device = check.environment["device"]
    if check.passed and check.method == "bitwise":
        return _bitwise_pass(device)
    closest = check.closest
    differences = [closest] if closest and closest.share else []
    return replace(check, differences=differences, environment={"device": device})


@cache
def _bitwise_pass(device: str) -> Check:
    """Return one shared record for all bitwise passes on a device."""
    return Check(name="", method="bitwise", passed=True, environment={"device": device})
