"""The one way to run tests again. Only hooks get here, and never an assertion."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_numgold.check.context import Context
from pytest_numgold.check.threads import Origin
from pytest_numgold.rerun import coverage
from pytest_numgold.rerun.fork import ForkServer
from pytest_numgold.rerun.process import Child
from pytest_numgold.rerun.protocol import Job, Replay, Rerun, Status, Task
from pytest_numgold.rerun.remote import folders_of
from pytest_numgold.rerun.watchdog import Watchdog
from pytest_numgold.results import Ledger, TestRun
from pytest_numgold.runtime.fixed import variables_for_new_process
from pytest_numgold.runtime.start import process_start
from pytest_numgold.runtime.variables import SHARED_GPU, release_gpu_memory
from pytest_numgold.versions.build import Builder
from pytest_numgold.versions.checkout import Checkout
from pytest_numgold.versions.interpreter import Interpreter
from pytest_numgold.versions.project import change_times, own_code


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """How to run a test again."""

    checkout: Checkout | None = None  # None for the working tree
    python: Interpreter | None = None  # in place of this one
    variables: Mapping[str, str] = field(default_factory=dict)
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
    watch: Literal["digests", "arrays"] | None = None  # what to keep of the values, for a review
    # A test may take this many times as long as it did, and some seconds more.
    slowdown: float = 100
    grace: float = 60


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """How this pytest was started. A child gets the same, since a conftest may need any of it."""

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
        if any(test.has_gpu for test in tests):
            return 1
        # This is the last resort for tests that didn't repeat, which may share a port or a lock.
        if conditions.after_earlier_tests:
            return 1
    return cores


class Reruns:
    """It owns every child of one process."""

    def __init__(
        self, invocation: Invocation, context: Context, ledger: Ledger, watchdog: Watchdog
    ) -> None:
        self.invocation, self.context, self.ledger = invocation, context, ledger
        self.late: list[Origin] = []
        self.scratch, self._watchdog = watchdog.folder, watchdog
        self._children: dict[object, Child] = {}
        self._failed_starts: dict[object, Rerun] = {}
        self._fork_servers: dict[object, ForkServer] = {}
        # As the conftests have left them, which they often do before importing a library.
        self._inherited = {**SHARED_GPU, **os.environ, **process_start().for_children()}
        self._lock, self._is_stopping = threading.Lock(), False
        self._writes_to_tree = False

    def check_out(self, commit: str) -> Checkout:
        """With its extensions. Raises GitError or BuildError."""
        own, invocation = own_code(self.context.root), self.invocation
        assert own is not None

        def builds() -> Path:
            return invocation.cache("numgold-builds") or Path(tempfile.mkdtemp(dir=self.scratch))

        checkout, command = Checkout(own, commit, self.scratch), self.context.settings.build
        checkout.add_products(
            Builder(command, builds, invocation.variables, invocation.say, self._watchdog)
        )
        return checkout

    def run(
        self, tests: Sequence[TestRun], conditions: Conditions, following: str | None = None
    ) -> list[Rerun]:
        """In the order given. The fixtures that the test `following` shares stay set up."""
        order, files = tests, None
        if conditions.only_their_files:
            files = sorted({run.file for run in tests})
        if conditions.after_earlier_tests:
            workers = {run.worker for run in tests}
            history = [run for run in self.ledger.in_order() if run.worker in workers]
            history = [run for run in history if files is None or run.file in files]
            wanted = set(map(id, tests))
            order = history[: max(i for i, run in enumerate(history) if id(run) in wanted) + 1]
        # Any test may be the one that pays for a shared fixture.
        spare = conditions.grace + 2 * self.ledger.slowest
        process: object = object()
        if conditions.replica is not None:
            process = (
                conditions.checkout,
                *conditions.variables.items(),
                conditions.reports,
                conditions.replica,
            )
        keys = [conditions.checkout.key_of(x) if conditions.checkout else x.test for x in order]
        widths, reruns = [conditions.width or run.width for run in order], {}
        for place, run in enumerate(order):
            next_key = following
            if place + 1 < len(order) and conditions.shares_fixtures:
                next_key = keys[place + 1] if widths[place + 1] == widths[place] else None
            task = Task(
                keys[place],
                widths[place],
                next_key,
                conditions.instrument,
                Replay(run.watched, conditions.watch == "arrays") if conditions.watch else None,
            )
            limit = conditions.slowdown * run.seconds + spare
            reruns[id(run)] = self._run(process, task, conditions, limit, files)
        if conditions.replica is None:
            self._finish(process)
        elif child := self._children.get(process):
            child.alarm.pause()
        return [reruns[id(run)] for run in tests]

    def run_all(self, batches: Sequence[Batch]) -> list[list[Rerun]]:
        """Run each batch in a child of its own, side by side as far as that is safe."""
        at_once = children_at_once(batches, self.invocation.cores)
        if at_once == 1 or sum(not conditions.checkout for _, conditions in batches) < 2:
            return self._run_all(batches, at_once)
        if not self._writes_to_tree:
            before = change_times(self.context.root)
            answers = self._run_all(batches, at_once)
            if change_times(self.context.root) == before:
                return answers
            self._writes_to_tree = True
            self.invocation.say("the tests write into the project, so their reruns take turns")
        return self._run_all(batches, 1)

    def _run_all(self, batches: Sequence[Batch], at_once: int) -> list[list[Rerun]]:
        with ThreadPoolExecutor(at_once) as pool:
            try:
                return list(pool.map(lambda batch: self.run(*batch), batches))
            except BaseException:
                self._stop()
                raise

    def finish(self) -> None:
        """Let the children that were kept tear down, and end."""
        for process in list(self._children):
            self._finish(process)

    def close(self) -> None:
        self._stop()
        for child in self._children.values():
            child.close()

    def prepare_forks(
        self, variables: Mapping[str, str], python: Interpreter | None = None
    ) -> None:
        """Have a server import the libraries that are loaded here by now.

        There is one for each set of variables, since libraries read them as they load.
        Only on Linux can it tell whether it is safe to fork.
        """
        if sys.platform != "linux":
            return
        if (key := (python, frozenset(variables.items()))) not in self._fork_servers:
            own, variables = own_code(self.context.root), {**self._inherited, **variables}
            self._fork_servers[key] = ForkServer(
                self.invocation.folder,
                variables,
                own.modules if own else (),
                self._watchdog,
                python,
            )
        self._fork_servers[key].catch_up()

    @property
    def has_forked(self) -> bool:
        return any(server.has_forked for server in self._fork_servers.values())

    def end_forks(self) -> None:
        servers, self._fork_servers = self._fork_servers.values(), {}
        for server in servers:
            server.close()

    def _run(
        self,
        process: object,
        task: Task,
        conditions: Conditions,
        limit: float,
        files: list[str] | None,
    ) -> Rerun:
        for may_fork in (conditions.may_fork, False):
            is_alive = process in self._children and self._children[process].is_alive
            if not is_alive and (
                failure := self._start(process, task, conditions, may_fork, files)
            ):
                return failure
            child = self._children[process]
            rerun = child.run(task, limit)
            if rerun.status is not Status.WRONG_WIDTH:
                break
            self._finish(process)
        return (conditions.checkout and conditions.checkout.breach(child.scratch)) or rerun

    def _start(
        self,
        process: object,
        task: Task,
        conditions: Conditions,
        may_fork: bool,
        files: list[str] | None,
    ) -> Rerun | None:
        """Returns why it didn't start. That stays the answer for this process."""
        if process in self._failed_starts:
            return self._failed_starts[process]
        scratch, checkout = Path(tempfile.mkdtemp(dir=self.scratch)), conditions.checkout
        folder, variables = self.invocation.folder, {**SHARED_GPU, **self.invocation.variables}
        variables |= variables_for_new_process(task.width) if task.width else {}
        variables |= conditions.variables
        if checkout:
            folder, variables = (
                checkout.start_folder(folder),
                checkout.variables(variables, scratch),
            )
        release_gpu_memory()
        key = conditions.python, frozenset(conditions.variables.items())
        with self._lock:
            if self._is_stopping:
                return Rerun(status=Status.INTERRUPTED)
            self._children[process] = child = Child(
                folder=folder,
                variables=variables,
                scratch=scratch,
                server=self._fork_servers.get(key) if may_fork else None,
                watchdog=self._watchdog,
                context=self.context,
                python=conditions.python,
            )
        started = child.start(self._job(conditions, task.width, scratch, files))
        if started.status is Status.PASSED:
            return None
        self._failed_starts[process] = (checkout and checkout.breach(scratch)) or started
        return self._failed_starts[process]

    def _job(
        self, conditions: Conditions, width: int | None, scratch: Path, files: list[str] | None
    ) -> Job:
        basetemp = scratch / "tmp"
        if conditions.reports:  # the tmp_path of a test that fails is kept
            basetemp = Path(
                tempfile.mkdtemp(prefix=f"width{width}-", dir=self.invocation.basetemp())
            )
        job = Job(
            folders=folders_of(self.context),
            arguments=self.invocation.arguments,
            options={**self.invocation.options, "basetemp": os.fspath(basetemp)},
            import_path=list((conditions.python or process_start()).import_path),
            more_files=[],
            only_files=files,
            width=width,
            reports=conditions.reports,
            instrument=conditions.process_instrument,
            forgives=conditions.forgives,
            coverage=coverage.settings(scratch / "coverage") if conditions.reports else None,
        )
        return conditions.checkout.job(job) if conditions.checkout else job

    def _finish(self, process: object) -> None:
        if child := self._children.get(process):
            self.late += child.finish()
            shutil.rmtree(child.scratch, ignore_errors=True)
            del self._children[process]

    def _stop(self) -> None:
        self._is_stopping = True
        self.end_forks()  # another thread may be waiting for a fork
        with self._lock:
            children = list(self._children.values())
        for child in children:
            child.stop()
