"""Inside a child: collect as the parent did, then run each test that it asks for."""

import atexit
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Generator
from contextlib import nullcontext, suppress
from io import StringIO
from typing import Any, BinaryIO, NoReturn
from warnings import WarningMessage

import pytest

from pytest_numgold.golden import strays
from pytest_numgold.golden.context import Role
from pytest_numgold.plugin import internals, startup
from pytest_numgold.plugin.child import measuring
from pytest_numgold.plugin.child.messages import FileRequest, Job, Result, Task, Trouble
from pytest_numgold.plugin.keys import key_of
from pytest_numgold.plugin.matrix import give_width
from pytest_numgold.plugin.outcome import ATTRIBUTE
from pytest_numgold.runtime.fixed import can_follow
from pytest_numgold.store.homes import path_from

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


def serve(incoming: BinaryIO, outgoing: BinaryIO) -> NoReturn:
    status = 1
    try:
        job: Job = pickle.load(incoming)
        server = Server(job, Link(incoming, outgoing, job))
        if job.tree:
            job.tree.take_over_imports()
        status = pytest.main(job.arguments, plugins=[server])
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    _exit(status)


def _exit(status: int) -> NoReturn:
    """At once, before other plugins write their reports, and whatever threads are left."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


class Link:
    """To the parent. The child doesn't outlive it, even when the parent is killed."""

    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO, job: Job) -> None:
        self._outgoing, self._job = outgoing, job
        self._received: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(incoming,), daemon=True).start()
        if sys.platform != "win32":
            # A fork that kept the pipe open would hide this process's crash.
            os.register_at_fork(after_in_child=lambda: os.dup2(0, outgoing.fileno()))

    def ask(self, message: object) -> Any:
        with suppress(OSError):  # the listener deals with a parent that is gone
            self._outgoing.write(pickle.dumps(message))
            self._outgoing.flush()
        return self._received.get()

    def ask_for_files(self, request: tuple[Any, ...]) -> Any:
        return self.ask(FileRequest(request))

    def _listen(self, incoming: BinaryIO) -> None:
        try:
            while True:
                self._received.put(pickle.load(incoming))
        finally:
            shutil.rmtree(self._job.scratch, ignore_errors=True)
            if self._job.tree:
                shutil.rmtree(self._job.tree.scratch, ignore_errors=True)
            if sys.platform != "win32":
                os.killpg(0, signal.SIGKILL)
            os._exit(1)


class Server:
    def __init__(self, job: Job, link: Link) -> None:
        self.job, self.link = job, link
        self.root = job.brief.root
        self._items: dict[str, pytest.Item] = {}
        self._broken_files: dict[str, str] = {}
        self._reports: list[pytest.TestReport] = []
        self._warnings: list[WarningMessage] = []
        self._width = job.width

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        early_config.stash[startup.SERVER] = self
        yield

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        for name, value in (_SILENCED | self.job.options).items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        # Whole files, since another revision may lack a test or a file that was named.
        paths = dict.fromkeys(argument.partition("::")[0] for argument in config.args)
        start = config.invocation_params.dir
        config.args = [x for x in paths if config.option.pyargs or (start / x).exists()]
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
        self._items[key_of(item, self.root)] = item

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
        result = Result()
        with measuring.measured(self.job):
            while task := self.link.ask(result):
                # A new process would do no better at the width that this one started with.
                fits = task.width in (None, self.job.width) or can_follow(task.width)
                result = self._run(task, session) if fits else Result(Trouble.WRONG_WIDTH)
                sys.stdout.flush()
            with suppress(Exception):
                internals.tear_down_fixtures(session)
        watcher = strays.in_this_process()
        late = watcher.take_late(at_end=True) if watcher else []
        atexit._run_exitfuncs()
        self.link.ask(Result(observed=late))
        yield _exit(0)

    def _twin(self, test: str | None, width: int | None) -> pytest.Item | None:
        if not (item := self._items.get(test or "")):
            return None
        return give_width(internals.twin_of(item), width)

    def _run(self, task: Task, session: pytest.Session) -> Result:
        if not (item := self._twin(task.test, task.width)):
            return self._not_collected(task.test, session.config)
        # The parent may have sent another test than the one that it announced.
        with suppress(Exception):
            internals.tear_down_fixtures(session, item if task.width == self._width else None)
        self._width = task.width
        following = self._twin(task.next_test, task.width)
        if task.next_test and not following:
            following = self._twin(task.test, task.width)
        self._reports, self._warnings = [], []
        try:
            with task.instrument or nullcontext() as observed:
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        except KeyboardInterrupt:
            return Result(Trouble.INTERRUPTED)
        except pytest.exit.Exception as stop:
            return Result(Trouble.EXITED, stop.msg, observed=stop.returncode)
        if self.job.tree and (problem := self.job.tree.wrong_code()):
            return Result(Trouble.WRONG_CODE, problem)
        if self.job.role is Role.WORKER:
            return self._for_reporting(item.config)
        return self._for_observing()._replace(observed=observed)

    def _not_collected(self, test: str, config: pytest.Config) -> Result:
        for file, error in self._broken_files.items():
            broken = path_from(self.root, config.rootpath / file)
            if not broken or test.startswith((f"{broken}::", f"{broken}/")):
                return Result(Trouble.NOT_PASSED, error.rpartition("\n")[2].removeprefix("E   "))
        return Result(Trouble.ABSENT, "its process collected no such test")

    def _for_reporting(self, config: pytest.Config) -> Result:
        serialised = []
        for report in self._reports:
            data = config.hook.pytest_report_to_serializable(config=config, report=report)
            data["user_properties"] = [(x, _plain(value)) for x, value in report.user_properties]
            serialised.append(data)
        warnings = (
            (str(x.message), x.category.__name__, x.filename, x.lineno) for x in self._warnings
        )
        return Result(reports=tuple(serialised), warnings=tuple(warnings))

    def _for_observing(self) -> Result:
        outcome = getattr(self._reports[-1], ATTRIBUTE, None)
        if outcome and outcome.passed:
            return Result(outcome=outcome)
        crashes = (getattr(report.longrepr, "reprcrash", None) for report in self._reports)
        message = next((crash.message for crash in crashes if crash), "it didn't pass")
        return Result(Trouble.NOT_PASSED, message.partition("\n")[0], outcome)


def _plain(value: object) -> object:
    return value if isinstance(value, str | int | float | None) else str(value)
