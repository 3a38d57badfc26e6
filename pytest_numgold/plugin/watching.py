"""These hooks watch the tests for a review, in whichever process runs them."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Generator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_numgold.capture.imports import forgiving_imports
from pytest_numgold.capture.listings import Listings
from pytest_numgold.capture.parts import named_like
from pytest_numgold.capture.sources import Side, TestFiles
from pytest_numgold.check import current
from pytest_numgold.check.context import Context, Role
from pytest_numgold.plugin import internals
from pytest_numgold.plugin.standby import GENERATORS
from pytest_numgold.rerun.protocol import Replay
from pytest_numgold.results import Watched
from pytest_numgold.runtime.generators import Generators, generator_states
from pytest_numgold.store.layout import path_from
from pytest_numgold.versions.project import own_code
from pytest_numgold.versions.site import sitecustomize

if TYPE_CHECKING:
    from pytest_numgold.capture.watcher import Watcher

# In a child: what the parent saw of this test, and whether to keep its arrays.
REPLAY = pytest.StashKey[Replay]()
_OWN = ""  # in place of a fixture's name, for the test itself


def files_of_tests(config: pytest.Config, root: Path) -> TestFiles:
    files = TestFiles(root, config.getini("python_files"))
    if config.inipath:
        files.add(config.inipath)
    return files


class Watching:
    """This plugin runs each test, and each fixture that tests share, under a `Watcher`."""

    def __init__(self, config: pytest.Config, context: Context) -> None:
        assert context.staging is not None
        self._context = context
        self._listings = Listings(context.staging)
        self._is_child = context.role is Role.CHILD
        # Only a review starts the generators alike. An explanation just asks what a test calls.
        self._generators = config.stash.get(GENERATORS, None) or Generators()
        self._files = files_of_tests(config, context.root)
        self._is_base = sitecustomize.CHECKOUT in os.environ
        own = None if self._is_base else own_code(context.root)
        self._source_of: Callable[[str], str] = own.source_of if own else str
        self._side_of = cache(lambda file: self._files.side_of(self._source_of(file)))
        self._item: pytest.Item | None = None
        self._watcher: Watcher | None = None
        # Of the test and of each shared fixture as it was last set up: its files in `_listings`.
        self._values: dict[str, str] = {}
        self._states: dict[str, str] = {}
        self._ended: list[Watcher] = []
        self._functions: set[tuple[str, int]] = set()
        self._module_count = 0

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Let each module draw what it drew in the parent, although a child imports fewer."""
        if isinstance(collector, pytest.File):
            name = f"generators of {path_from(self._context.root, collector.path)}"
            if not self._is_child:
                self._listings.put(generator_states(), name)
            elif states := self._listings.get(name):
                self._generators.restore(states)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Forgive a missing name, but only at a second try, since a module may catch the error."""
        report = yield
        if self._is_base and report.failed and "cannot import name" in report.longreprtext:
            with forgiving_imports(lambda file: self._side_of(file) is Side.TESTS):
                return internals.collect_again(collector)
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._generators.unseed()
        for item in session.items:
            if not _is_in_docstring(item):
                self._files.add(item.path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: Any) -> Generator[None]:
        self._item = item if not self._is_child or REPLAY in item.stash else None
        self._watcher, self._ended = None, []
        original, _ = item.stash.get(REPLAY, (None, False))
        if original and _is_in_docstring(item):
            item.dtest.examples = original.examples
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if self._item is None:
            return (yield)
        is_shared = request.scope != "function"
        watcher = self._begin(fixturedef.argname) if is_shared else self._own_watcher()
        try:
            with watcher.watching():
                return (yield)
        finally:
            if is_shared:
                self._end(fixturedef.argname, watcher)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if self._item is None:
            return (yield)
        watcher = self._own_watcher()
        if hasattr(getattr(item, "obj", None), "hypothesis"):
            watcher.left_out["its values, since Hypothesis draws other inputs in each run"] = None
            return (yield)
        with watcher.watching():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: Any) -> Generator[None]:
        try:
            return (yield)
        finally:
            if self._item and current.running:
                self._end(_OWN, self._own_watcher())
                current.running.watched = self._result(item)
            self._item = self._watcher = None

    def _own_watcher(self) -> Watcher:
        """Return the test's watcher, which begins after the fixtures that tests share."""
        if self._watcher is None:
            self._watcher = self._begin(_OWN)
            if current.running:
                current.running.on_golden = self._watcher.add_golden
        return self._watcher

    def _begin(self, owner: str) -> Watcher:
        from pytest_numgold.capture.watcher import Watcher

        assert self._item is not None
        original, keep_arrays = self._item.stash.get(REPLAY, (None, False))
        if original is None:
            self._states[owner] = self._listings.put(generator_states())
        elif states := self._listings.get(original.generators.get(owner, "none")):
            self._generators.restore(states)
        file = str(self._item.path) if owner == _OWN else ""
        return Watcher(file, self._side_of, self._listings, keep_arrays=keep_arrays)

    def _end(self, owner: str, watcher: Watcher) -> None:
        self._ended.append(watcher)
        self._values.pop(owner, None)
        assert self._item is not None
        listing, (original, _) = watcher.listing, self._item.stash.get(REPLAY, (None, False))
        if original and owner in original.listings:
            listing = named_like(listing, self._listings.listing(original.listings[owner]))
        if listing:
            self._values[owner] = self._listings.put_listing(listing)

    def _result(self, item: Any) -> Watched:
        owners = [_OWN, *internals.fixtures_used(item)]
        functions = self._new_modules().union(*(x.functions for x in self._ended))
        if not self._is_child:  # whose parent has to know what each test calls
            functions -= self._functions
            self._functions |= functions
        return Watched(
            listings={x: self._values[x] for x in owners if x in self._values},
            generators={x: self._states[x] for x in owners if x in self._states},
            examples=item.dtest.examples if _is_in_docstring(item) else (),
            functions=tuple((self._source_of(file), line) for file, line in functions),
            unreadable=tuple(sum((x.unreadable for x in self._ended), Counter()).items()),
            left_out=tuple(text for watcher in self._ended for text in watcher.left_out),
        )

    def _new_modules(self) -> set[tuple[str, int]]:
        if self._is_child or self._module_count == len(sys.modules):
            return set()
        self._module_count = len(sys.modules)
        modules = (x for x in list(sys.modules.values()) if type(x) is ModuleType)
        files = (vars(module).get("__file__") or "<" for module in modules)
        return {(file, 0) for file in files if self._side_of(file) is not Side.OTHER}


def _is_in_docstring(item: pytest.Item) -> bool:
    """Tell a doctest in a module, the rest of which is the project's code."""
    return isinstance(item, pytest.DoctestItem) and item.path.suffix == ".py"
