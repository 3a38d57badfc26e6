"""The test that is running, as the plugin describes it to the assertions. Imports no NumPy."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pytest_numgold.compare.rule import Defaults, Rule
from pytest_numgold.errors import GoldenError
from pytest_numgold.golden.policy import Policy
from pytest_numgold.store.files import Files

if TYPE_CHECKING:
    from pytest_numgold.compare.records import Check
    from pytest_numgold.environment.record import Environment
    from pytest_numgold.store.folder import Folder
    from pytest_numgold.store.manifest import Manifest
    from pytest_numgold.store.staged import Observation
    from pytest_numgold.values.leaf import Leaves

__tracebackhide__ = True

_LONGEST_NAME = 200


class Project:
    """What all the tests of one process share."""

    def __init__(
        self, policy: Policy, root: Path, files: Files, own_fields: Callable[[], Environment]
    ) -> None:
        self.policy, self.root, self.files = policy, root, files
        self.staging: Files | None = None
        self._own_fields = own_fields

    @cached_property
    def folder(self) -> Folder:
        from pytest_numgold.store.folder import Folder

        return Folder(self.files)

    def environment(self, devices: set[str]) -> Environment:
        from pytest_numgold.environment.reading import package_versions, read_environment

        packages = package_versions(self.policy.packages)
        return read_environment(devices) | packages | self._own_fields()


class RunningTest:
    def __init__(
        self, project: Project, key: str, marked: Callable[[], tuple[Rule, bool | None]]
    ) -> None:
        self.project, self.key, self.marked = project, key, marked
        # A repeat only remembers its values, and a probe only stages them.
        self.role: Literal["test", "repeat", "probe"] = "test"
        self.earlier_repeat: dict[str, Leaves] | None = None
        self.wide_fixtures: list[str] = []
        self.process = os.getpid()
        self.thread = threading.current_thread()
        self.thread_failure: Exception | None = None
        self.prefix = ""
        self.prefixes_used: set[str] = set()
        self.names: dict[str, None] = {}
        self.checks: list[Check] = []
        self.observations: list[Observation] = []
        self._unnamed: dict[str, int] = {}
        self._lock = threading.Lock()

    @cached_property
    def manifest(self) -> Manifest | None:
        return self.project.folder.manifest_of(self.key)

    def claim(self, name: str | None) -> str:
        """The entry that an assertion of this name uses."""
        if self.wide_fixtures:
            raise GoldenError(
                f"assert_golden was called in the fixture {self.wide_fixtures[-1]!r}, which "
                "outlives one test. Call it in the test, or in a function-scoped fixture."
            )
        if os.getpid() != self.process:
            raise GoldenError("assert_golden was called in a child process: return the value")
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
current: RunningTest | None = None


def require_test(caller: str) -> RunningTest:
    if current is None:
        raise GoldenError(
            f"{caller} was called outside a test, or with the numgold plugin disabled. "
            "To compare two live values anywhere, use assert_agrees."
        )
    return current


def current_defaults() -> Defaults:
    return current.project.policy.defaults if current else Defaults()
