"""The plugin describes the running test to the assertions here. This module imports no NumPy."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from pytest_numgold.check import threads
from pytest_numgold.check.context import Context
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.errors import GoldenError
from pytest_numgold.runtime.gpus import GpuUse
from pytest_numgold.runtime.real_open import real_files
from pytest_numgold.runtime.start import before_assertions
from pytest_numgold.runtime.subprocesses import Spawning
from pytest_numgold.store.names import manifest_path

if TYPE_CHECKING:
    from pytest_numgold.compare.findings import Explanation
    from pytest_numgold.compare.options import Options
    from pytest_numgold.environment.fields import Environment
    from pytest_numgold.results import Accuracy, Check, Notice, Watched
    from pytest_numgold.store.manifest import Entry, Manifest
    from pytest_numgold.store.staged import StagedCapture
    from pytest_numgold.values.leaf import Leaves

__tracebackhide__ = True

_LONGEST_NAME = 200  # a longer one is more likely a value in the wrong place


class Repeat(NamedTuple):
    """A repeat is one of the runs of a test under `--golden-repeat`."""

    values: dict[str, Leaves]  # of the first run; shared by all
    is_last: bool  # only the last is checked against the golden


class Collected:
    """These are the tests of this run that one goldens folder serves, selected or not."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.keys: set[str] = set()
        self.files: set[str] = set()  # test modules collected without an error or a skip


class RunningTest:
    """This holds one run of one test, and collects what its assertions find."""

    def __init__(
        self,
        collected: Collected,
        *,
        key: str,
        case: str | None,
        width: int | None,
        marked: Callable[[], list[Options]],
        repeat: Repeat | None,
    ) -> None:
        """Start a test. `key` names its golden, which the cases of `across` share."""
        self.collected = collected
        self.context = collected.context
        self.key = key
        self.case = case
        self.width = width
        self.marked = marked
        self.repeat = repeat
        self.spawning = Spawning(width)
        self.gpus = GpuUse()
        self.wide_fixtures: list[str] = []
        self.process = os.getpid()
        self.thread = threading.current_thread()
        self._thread_failure: Exception | None = None
        self.prefix = ""
        self.prefixes_used: set[str] = set()
        self.names: dict[str, None] = {}
        self.paths: set[str] = set()  # of all that it asserted
        self.checks: list[Check] = []
        self.accuracies: list[Accuracy] = []
        self.notices: list[Notice] = []
        self.tolerance_notices: dict[str, list[Notice]] = {}
        self.agreements = 0  # how many calls of `assert_agrees` it has made
        self.disagreement: int | None = None
        self.live_captures: list[StagedCapture] = []
        self.explanations: list[Explanation] = []
        self.errors: dict[str, Exception] = {}  # that its assertions raised, by their names
        self.captures: list[StagedCapture] = []
        # For `--golden-review`.
        self.on_golden: Callable[[str, Leaves], None] | None = None
        self.watched: Watched | None = None
        self._manifests: list[Manifest | None] = []  # holds its own, once that is read
        self._unnamed: dict[str, int] = {}
        self._lock = threading.Lock()

    @property
    def manifest(self) -> Manifest | None:
        """Return the test's manifest, or None if it has none.

        This is no `cached_property`, whose source would fill the report of a damaged golden.
        """
        if not self._manifests:
            with real_files():
                self._manifests.append(self.context.folder.manifest_of(self.key))
        return self._manifests[0]

    def may_have_unreached_entries(self) -> bool:
        """Tell that without reading a manifest, since most tests may have none."""
        if self._manifests:
            return bool(self.manifest and self.manifest.entries.keys() - self.names.keys())
        files = self.context.files
        return self.context.has_goldens and files.size(manifest_path(self.key)) is not None

    def entry(self, name: str) -> Entry | None:
        """Return the entry that the assertion of this name is checked against."""
        return self.context.owner.find(name, self.manifest) if self.manifest else None

    def environment(self, devices: set[str]) -> Environment:
        pools = {f"{name}.threads": width for name, width in self.spawning.widths().items()}
        environment = self.context.environment(devices)
        return environment | pools if pools else environment

    @property
    def is_extra_repeat(self) -> bool:
        return self.repeat is not None and not self.repeat.is_last

    @contextmanager
    def prefixed(self, prefix: str) -> Iterator[None]:
        """Put `prefix` before the name of each assertion in the block."""
        self.prefix = prefix
        try:
            yield
        finally:
            self.prefix = ""

    def note_failure(self, name: str, error: Exception) -> None:
        self.errors[name] = error
        # pytest only warns of an exception in another thread.
        if threading.current_thread() is not self.thread:
            self._thread_failure = error

    def raise_thread_failure(self) -> None:
        failure = self._thread_failure
        self._thread_failure = None
        if failure:
            raise failure

    def claim(self, name: str | None) -> str:
        """Reserve and return the name of the entry that an assertion uses."""
        if self.wide_fixtures:
            raise GoldenError(
                f"assert_golden was called in the fixture {self.wide_fixtures[-1]!r}, which "
                "outlives one test. Call it in the test, or in a function-scoped fixture."
            )
        if name is None:
            name = self._next_number()
        elif not isinstance(name, str):
            raise TypeError(f"a golden's name must be a string, not {type(name).__name__}")
        elif not (name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME):
            raise ValueError(f"a golden's name must be 1 to {_LONGEST_NAME} printable characters")
        elif re.fullmatch(r"#\d+", name):
            raise ValueError(f"the name {name!r} is kept for unnamed calls")
        name = self.prefix + name
        with self._lock:
            if name in self.names:
                raise GoldenError(f"the name {name!r} is used twice in this test")
            self.names[name] = None
            if self.prefix:
                self.prefixes_used.add(self.prefix)
        return name

    def _next_number(self) -> str:
        if threading.current_thread() is not self.thread:
            raise GoldenError(
                "assert_golden needs a name in another thread, where calls have no fixed order"
            )
        self._unnamed[self.prefix] = self._unnamed.get(self.prefix, 0) + 1
        return f"#{self._unnamed[self.prefix]}"


# A ContextVar would be empty in threads, and stale on some async runners.
running: RunningTest | None = None


def require_test(caller: str) -> RunningTest:
    """Return the running test, or raise if the caller doesn't belong to one."""
    activate_plugin()
    test = running
    watcher = threads.in_this_process()
    is_in_child = test.process != os.getpid() if test else watcher is None
    own_thread = test.thread if test else threading.main_thread()
    if is_in_child:
        threads.tell_parent()
        if test:
            raise GoldenError(f"{caller} was called in a child process: return the value")
    elif watcher and threading.current_thread() is not own_thread:
        origin = watcher.origin_of_this_thread()
        if not test or origin:
            watcher.note_late(origin)
            raise GoldenError(
                f"{caller} was called in a thread that outlived its test. Join the thread in the "
                "test, or, if it serves many tests, start it in a fixture of a wider scope."
            )
    if test is None:
        raise GoldenError(
            f"{caller} was called outside a test, or with the numgold plugin disabled. "
            "To compare two live values anywhere, use assert_agrees."
        )
    return test


def agreement_names(number: int) -> tuple[str, str]:
    """Return the names of the expected and the actual value. No golden's has a tab."""
    return f"assert_agrees #{number}, expected", f"assert_agrees #{number}, actual"


def current_defaults() -> Defaults:
    return running.context.settings.defaults if running else Defaults()


def activate_plugin() -> None:
    """Load the rest of the plugin, which stands by in a run that has shown no need for it."""
    if running is None and before_assertions:
        before_assertions[-1]()
