"""Around each test: its width, its determinism, its repeats, and its outcome."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_numgold.golden import running
from pytest_numgold.golden.running import Project, RunningTest
from pytest_numgold.plugin import internals, markers, outcome, startup
from pytest_numgold.plugin.keys import key_of, path_from
from pytest_numgold.plugin.matrix import SELECTED_WIDTHS, WIDTH
from pytest_numgold.plugin.options import Settings
from pytest_numgold.plugin.outcome import Outcome
from pytest_numgold.plugin.own_fields import own_fields
from pytest_numgold.plugin.repeats import REPEATS, run_repeats
from pytest_numgold.store.files import Files

if TYPE_CHECKING:
    from pytest_numgold.compare.records import Check, Environment

__tracebackhide__ = True


class _Attempt:
    """One pass of an item through setup, call and teardown."""

    def __init__(self, item: pytest.Item, test: RunningTest) -> None:
        self.item, self.test = item, test
        self.width = item.stash.get(WIDTH, None)
        self.cleanups = ExitStack()  # run after its teardown
        self.seed: int | None = None
        self.called, self.passed, self.in_full = False, True, True
        self.seconds = 0.0
        self.stragglers = ""
        self.environment: Environment | None = None


class Runner:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self.config, self.settings = config, settings
        fields = cache(partial(own_fields, config))
        self.project = Project(settings.policy, settings.root, Files(settings.golden_dir), fields)
        self.has_goldens = settings.golden_dir.is_dir()
        self.probing = False
        self.package: Callable[[Outcome], object] = lambda outcome: outcome
        self.collected: set[str] = set()
        self.files: set[str] = set()
        self._attempt: _Attempt | None = None
        self._environments: list[Environment] = []

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self.has_goldens:
            self.collected.add(key_of(item, self.project.root))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        is_test_module = (
            isinstance(collector, pytest.Module) and "Doctest" not in type(collector).__name__
        )
        if self.has_goldens and is_test_module and report.passed:
            self.files.add(path_from(self.project.root, collector.path))
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if any(item.get_closest_marker("deterministic") for item in session.items):
            startup.reserve_cublas_workspace(self.config)
        if self.settings.policy.action != "check":
            # Hypothesis draws on constants of loaded modules, and now every worker has the same.
            for item in session.items:
                if draw := getattr(getattr(item, "obj", None), "numgold_draw", None):
                    with suppress(Exception):  # the test itself will raise it again
                        draw()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        if self.settings.repeat > 1:
            run_repeats(item, self.settings.repeat)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        key = key_of(item, self.project.root)
        test = RunningTest(self.project, key, partial(markers.golden_defaults, item))
        repeats = item.stash.get(REPEATS, None)
        if self.probing:
            test.role = "probe"
        elif repeats:
            test.earlier_repeat = repeats.values
            test.role = "test" if item is repeats.item else "repeat"
        self._attempt = attempt = _Attempt(item, test)
        # Not to None, since this pytest may itself be running inside a test.
        attempt.cleanups.callback(setattr, running, "current", running.current)
        running.current = test
        attempt.seed = markers.deterministic_seed(item, self.settings.deterministic)
        if attempt.seed is not None and getattr(self.config.option, "randomly_reset_seed", False):
            # pytest-randomly would reseed between the fixtures and the call.
            self.config.option.randomly_reset_seed = False
            attempt.cleanups.callback(setattr, self.config.option, "randomly_reset_seed", True)
        if attempt.width is not None:
            from pytest_numgold.runtime.width import pools_at

            attempt.cleanups.enter_context(pools_at(attempt.width))
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            self._start_determinism()
            return (yield)
        self._enter_wide_fixture(fixturedef.argname)
        try:
            return (yield)
        finally:
            self.pytest_fixture_post_finalizer(fixturedef)
            # The last finalizer added runs first, just before the fixture's own teardown.
            request.addfinalizer(partial(self._enter_wide_fixture, fixturedef.argname))

    def _enter_wide_fixture(self, name: str) -> None:
        if self._attempt:
            self._attempt.test.wide_fixtures.append(name)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if self._attempt and fixturedef.argname in self._attempt.test.wide_fixtures:
            self._attempt.test.wide_fixtures.remove(fixturedef.argname)

    def _start_determinism(self) -> None:
        """After the wider fixtures, which only the first of their tests would pay draws for."""
        attempt = self._attempt
        if attempt and attempt.seed is not None:
            from pytest_numgold.runtime.determinism import deterministic

            seed, attempt.seed = attempt.seed, None
            stack = ExitStack()
            stack.enter_context(deterministic(seed))
            attempt.item.addfinalizer(stack.close)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        self._start_determinism()
        yield
        self._raise_thread_failure()
        if self._attempt and (repeats := item.stash.get(REPEATS, None)):
            repeats.end_call(item, set(self._attempt.test.names))

    def _raise_thread_failure(self) -> None:
        if self._attempt and (failure := self._attempt.test.thread_failure):
            self._attempt.test.thread_failure = None
            raise failure

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        attempt = self._attempt
        if attempt is None:
            return (yield)
        with attempt.cleanups:
            if nextitem is not None and nextitem.stash.get(WIDTH, None) != attempt.width:
                attempt.cleanups.callback(internals.tear_down_all_fixtures, item)
            if attempt.width is not None or self.project.staging:
                attempt.cleanups.callback(self._look_at_process, attempt)
            yield
            if attempt.passed:
                self._raise_thread_failure()

    def _look_at_process(self, attempt: _Attempt) -> None:
        if attempt.width is not None:
            from pytest_numgold.runtime.width import pools_not_at

            attempt.stragglers = pools_not_at(attempt.width)
        if self.settings.policy.action != "check" and attempt.test.role == "test":
            environment = self.project.environment(set())
            if environment not in self._environments:
                self._environments.append(environment)
                attempt.environment = environment

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        attempt = self._attempt
        if attempt is None or attempt.item is not item:
            return report
        # Subtests report too, before the call itself does.
        attempt.passed &= not report.failed
        attempt.seconds += report.duration
        ordinary_pass = report.passed and not hasattr(report, "wasxfail")
        attempt.in_full &= ordinary_pass
        if report.when == "call":
            attempt.called = ordinary_pass
        if report.when == "teardown":
            self._attempt = None
            if attempt.test.earlier_repeat and attempt.test.role == "test" and attempt.passed:
                attempt.test.earlier_repeat.clear()
            if self._is_news(attempt):
                setattr(report, outcome.ATTRIBUTE, self.package(self._outcome(attempt)))
        return report

    def _is_news(self, attempt: _Attempt) -> bool:
        staging = self.project.staging is not None
        return bool(self.has_goldens or staging or attempt.test.names or attempt.stragglers)

    def _outcome(self, attempt: _Attempt) -> Outcome:
        test = attempt.test
        manifest = vars(test).get("manifest")
        report = self.settings.report is not None
        return Outcome(
            test.key,
            attempt.item.nodeid,
            attempt.width,
            attempt.item.stash.get(SELECTED_WIDTHS, [attempt.width]),
            attempt.passed and attempt.called,
            attempt.in_full,
            attempt.seconds,
            list(test.names),
            manifest is not None and manifest.entries.keys() <= test.names.keys(),
            attempt.stragglers,
            attempt.environment,
            test.checks if report else [_slimmed(check) for check in test.checks],
            test.observations,
        )


def _slimmed(check: Check) -> Check:
    """Down to what the summary needs."""
    closest = check.closest
    check.differences = [closest] if closest and closest.share else []
    check.environment, check.digests = {"device": check.environment["device"]}, {}
    return check
