"""This is the one way to run tests again. Only hooks get here, and never an assertion."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from pytest_numgold.check.context import Context, Role
from pytest_numgold.check.threads import Origin
from pytest_numgold.rerun import coverage
from pytest_numgold.rerun.conditions import Batch, Conditions, Invocation, children_at_once
from pytest_numgold.rerun.export import EarlyExport
from pytest_numgold.rerun.fork import ForkServer
from pytest_numgold.rerun.process import Child
from pytest_numgold.rerun.protocol import AS_BEFORE, Job, Replay, Rerun, Status, Task, case_key
from pytest_numgold.rerun.remote import folders_of
from pytest_numgold.rerun.watchdog import Watchdog
from pytest_numgold.results import Ledger, TestRun
from pytest_numgold.runtime.fixed import variables_for_new_process
from pytest_numgold.runtime.gpus import release_gpu_memory
from pytest_numgold.runtime.start import process_start
from pytest_numgold.runtime.variables import SHARED_GPU
from pytest_numgold.versions.build import Builder
from pytest_numgold.versions.checkout import Checkout
from pytest_numgold.versions.interpreter import Interpreter
from pytest_numgold.versions.project import own_code
from pytest_numgold.versions.sandbox import Sandbox, Sandboxes
from pytest_numgold.versions.site import numgold_journal

# Waking another process costs as much as a small test, so tests of this much time go together.
_GROUP_SECONDS = 0.2
_MOST_FAILED_ERRANDS = 2  # of one batch, since each costs its time limit and a new process


class Reruns:
    """This owns every child of one process.

    Each child runs in a sandbox, except for one that runs a test in place of this process.
    """

    def __init__(
        self, invocation: Invocation, context: Context, ledger: Ledger, watchdog: Watchdog
    ) -> None:
        self.invocation = invocation
        self.context = context
        self.ledger = ledger
        self.late: list[Origin] = []
        self.scratch = watchdog.folder
        self._watchdog = watchdog
        self._children: dict[object, Child] = {}
        self._failed_starts: dict[object, Rerun] = {}
        self._fork_servers: dict[object, ForkServer] = {}
        self._exports: dict[str, EarlyExport] = {}
        # Conftests often set variables before they import a library, so a fork server needs them.
        self._inherited = {**SHARED_GPU, **os.environ, **process_start().for_children()}
        self._lock = threading.Lock()
        self._is_stopping = False
        is_worker = context.role is Role.WORKER
        self._sandboxes = Sandboxes(
            context.root,
            self.scratch,
            goldens=context.files.root,
            staging=context.staging.root if context.staging else None,
            run_id=os.environ.get("PYTEST_XDIST_TESTRUNUID") if is_worker else None,
        )
        journal = self._sandboxes.journal
        watchdog.call_at_end(numgold_journal.__file__, "close", journal, self.scratch.name)

    def prepare_checkout(self, top: Path, commit: str) -> None:
        """Start on the next `check_out` of a commit."""
        self._exports[commit] = EarlyExport(top, commit, self.invocation.variables, self._watchdog)

    def check_out(self, commit: str) -> Checkout:
        """Check out a commit with its extensions, or raise GitError or BuildError."""
        own = own_code(self.context.root)
        assert own is not None
        invocation = self.invocation

        def builds() -> Path:
            return invocation.cache("numgold-builds") or Path(tempfile.mkdtemp(dir=self.scratch))

        command = self.context.settings.build
        builder = Builder(command, builds, invocation.variables, invocation.say, self._watchdog)
        goldens = {Path(run.goldens[1]) for run in self.ledger.in_order() if run.goldens[1]}
        exported = self._exports.pop(commit).wait() if commit in self._exports else None
        checkout = Checkout(own, commit, self.scratch, self._sandboxes.libraries, exported)
        checkout.add_products(builder, {self.context.files.root, *goldens})
        return checkout

    def run(
        self,
        tests: Sequence[TestRun],
        conditions: Conditions,
        following: str | None = None,
        on_progress: Callable[[int], None] = lambda count: None,
    ) -> list[Rerun]:
        """Run tests in the order given. The fixtures that the test `following` shares stay."""
        files = sorted({run.file for run in tests}) if conditions.only_their_files else None
        order = self._with_earlier_tests(tests, files) if conditions.after_earlier_tests else tests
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
        if conditions.errands is not None:
            return self._run_errands(process, conditions, files)
        tasks = _tasks(order, conditions, following)
        reruns: list[Rerun] = []
        for group in _groups(order, is_shared=conditions.replica is not None):
            limit = conditions.slowdown * sum(run.seconds for run in order[group]) + spare
            answers = self._run_group(process, tasks[group], conditions, limit, files)
            if conditions.watch == "digests":  # to keep them all would double the memory
                answers = list(map(_unless_as_before, order[group], answers))
            reruns += answers
            on_progress(len(order[group]))
        if conditions.replica is None:
            self._finish(process)
        elif child := self._children.get(process):
            child.alarm.pause()
        by_test = dict(zip(map(id, order), reruns, strict=True))
        return [by_test[id(run)] for run in tests]

    def _run_errands(
        self, process: object, conditions: Conditions, files: list[str] | None
    ) -> list[Rerun]:
        """Send each errand alone, so that one which ends the process is known."""
        reruns = []
        failures = 0
        for errand in conditions.errands or ():
            rerun = Rerun(status=Status.INTERRUPTED)
            if failures < _MOST_FAILED_ERRANDS:
                task = Task("", None, None, None, errand=errand)
                rerun = self._run(process, task, conditions, conditions.grace, files)
                failures += rerun.status is not Status.PASSED
            reruns.append(rerun)
        return reruns

    def _with_earlier_tests(
        self, tests: Sequence[TestRun], files: list[str] | None
    ) -> list[TestRun]:
        """Return all that their workers ran, up to the last of these tests."""
        workers = {run.worker for run in tests}
        history = [run for run in self.ledger.in_order() if run.worker in workers]
        if files is not None:
            history = [run for run in history if run.file in files]
        wanted = set(map(id, tests))
        last = max(place for place, run in enumerate(history) if id(run) in wanted)
        return history[: last + 1]

    def run_all(
        self, batches: Sequence[Batch], on_progress: Callable[[int], None] = lambda count: None
    ) -> list[list[Rerun]]:
        """Run each batch in a child of its own, side by side as far as that is safe."""
        at_once = min(children_at_once(batches, self.invocation.cores), len(batches))
        if at_once > 1 and not self._sandboxes.is_contested:
            answers = self._run_all(batches, at_once, on_progress)
            # If they shared a file outside their copies, one may have read the other's result.
            if not self._sandboxes.is_contested:
                return answers
        return self._run_all(batches, 1, on_progress)

    def _run_all(
        self, batches: Sequence[Batch], at_once: int, on_progress: Callable[[int], None]
    ) -> list[list[Rerun]]:
        with ThreadPoolExecutor(at_once) as pool:
            try:
                run = partial(self.run, on_progress=on_progress)
                return list(pool.map(run, *zip(*batches, strict=True)))
            except BaseException:
                self._stop()
                raise

    def finish(self) -> None:
        """Let the children that were kept tear down, and end."""
        for process in list(self._children):
            self._finish(process)

    def delete_copies(self) -> None:
        """Start to delete the copies of the project, while pytest goes on to its end."""
        for folder in self._sandboxes.give_up_copies():
            self._watchdog.delete(folder)

    def close(self) -> None:
        self._stop()
        for child in self._children.values():
            child.close()
        for export in self._exports.values():
            export.stop()
        self._sandboxes.close()

    def prepare_forks(
        self, variables: Mapping[str, str], python: Interpreter | None = None
    ) -> None:
        """Have a server import the libraries that are loaded here by now.

        There is one for each set of variables, since libraries read them as they load.
        Only on Linux can it tell whether it is safe to fork.
        """
        if sys.platform != "linux":
            return
        key = python, frozenset(variables.items())
        if key not in self._fork_servers:
            own = own_code(self.context.root)
            self._fork_servers[key] = ForkServer(
                self.invocation.folder,
                {**self._inherited, **variables},
                own.modules if own else (),
                self._watchdog,
                python,
            )
        self._fork_servers[key].catch_up()

    @property
    def has_forked(self) -> bool:
        return any(server.has_forked for server in self._fork_servers.values())

    def end_forks(self) -> None:
        servers = self._fork_servers.values()
        self._fork_servers = {}
        for server in servers:
            server.close()

    def _run_group(
        self,
        process: object,
        tasks: Sequence[Task],
        conditions: Conditions,
        limit: float,
        files: list[str] | None,
    ) -> list[Rerun]:
        """Send tasks together. If the process fails them, send each alone to learn which it was."""
        child = self._children.get(process)
        if len(tasks) > 1 and child and child.is_alive and not _breach_of(child):
            answers = child.run(tasks, limit)
            has_widths = all(answer.status is not Status.WRONG_WIDTH for answer in answers)
            if child.is_alive and has_widths and not _breach_of(child):
                return answers
            self._finish(process)
        return [self._run(process, task, conditions, limit, files) for task in tasks]

    def _run(
        self,
        process: object,
        task: Task,
        conditions: Conditions,
        limit: float,
        files: list[str] | None,
    ) -> Rerun:
        for may_fork in (conditions.may_fork, False):
            if not (process in self._children and self._children[process].is_alive):
                self._finish(process)
                failure = self._start(process, task, conditions, may_fork, files)
                if failure:
                    return failure
            child = self._children[process]
            [rerun] = child.run([task], limit)
            answer = _breach_of(child) or rerun
            if rerun.status is not Status.WRONG_WIDTH:
                break
            self._finish(process)
        return answer

    def _start(
        self,
        process: object,
        task: Task,
        conditions: Conditions,
        may_fork: bool,
        files: list[str] | None,
    ) -> Rerun | None:
        """Start a child, or return why it didn't start. That stays the answer for this process."""
        if process in self._failed_starts:
            return self._failed_starts[process]
        scratch = Path(tempfile.mkdtemp(dir=self.scratch))
        folder = self.invocation.folder
        variables = {**SHARED_GPU, **self.invocation.variables}
        if task.width:
            variables |= variables_for_new_process(task.width)
        variables |= conditions.variables
        job = self._job(conditions, task.width, scratch, files)
        sandbox = None
        if not conditions.reports:
            sandbox = self._open_sandbox(scratch, conditions)
            job = _job_in(sandbox, job, folder)
            folder = sandbox.start_folder(folder)
            variables = sandbox.variables(variables)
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
                sandbox=sandbox,
            )
        started = child.start(job)
        if started.status is Status.PASSED:
            return None
        self._failed_starts[process] = _breach_of(child) or started
        return self._failed_starts[process]

    def _open_sandbox(self, scratch: Path, conditions: Conditions) -> Sandbox:
        test_files = {run.file for run in self.ledger.in_order()}
        return self._sandboxes.open(
            scratch,
            conditions.checkout,
            is_base=bool(conditions.checkout or conditions.python),
            needed=[self.invocation.folder, *(self.context.root / file for file in test_files)],
            variables=self.invocation.variables,
        )

    def _job(
        self, conditions: Conditions, width: int | None, scratch: Path, files: list[str] | None
    ) -> Job:
        basetemp = scratch / "tmp"
        if conditions.reports:  # the tmp_path of a test that fails is kept
            basetemp = Path(
                tempfile.mkdtemp(prefix=f"width{width}-", dir=self.invocation.basetemp())
            )
        return Job(
            folders=folders_of(self.context),
            arguments=self.invocation.arguments,
            options={
                **self.invocation.options,
                **conditions.options,
                "basetemp": os.fspath(basetemp),
            },
            import_path=list((conditions.python or process_start()).import_path),
            more_files=[],
            only_files=files,
            width=width,
            reports=conditions.reports,
            instrument=conditions.process_instrument,
            forgives=conditions.forgives,
            coverage=coverage.settings(scratch / "coverage") if conditions.reports else None,
        )

    def _finish(self, process: object) -> None:
        if child := self._children.get(process):
            self.late += child.finish()
            if child.sandbox:
                self._sandboxes.take_back(child.sandbox)
            shutil.rmtree(child.scratch, ignore_errors=True)
            del self._children[process]

    def _stop(self) -> None:
        self._is_stopping = True
        self.end_forks()  # another thread may be waiting for a fork
        with self._lock:
            children = list(self._children.values())
        for child in children:
            child.stop()


def _tasks(tests: Sequence[TestRun], conditions: Conditions, following: str | None) -> list[Task]:
    keys = [_key_in(conditions.checkout, run) for run in tests]
    widths = [conditions.width or run.width for run in tests]
    tasks = []
    for place, run in enumerate(tests):
        next_key = following
        if place + 1 < len(tests) and conditions.shares_fixtures:
            next_key = keys[place + 1] if widths[place + 1] == widths[place] else None
        replay = Replay(run.watched, conditions.watch) if conditions.watch else None
        tasks.append(Task(keys[place], widths[place], next_key, conditions.instrument, replay))
    return tasks


def _groups(tests: Sequence[TestRun], *, is_shared: bool) -> Iterator[slice]:
    """Cut tests into groups to send together. A process that calls share is never started again."""
    start = 0
    seconds = 0.0
    for place, run in enumerate(tests):
        seconds += run.seconds
        is_apart = is_shared or run.width != tests[start].width or seconds > _GROUP_SECONDS
        if place > start and is_apart:
            yield slice(start, place)
            start = place
            seconds = run.seconds
    yield slice(start, len(tests))


def _unless_as_before(first: TestRun, rerun: Rerun) -> Rerun:
    again = rerun.run
    if first.watched and again and again.watched:
        is_same = (first.passed, first.watched.listings) == (again.passed, again.watched.listings)
        return AS_BEFORE if is_same else rerun
    return rerun


def _key_in(checkout: Checkout | None, run: TestRun) -> str:
    """Return the key of a test in a checkout, which may have it under an earlier name."""
    if checkout and (old := checkout.old_keys.get((run.goldens[1], run.golden, run.case))):
        return case_key(old, run.case)
    return run.test


def _job_in(sandbox: Sandbox, job: Job, start: Path) -> Job:
    """Move the paths of a job to a sandbox. pytest was started in the folder `start`."""
    own_root = Path(job.folders.root)
    root = sandbox.place_of(own_root)
    goldens = sandbox.place_of(job.folders.goldens)
    old_keys = sandbox.checkout.old_keys.values() if sandbox.checkout else ()
    if sandbox.checkout and not goldens.is_relative_to(sandbox.folder):
        goldens = sandbox.folder / "no goldens"  # they have no older version
    elif job.folders.is_remote:
        goldens = Path(job.folders.goldens)
    files = job.only_files and [str(sandbox.place_of(own_root / x)) for x in job.only_files]
    return replace(
        job,
        folders=job.folders._replace(root=str(root), goldens=str(goldens)),
        arguments=sandbox.arguments(job.arguments, start),
        import_path=sandbox.import_path(job.import_path),
        only_files=files,
        more_files=[str(root / key.partition("::")[0]) for key in old_keys],
        stands_for=sandbox.stands_for,
    )


def _breach_of(child: Child) -> Rerun | None:
    breach = child.sandbox.breach() if child.sandbox else None
    if not breach:
        return None
    status = Status.WRONG_CODE if breach.is_wrong_code else Status.UNPROVEN
    return Rerun(status=status, details=breach.text)
