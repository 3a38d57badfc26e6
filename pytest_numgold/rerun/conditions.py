"""These records say how tests are run again, and so how many children may run at once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_numgold.rerun.protocol import Kept
from pytest_numgold.results import TestRun
from pytest_numgold.versions.checkout import Checkout
from pytest_numgold.versions.interpreter import Interpreter


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """These say how to run a test again."""

    checkout: Checkout | None = None  # None for the working tree
    python: Interpreter | None = None  # in place of this one
    variables: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, object] = field(default_factory=dict)  # of pytest
    # Calls with one number share a process, until `finish`. Otherwise each call gets a new one.
    replica: int | None = None
    may_fork: bool = False
    reports: bool = False  # it checks its goldens and sends pytest's reports, as a worker does
    width: int | None = None  # in place of each test's own
    # A context manager to run each test in. What it gives comes back as `observed`.
    instrument: AbstractContextManager[Any] | None = None
    # One that is entered once, as the process starts, so that it covers the imports too.
    process_instrument: AbstractContextManager[Any] | None = None
    forgives: bool = False  # a test goes on past a failing assertion
    after_earlier_tests: bool = False
    shares_fixtures: bool = True  # if not, each test sets up all of its own
    only_their_files: bool = False  # no other test module is collected, or has its tests run
    watch: Kept | None = None  # what to keep of the values, for a review
    # The child calls these in place of the tests, and each may take `grace` seconds.
    errands: Sequence[Callable[[], Any]] | None = None
    # A test may take this many times as long as it did, and some seconds more.
    slowdown: float = 100
    grace: float = 60


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """This is how pytest was started. A child gets the same, since a conftest may need it."""

    arguments: list[str]
    folder: Path
    variables: Mapping[str, str]  # before any conftest had changed them
    options: Mapping[str, object]  # that a child would otherwise choose for itself
    basetemp: Callable[[], Path]
    cache: Callable[[str], Path | None]  # a folder that lasts, unless pytest's cache is off
    say: Callable[[str], None]  # shows a line of progress
    cores: int  # this process's share


Batch = tuple[Sequence[TestRun], Conditions]


def children_at_once(batches: Sequence[Batch], cores: int) -> int:
    """Return how many children may run these batches side by side."""
    for tests, conditions in batches:
        # A GPU's memory may not hold the model twice.
        if any(test.has_gpu or test.has_started_gpu for test in tests):
            return 1
        # This is the last resort for tests that didn't repeat, which may share a port or a lock.
        if conditions.after_earlier_tests:
            return 1
    # A last child alone would leave the other cores idle for as long as all the rest took.
    if cores > 1 and len(batches) == cores + 1:
        return cores + 1
    return cores
