"""What a process and its child say to each other."""

from __future__ import annotations

from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pytest_numgold.golden.context import Role
    from pytest_numgold.plugin.base import Base
    from pytest_numgold.plugin.child.tree import Tree
    from pytest_numgold.plugin.outcome import Outcome
    from pytest_numgold.plugin.remote import Brief

STARTUP_SECONDS = 600


class Job(NamedTuple):
    """Sent once, as the child starts."""

    role: Role
    brief: Brief
    arguments: list[str]
    options: dict[str, object]  # to set after the arguments are parsed
    scratch: Path  # the child's own
    width: int | None  # for the pools that are fixed at the start
    tree: Tree | None  # another revision's source, to run in place of the working tree
    base: Base | None
    coverage: dict[str, Any] | None


class Task(NamedTuple):
    """One test at one width."""

    test: str
    width: int | None
    next_test: str | None = None  # at the same width; its fixtures are kept
    # A context manager to run the test in. What it gives comes back as the result's `observed`.
    instrument: Any = None
    time_limit: float | None = None


class Trouble(Enum):
    NO_START = auto()
    ABSENT = auto()  # the child collected no such test
    CRASHED = auto()  # or passed its time limit
    NOT_PASSED = auto()
    WRONG_WIDTH = auto()  # a fixed pool needs a new process
    WRONG_CODE = auto()  # it used code from outside the tree
    EXITED = auto()  # by pytest.exit
    INTERRUPTED = auto()


class Result(NamedTuple):
    trouble: Trouble | None = None
    details: str = ""
    outcome: Outcome | None = None  # from a child that only observes
    reports: tuple[dict[str, Any], ...] = ()  # serialised, from one that works like a worker
    warnings: tuple[tuple[str, str, str, int], ...] = ()
    observed: Any = None


class FileRequest(NamedTuple):
    """From the child of a remote worker, which reaches the goldens through its parent."""

    request: tuple[Any, ...]
