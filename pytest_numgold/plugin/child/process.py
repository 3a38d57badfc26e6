"""A pytest process that runs the tests which it is given, one at a time, in the order given."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import pytest

from pytest_numgold.golden.context import Context, Role
from pytest_numgold.golden.strays import Origin
from pytest_numgold.plugin import remote, startup
from pytest_numgold.plugin.child import main, measuring
from pytest_numgold.plugin.child.messages import (
    STARTUP_SECONDS,
    FileRequest,
    Job,
    Result,
    Task,
    Trouble,
)
from pytest_numgold.plugin.child.template import Fork, Template
from pytest_numgold.plugin.child.tree import Tree
from pytest_numgold.runtime.fixed import variables_for_new_process
from pytest_numgold.runtime.scratch import scratch_folder
from pytest_numgold.runtime.start import process_start

_LINES_SHOWN = 30
# A template's libraries may have imported one of pytest's plugins.
_FORK_ARGUMENTS = ("-W", "ignore::pytest.PytestAssertRewriteWarning")


class Child:
    """It starts at the first task, and again after a crash or for another fixed width.

    It gets the arguments and variables with which this process started, since a conftest may need
    any of them. With `Role.CHILD` it only stages what the tests assert. With a template it is a
    fork, and has the template's variables, until it needs another fixed width.
    """

    def __init__(
        self,
        config: pytest.Config,
        context: Context,
        role: Role = Role.CHILD,
        *,
        variables: Mapping[str, str] = {},
        tree: Tree | None = None,
        base: Any = None,
        template: Template | None = None,
    ) -> None:
        self.config, self.context, self.role = config, context, role
        self.variables, self.tree, self.base = variables, tree, base
        self.late: list[Origin] = []
        self._template = template
        self._process: subprocess.Popen[bytes] | Fork | None = None
        self._resources = ExitStack()
        self._refusal: Result | None = None  # the answer to every task from now on
        self._lock = threading.Lock()

    def run(self, task: Task) -> Result:
        try:
            result = self._attempt(task)
            if result.trouble is Trouble.WRONG_WIDTH:
                self.finish()
                self._template = None
                result = self._attempt(task)
        except BaseException:
            self._end()
            raise
        return result

    def new_output(self) -> str:
        """What it has printed since this was last asked."""
        return self._output.read() if self._process else ""

    def finish(self) -> None:
        """Let it tear down its fixtures and exit."""
        try:
            if self._process and (result := self._ask(None)).trouble is None:
                self.late += result.observed
                measuring.merge(self._job)
        finally:
            self._end()

    def kill(self) -> None:
        """For good. Another thread may be waiting for it."""
        with self._lock:
            self._refusal = Result(Trouble.INTERRUPTED)
            self._stop_process()

    def _attempt(self, task: Task) -> Result:
        if not self._process and not self._refusal:
            self._start(task.width)
        return self._refusal or self._ask(task, time_limit=task.time_limit)

    def _start(self, width: int | None) -> None:
        scratch = self._resources.enter_context(scratch_folder())
        with (scratch / "output").open("ab") as output:
            fork = self._template and self._template.fork(output)
            with self._lock:
                self._process = fork or (None if self._refusal else self._launch(width, output))
        self._output = self._resources.enter_context((scratch / "output").open(errors="replace"))
        if self._refusal:
            self._end()
            return
        assert self._process and self._process.stdout
        # What comes before the greeting was printed as Python started.
        next((line for line in self._process.stdout if line.endswith(main.GREETING)), None)
        self._job = self._job_for(scratch, width, is_fork=fork is not None)
        path = () if fork else (process_start().import_path,)
        result = self._ask(*path, self._job, time_limit=STARTUP_SECONDS)
        if result.trouble:
            self._refusal = self._refusal or result._replace(trouble=Trouble.NO_START)
        self.new_output()

    def _launch(self, width: int | None, output: IO[bytes]) -> subprocess.Popen[bytes]:
        variables = {**self.config.stash[startup.FIRST_VARIABLES], **self.variables}
        variables |= variables_for_new_process(width) if width else {}
        folder = self.config.invocation_params.dir
        if self.tree:
            variables = self.tree.variables(variables)
            (folder := self.tree.place_of(folder)).mkdir(parents=True, exist_ok=True)
        return subprocess.Popen(
            [sys.executable, main.__file__],
            cwd=folder,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,  # so that whatever it starts can be ended with it
        )

    def _job_for(self, scratch: Path, width: int | None, *, is_fork: bool) -> Job:
        arguments = list(map(str, self.config.invocation_params.args))
        arguments = self.tree.arguments(arguments) if self.tree else arguments
        no_coverage = ["--no-cov"] if hasattr(self.config.option, "no_cov") else []
        return Job(
            self.role,
            remote.brief_of(self.context),
            [*no_coverage, *(_FORK_ARGUMENTS if is_fork else ()), *arguments],
            _shared_options(self.config) | {"basetemp": str(scratch / "tmp")},
            scratch,
            None if is_fork else width,
            self.tree,
            self.base,
            measuring.settings() if self.role is Role.WORKER else None,
        )

    def _ask(self, *messages: object, time_limit: float | None = None) -> Result:
        process = self._process
        assert process and process.stdin and process.stdout
        with self._stopping_after(time_limit), suppress(OSError, EOFError, pickle.UnpicklingError):
            while True:
                process.stdin.write(b"".join(map(pickle.dumps, messages)))
                process.stdin.flush()
                answer: Result | FileRequest = pickle.load(process.stdout)
                if isinstance(answer, Result):
                    return answer
                messages = (remote.answer(self.context, *answer.request),)
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        last_lines = self.new_output().strip().splitlines()[-_LINES_SHOWN:]
        self._end()
        ending = f"its process ended with status {process.returncode}"
        return Result(Trouble.CRASHED, "\n".join([ending, *last_lines]))

    @contextmanager
    def _stopping_after(self, seconds: float | None) -> Iterator[None]:
        timer = threading.Timer(seconds or 0, self._stop_process)
        if seconds:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _stop_process(self) -> None:
        if process := self._process:
            with suppress(OSError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _end(self) -> None:
        with self._lock:
            self._stop_process()
            process, self._process = self._process, None
        for pipe in filter(None, (process.stdin, process.stdout) if process else ()):
            with suppress(OSError):
                pipe.close()
        self._resources.close()


def _shared_options(config: pytest.Config) -> dict[str, object]:
    """pytest-randomly would draw another seed in each process."""
    seed = getattr(config.option, "randomly_seed", None)
    seed = getattr(config, "workerinput", {}).get("randomly_seed", seed)
    return {"randomly_seed": seed} if isinstance(seed, int) else {}
