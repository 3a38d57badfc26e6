"""pytest's hooks around each test, in whichever process runs it."""

from __future__ import annotations

import threading
from collections.abc import Generator
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_numgold.golden.context import Context, Role
from pytest_numgold.golden.running import Repeat, RunningTest
from pytest_numgold.golden.strays import MAILBOX_VARIABLE, ThreadWatcher, watching
from pytest_numgold.plugin import internals, markers, outcome
from pytest_numgold.plugin.attempt import Attempt
from pytest_numgold.plugin.census import Census
from pytest_numgold.plugin.configured import Settings
from pytest_numgold.plugin.keys import key_of
from pytest_numgold.plugin.matrix import WIDTH
from pytest_numgold.plugin.repeats import Repeats
from pytest_numgold.runtime.variables import variables_set

if TYPE_CHECKING:
    from pytest_numgold.environment.fields import Environment
    from pytest_numgold.golden.against import Baseline

__tracebackhide__ = True


BASELINE: pytest.StashKey[Baseline] = pytest.StashKey()
REPEATS: pytest.StashKey[Repeats] = pytest.StashKey()


class Runner:
    def __init__(self, config: pytest.Config, settings: Settings, context: Context) -> None:
        self.config, self.settings, self.context = config, settings, context
        self.census = Census(context, is_only_home=settings.is_only_home)
        self.strays = ThreadWatcher(context.root)
        self._attempt: Attempt | None = None
        self._setup_error: Exception | None = None
        self._environments: list[Environment] = []

    def pytest_sessionstart(self) -> None:
        stack = ExitStack()
        self.config.add_cleanup(stack.close)
        stack.enter_context(watching(self.strays))
        stack.enter_context(variables_set({MAILBOX_VARIABLE: self.strays.mailbox}))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.strays.share_threads(before=set())
        if self.settings.policy.records:
            # Hypothesis draws on constants of loaded modules, and now every worker has the same.
            for item in session.items:
                if draw := getattr(getattr(item, "obj", None), "numgold_draw", None):
                    with suppress(Exception):  # the test itself will raise it again
                        draw()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        if self.settings.repeat > 1 and self.context.role is not Role.CHILD:
            item.stash[REPEATS] = repeats = Repeats(item)
            repeats.rehearse(self.settings.repeat)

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
        error, self._setup_error = self._setup_error, None
        if error:
            raise error

    def begin(self, item: pytest.Item) -> None:
        collected, case = self.census.locate(item)
        repeats = item.stash.get(REPEATS, None)
        test = RunningTest(
            collected,
            case.golden,
            case.name,
            item.stash.get(WIDTH, None),
            partial(markers.golden_options, item),
            Repeat(repeats.values, item is repeats.item) if repeats else None,
            item.stash.get(BASELINE, None),
        )
        self._attempt = Attempt(
            item, key_of(item, self.context.root), case.position, test, self.strays
        )
        self._attempt.begin(always_deterministic=self.settings.deterministic)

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
        try:
            return (yield)
        finally:
            self.strays.share_threads(before=threads)
            self.pytest_fixture_post_finalizer(fixturedef)
            # The last finalizer added runs first, just before the fixture's own teardown.
            request.addfinalizer(partial(self._enter_wide_fixture, fixturedef.argname))

    def _enter_wide_fixture(self, name: str) -> None:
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
            markers.require_keys_to_match(item, attempt.test.paths)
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
            if attempt.width is not None or self.context.staging:
                attempt.cleanups.callback(self._look_at_process, attempt)
            yield
            if attempt.passed:
                attempt.test.raise_thread_failure()

    def _look_at_process(self, attempt: Attempt) -> None:
        news = None
        if self.settings.policy.records and not attempt.test.is_rehearsal:
            environment = self.context.environment(set())
            if environment not in self._environments:
                self._environments.append(news := environment)
        attempt.look_at_process(news)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        attempt = self._attempt
        if attempt is None or attempt.item is not item:
            return report
        attempt.hear(report)
        if report.when == "teardown":
            self._attempt, test = None, attempt.test
            if test.repeat and test.repeat.is_last and attempt.passed:
                test.repeat.values.clear()
            is_wanted = self.context.staging or self.context.policy.explain
            if (
                is_wanted
                or test.names
                or test.notices
                or test.explanations
                or attempt.unresized_pools
            ):
                result, travels = attempt.outcome(), self.context.role is Role.WORKER
                setattr(report, outcome.ATTRIBUTE, result.to_builtins() if travels else result)
        return report
