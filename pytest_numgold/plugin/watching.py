"""These hooks watch the tests for a review, in whichever process runs them."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_numgold.capture import names
from pytest_numgold.capture.imports import forgiving_imports, uses_missing_name
from pytest_numgold.capture.listings import Listing, Listings
from pytest_numgold.capture.printed import Printed
from pytest_numgold.capture.sources import Side, TestFiles
from pytest_numgold.check import current
from pytest_numgold.check.context import Context, Role
from pytest_numgold.errors import GitError, UsageError
from pytest_numgold.git import changed_files, merge_base, top_of
from pytest_numgold.plugin import internals
from pytest_numgold.plugin.operands import report_operands
from pytest_numgold.plugin.standby import GENERATORS
from pytest_numgold.rerun.protocol import Replay
from pytest_numgold.results import Watched
from pytest_numgold.runtime.generators import Generators, generator_states
from pytest_numgold.store.layout import path_from
from pytest_numgold.versions.project import own_code
from pytest_numgold.versions.site import sitecustomize

if TYPE_CHECKING:
    from pytest_numgold.capture.recorder import Recorder
    from pytest_numgold.capture.watcher import Watcher

# In a child: what the parent saw of this test, and whether to keep its arrays.
REPLAY = pytest.StashKey[Replay]()
_OWN = ""  # in place of a fixture's name, for the test itself
_MISSING = re.compile("cannot import name|No module named")
_IN_SESSION = Replay(None, "digests")
_real_path = cache(os.path.realpath)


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
        self._last_generators: dict[str, str] = {}
        self._ended: list[Watcher] = []
        self._outcome = names.PASSED
        # The session reads the public values of each edited module once, after it has loaded.
        self._edited: set[str] = set()
        self._read_modules: set[str] = set()
        self._module_count = 0
        if context.settings.review:
            stack = ExitStack()
            stack.enter_context(internals.rewriting_tests("review", after=report_operands))
            config.add_cleanup(stack.close)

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
        if self._is_base and report.failed and _MISSING.search(report.longreprtext):
            with forgiving_imports(lambda file: self._side_of(file) is Side.TESTS):
                return internals.collect_again(collector)
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._generators.unseed()
        if not self._is_child:
            self._edited = _edited_files(self._context)
        for item in session.items:
            if not _is_in_docstring(item):
                self._files.add(item.path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: Any) -> Generator[None]:
        self._item = item if not self._is_child or REPLAY in item.stash else None
        self._watcher, self._ended, self._outcome = None, [], names.PASSED
        original = item.stash.get(REPLAY, _IN_SESSION).original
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
            with watcher.watching() if self._replay.keeps != "nothing" else nullcontext():
                return (yield)
        finally:
            if is_shared:
                self._end(fixturedef.argname, watcher)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if self._item is None:
            return (yield)
        watcher = self._own_watcher()
        recorder = watcher.recorder
        if self._replay.keeps == "nothing":
            return (yield)
        if hasattr(getattr(item, "obj", None), "hypothesis"):
            recorder.left_out[names.DRAWN] = None
            with watcher.noting():
                return (yield)
        printed = Printed()
        try:
            with printed.listening(), watcher.watching(getattr(item, "originalname", "")):
                return (yield)
        finally:
            recorder.add_printed(printed)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Note how the test ended, or the first of its subtests that didn't pass."""
        report = yield  # only after which a case of unittest has its error
        if call.excinfo and call.when != "teardown" and self._outcome == names.PASSED:
            self._outcome = _outcome_of(call.excinfo)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: Any) -> Generator[None]:
        # Which fixtures end here depends on the next test, so their values can't be paired.
        is_noted = self._item and self._edited
        try:
            with self._own_watcher().noting() if is_noted else nullcontext():
                return (yield)
        finally:
            if self._item and current.running:
                watcher = self._own_watcher()
                modules = self._add_modules(watcher.recorder)
                watcher.recorder.add_outcome(self._outcome)
                self._end(_OWN, watcher)
                current.running.watched = self._result(item, modules)
            self._item = self._watcher = None

    @property
    def _replay(self) -> Replay:
        assert self._item is not None
        return self._item.stash.get(REPLAY, _IN_SESSION)

    def _own_watcher(self) -> Watcher:
        """Return the test's watcher, which begins after the fixtures that tests share."""
        if self._watcher is None:
            self._watcher = self._begin(_OWN)
            if current.running:
                current.running.on_golden = self._watcher.recorder.add_golden
        return self._watcher

    def _begin(self, owner: str) -> Watcher:
        from pytest_numgold.capture.recorder import Recorder
        from pytest_numgold.capture.watcher import Watcher

        assert self._item is not None
        original, keeps = self._replay
        if original is None:
            self._states[owner] = sys.intern(self._listings.put(generator_states()))
        elif states := self._listings.get(original.generators.get(owner, "none")):
            self._generators.restore(states)
        file = str(self._item.path) if owner == _OWN else ""
        recorder = Recorder(
            self._listings, keep_arrays=keeps == "arrays", original=self._original_listing(owner)
        )
        # Edits are matched with the functions of the working tree.
        needs_functions = not self._is_base if self._is_child else bool(self._edited)
        return Watcher(file, self._side_of, recorder, needs_functions=needs_functions)

    def _end(self, owner: str, watcher: Watcher) -> None:
        self._ended.append(watcher)
        self._values.pop(owner, None)
        if listing := watcher.recorder.finish():
            self._values[owner] = self._listings.put_listing(listing, watcher.recorder.pickles)

    def _original_listing(self, owner: str) -> Listing | None:
        """Return what a test or a fixture gave in the session, or None if this is the session."""
        if (original := self._replay.original) is None:
            return None
        name = original.listings.get(owner)
        return self._listings.listing(name) if name else {}

    def _add_modules(self, recorder: Recorder) -> Sequence[tuple[str, str]]:
        """Add the public values of the edited modules that fall to this test, and return those."""
        original, keeps = self._replay
        modules = original.modules if original else self._new_modules()
        of_project = [x for x, file in modules if not self._files.is_loaded(Path(file))]
        for name in of_project if keeps != "nothing" else ():
            # This process may not have imported it, and the base may lack it.
            with suppress(Exception, pytest.skip.Exception):
                recorder.add_module(import_module(name))
        return modules

    def _new_modules(self) -> Sequence[tuple[str, str]]:
        if not self._edited or self._module_count == len(sys.modules):
            return ()
        self._module_count = len(sys.modules)
        found = {}
        for module in (x for x in list(sys.modules.values()) if issubclass(type(x), ModuleType)):
            variables = object.__getattribute__(module, "__dict__")  # which loads no lazy one
            name, file = variables.get("__name__"), variables.get("__file__")
            if type(file) is str and name not in self._read_modules:
                self._read_modules.add(name)
                if self._side_of(file) is not Side.OTHER and self._is_edited(file):
                    found[name] = self._source_of(file)
        return tuple(sorted(found.items()))

    def _is_edited(self, file: str) -> bool:
        return _real_path(self._source_of(file)) in self._edited

    def _result(self, item: Any, modules: Sequence[tuple[str, str]]) -> Watched:
        owners = [*internals.fixtures_used(item), _OWN]
        functions = set[tuple[str, int]]().union(*(x.functions for x in self._ended))
        if not self._is_child:
            functions = {x for x in functions if self._edited and self._is_edited(x[0])}
        recorders = [watcher.recorder for watcher in self._ended]
        generators = {x: self._states[x] for x in owners if x in self._states}
        if generators != self._last_generators:  # most tests draw nothing, and can share one dict
            self._last_generators = generators
        return Watched(
            listings={x: self._values[x] for x in owners if x in self._values},
            generators=self._last_generators,
            examples=item.dtest.examples if _is_in_docstring(item) else (),
            functions=tuple((self._source_of(file), line) for file, line in functions),
            modules=modules,
            has_compiled=any(watcher.has_compiled for watcher in self._ended),
            unreadable=tuple(sum((x.unreadable for x in recorders), Counter()).items()),
            left_out=tuple(text for recorder in recorders for text in recorder.left_out),
        )


def _edited_files(context: Context) -> set[str]:
    """Return the Python files that differ from the base's. Against another Python, none does."""
    with suppress(GitError, UsageError):
        top = top_of(context.root)
        commit = merge_base(top, str(context.settings.review), "")
        return {str(top / file) for file in changed_files(top, commit) if file.endswith(".py")}
    return set()


def _outcome_of(error: pytest.ExceptionInfo[BaseException]) -> str:
    if isinstance(error.value, pytest.skip.Exception):
        return names.SKIPPED
    frames = [frame for frame, _ in traceback.walk_tb(error.tb)]
    if not isinstance(error.value, AssertionError) or any(map(uses_missing_name, frames)):
        return names.RAISED
    # Where pytest or unittest misses an error or a warning, no number is at fault.
    is_pytests = str(frames[-1].f_globals.get("__name__")).startswith("_pytest.")
    is_unittests = frames[-1].f_code.co_name == "_raiseFailure"
    return names.RAISED if is_pytests or is_unittests else names.FAILED


def _is_in_docstring(item: pytest.Item) -> bool:
    """Tell a doctest in a module, the rest of which is the project's code."""
    return isinstance(item, pytest.DoctestItem) and item.path.suffix == ".py"
