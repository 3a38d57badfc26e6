"""These hooks run in a child. It collects as its parent did, and runs each test that it is sent."""

import atexit
import os
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Generator
from contextlib import ExitStack, nullcontext, suppress
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any, BinaryIO, NoReturn
from warnings import WarningMessage

import pytest

from pytest_numgold.git import without_repository
from pytest_numgold.plugin import internals, standby
from pytest_numgold.plugin.collection import name_in_file
from pytest_numgold.plugin.forgiving import forgive_assertions
from pytest_numgold.plugin.runtest import ATTRIBUTE, Runner
from pytest_numgold.plugin.watching import REPLAY
from pytest_numgold.plugin.widths import give_width
from pytest_numgold.rerun import coverage
from pytest_numgold.rerun.protocol import (
    Farewell,
    FileRequest,
    Job,
    Rerun,
    Status,
    Task,
    case_key,
    pack_answer,
)
from pytest_numgold.results import TestRun
from pytest_numgold.runtime.fixed import can_follow, variables_for_new_process
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.runtime.working_tree import as_in_working_tree, run_in_copy
from pytest_numgold.store.layout import path_from
from pytest_numgold.versions.site import sitecustomize
from pytest_numgold.versions.writers import announce_writes

# These would make the child distribute tests, wait for input, or overwrite the parent's files.
_SILENCED: dict[str, object] = {
    "allure_report_dir": None,
    "cacheclear": False,
    "dist": "no",
    "distload": False,
    "htmlpath": None,
    "lf": False,
    "log_file": os.devnull,
    "maxfail": 0,
    "numprocesses": 0,
    "report_log": None,
    "stepwise": False,
    "trace": False,
    "tx": [],
    "usepdb": False,
}
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|(CUDA|HIP)[\w :]*out of memory|RESOURCE_EXHAUSTED")


def serve(incoming: BinaryIO, outgoing: BinaryIO) -> NoReturn:
    status = 1
    if sys.platform != "win32":
        # A fork that kept the pipe open would hide this process's crash.
        os.register_at_fork(after_in_child=lambda: os.dup2(0, outgoing.fileno()))
    try:
        job: Job = pickle.load(incoming)
        if job.place:
            _enter_sandbox(*job.place)
        if job.stands_for:
            run_in_copy(*job.stands_for)
            announce_writes()
        sys.path[:] = job.import_path
        arguments = job.arguments
        with ExitStack() as stack:
            if job.forgives:
                stack.enter_context(internals.rewriting_tests("probe", before=forgive_assertions))
                sys.dont_write_bytecode = True  # it may hold constants that a probe has rounded
                arguments = ["--assert=rewrite", *arguments]
            stack.enter_context(job.instrument or nullcontext())
            status = pytest.main(arguments, plugins=[Server(job, incoming, outgoing)])
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    _exit(status)


def _enter_sandbox(folder: Path, variables: dict[str, str]) -> None:
    """Make a fork like a process that has started there, but for the widths of its libraries."""
    os.chdir(folder)
    widths = variables_for_new_process(1).keys()
    os.environ.update({name: value for name, value in variables.items() if name not in widths})
    for name in os.environ.keys() - without_repository(os.environ).keys():
        del os.environ[name]
    trees = sitecustomize.enter_sandbox()
    os.environ.update(trees.variables(os.environ))  # it has inherited those of the conftests too


def _exit(status: int) -> NoReturn:
    """Exit at once, before other plugins write their reports, and whatever threads are left."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


class Server:
    """This plugin runs the tests that the parent asks for, in place of pytest's own loop."""

    runner: Runner

    def __init__(self, job: Job, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self.job = job
        self._incoming = incoming
        self._outgoing = outgoing
        self._root = Path(job.folders.root)
        self._items: dict[str, pytest.Item] = {}
        self._broken_files: dict[str, str] = {}
        self._reports: list[pytest.TestReport] = []
        self._warnings: list[WarningMessage] = []
        self._width = job.width
        self._announced: dict[tuple[str | None, int | None], pytest.Item | None] = {}

    def ask_for_files(self, request: tuple[Any, ...]) -> Any:
        return self._ask(FileRequest(request))

    def _ask(self, message: object) -> Any:
        """Send a message, and return the answer, or None if the parent is gone."""
        with suppress(OSError, EOFError):
            self._send(message)
            return pickle.load(self._incoming)
        return None

    def _send(self, message: object) -> None:
        self._outgoing.write(pack_answer(message))
        self._outgoing.flush()

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser
    ) -> Generator[None]:
        early_config.stash[standby.SERVER] = self
        # Another Python may lack these plugins, whose options a child switches off anyway.
        known, group = vars(early_config.known_args_namespace), parser.getgroup("numgold")
        if "numprocesses" not in known:
            internals.add_short_option(group, "-n", "--numprocesses")
            group.addoption("--dist")
        if "no_cov" not in known:
            group.addoption("--no-cov", action="store_true")
        yield

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        options = _SILENCED | self.job.options
        if self.job.forgives:
            options["doctest_continue_on_failure"] = True
        for name, value in options.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        # Whole files, since another revision may lack a test or a file that was named.
        paths = dict.fromkeys(argument.partition("::")[0] for argument in config.args)
        start = config.invocation_params.dir
        config.args = [x for x in paths if config.option.pyargs or (start / x).exists()]
        if self.job.only_files and not config.option.pyargs:
            config.args = [str(self._root / x) for x in self.job.only_files]
            config.args = [x for x in config.args if Path(x).exists()] or config.args[:1]
        for file in map(Path, self.job.more_files):
            if file.exists() and not any(file.is_relative_to(start / x) for x in config.args):
                config.args.append(str(file))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        plugins = session.config.pluginmanager
        yield
        if terminal := plugins.get_plugin("terminalreporter"):
            plugins.unregister(terminal)
            silent = type(terminal)(session.config, StringIO())
            plugins.register(silent, "terminalreporter")
            silent.pytest_sessionstart(session)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[f"{_key_of_file(self._root, item.path)}::{name_in_file(item)}"] = item
        if self.job.more_files:
            with suppress(TypeError, ValueError):  # the test's setup will raise it again
                _, case = self.runner.collection.locate(item)
                self._items.setdefault(case_key(case.golden, case.name), item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._broken_files[report.fspath] = report.longreprtext

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_warning_recorded(self, warning_message: WarningMessage, when: str) -> None:
        if when == "runtest":
            self._warnings.append(warning_message)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None]:
        for item in session.items:
            self.pytest_itemcollected(item)
        with coverage.measured(self.job.coverage):
            with suppress(KeyboardInterrupt):
                self._serve(session)
            with suppress(Exception):
                internals.tear_down_fixtures(session)
        late = self.runner.threads.take_late(at_end=True)
        with suppress(Exception):
            _end_session(session)
        # As Python would. Pools end their workers in the first, and the second waits for them.
        for hook in reversed(getattr(threading, "_threading_atexits", ())):
            hook()
        atexit._run_exitfuncs()
        with suppress(OSError):
            self._send(Farewell(late))
        yield _exit(0)

    def _serve(self, session: pytest.Session) -> None:
        """Answer each list of tasks. They are pickled apart, so that they share no instrument."""
        answers = [Rerun()]
        while tasks := self._ask(answers):
            answers = [self._run(pickle.loads(task), session) for task in tasks]
            sys.stdout.flush()

    def _twin(self, test: str | None, width: int | None) -> pytest.Item | None:
        if not (item := self._items.get(test or "")):
            return None
        return give_width(internals.twin_of(item), width)

    def _run(self, task: Task, session: pytest.Session) -> Rerun:
        # A new process would do no better at the width that this one started with.
        if task.width not in (None, self.job.width) and not can_follow(task.width):
            return Rerun(status=Status.WRONG_WIDTH)
        if task.errand:
            return Rerun(observed=task.errand())
        announced = self._announced.pop((task.test, task.width), None)
        item = announced or self._twin(task.test, task.width)
        if not item:
            return self._not_collected(task.test, session.config)
        if task.replay:
            item.stash[REPLAY] = task.replay
        # The parent may have sent another test than the one that it announced.
        with suppress(Exception):
            internals.tear_down_fixtures(session, item if task.width == self._width else None)
        self._width = task.width
        following = self._twin(task.next_test, task.width)
        self._announced = {(task.next_test, task.width): following}
        if task.next_test and not following:
            following = self._twin(task.test, task.width)
        self._reports, self._warnings = [], []
        try:
            with task.instrument or nullcontext() as observed:
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        except pytest.exit.Exception as stop:
            return Rerun(status=Status.EXITED, details=stop.msg, exit_code=stop.returncode)
        run: TestRun | None = vars(self._reports[-1]).pop(ATTRIBUTE, None)
        if self.job.reports:
            return self._with_reports(run, item.config)
        if run and run.passed:
            return Rerun(run=run, observed=observed)
        crashes = (getattr(report.longrepr, "reprcrash", None) for report in self._reports)
        message = next((crash.message for crash in crashes if crash), "it didn't pass")
        details = message.partition("\n")[0]
        if _OUT_OF_MEMORY.search(message):
            details = (
                "the GPU ran out of memory, as the first process still holds some. Select fewer "
                f"tests, or free what they keep in globals ({details[:200]})"
            )
        return Rerun(status=Status.FAILED, details=details, run=run, observed=observed)

    def _not_collected(self, test: str, config: pytest.Config) -> Rerun:
        for file, error in self._broken_files.items():
            broken = path_from(self._root, config.rootpath / file)
            if not broken or test.startswith((f"{broken}::", f"{broken}/")):
                details = error.rpartition("\n")[2].removeprefix("E   ")
                return Rerun(status=Status.FAILED, details=details)
        return Rerun(status=Status.ABSENT, details="its process collected no such test")

    def _with_reports(self, run: TestRun | None, config: pytest.Config) -> Rerun:
        serialised = []
        for report in self._reports:
            data = config.hook.pytest_report_to_serializable(config=config, report=report)
            data["user_properties"] = [(x, _plain(value)) for x, value in report.user_properties]
            serialised.append(data)
        warnings = [
            (str(x.message), x.category.__name__, x.filename, x.lineno) for x in self._warnings
        ]
        return Rerun(run=run, reports=serialised, warnings=warnings)


@cache
def _key_of_file(root: Path, file: Path) -> str:
    """Name a file as the parent does: from its own root, also if it lies outside the project."""
    return path_from(Path(as_in_working_tree(str(root))), Path(as_in_working_tree(str(file))))


def _end_session(session: pytest.Session) -> None:
    """End the session for the project's own plugins alone, since others would publish results."""
    plugins = session.config.pluginmanager
    others = [x for x in plugins.get_plugins() if not _is_the_projects(x)]
    try:
        plugins.subset_hook_caller("pytest_sessionfinish", others)(session=session, exitstatus=0)
    finally:
        internals.unconfigure(session.config)


def _is_the_projects(plugin: object) -> bool:
    module = sys.modules.get(type(plugin).__module__)
    file = getattr(plugin if isinstance(plugin, type(sys)) else module, "__file__", None)
    return file is not None and author_of(file) is Author.PROJECT


def _plain(value: object) -> object:
    return value if isinstance(value, str | int | float | None) else str(value)
