"""A child is a pytest process that runs the tests which it is given, in order."""

import math
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from pytest_numgold.check.context import Context
from pytest_numgold.check.threads import Origin
from pytest_numgold.rerun import coverage, main, remote
from pytest_numgold.rerun.fork import Fork, ForkServer
from pytest_numgold.rerun.protocol import (
    STARTUP_SECONDS,
    Farewell,
    FileRequest,
    Job,
    Rerun,
    Status,
    Task,
    read_answer,
)
from pytest_numgold.rerun.watchdog import TEARDOWN_SECONDS, Watchdog, interrupt
from pytest_numgold.runtime.start import process_start
from pytest_numgold.versions.interpreter import Interpreter
from pytest_numgold.versions.sandbox import Sandbox

_LINES_SHOWN = 30  # enough for the traceback of a crash
_TICK_SECONDS = 0.1  # time limits are many seconds long
# A fork server's libraries may have imported one of pytest's plugins.
_FORK_ARGUMENTS = ("-W", "ignore::pytest.PytestAssertRewriteWarning")


class Alarm:
    """An alarm serves many time limits with one thread, since starting one is slow."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.has_rung = False
        self._action = action
        self._deadline = math.inf
        self._is_paused = threading.Event()
        self._thread: threading.Thread | None = None

    @contextmanager
    def after(self, seconds: float) -> Iterator[None]:
        if self._thread is None:
            self._is_paused.clear()
            self._thread = threading.Thread(target=self._wait, daemon=True)
            self._thread.start()
        self._deadline = monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = math.inf

    def pause(self) -> None:
        """End the thread, which this process's own tests shouldn't see."""
        if thread := self._thread:
            self._is_paused.set()
            thread.join()
            self._thread = None

    def _wait(self) -> None:
        while not (self.has_rung or self._is_paused.wait(_TICK_SECONDS)):
            if monotonic() > self._deadline:
                self.has_rung = True
                self._action()


class Child:
    """This process lives until it is finished or stopped, crashes, or passes a time limit."""

    def __init__(
        self,
        *,
        folder: Path,
        variables: Mapping[str, str],
        scratch: Path,
        server: ForkServer | None,
        watchdog: Watchdog,
        context: Context,
        python: Interpreter | None = None,
        sandbox: Sandbox | None = None,
    ) -> None:
        self.scratch = scratch
        self.sandbox = sandbox
        self.is_alive = True
        self._place = (folder, dict(variables)) if sandbox else None
        self._watchdog = watchdog
        self._context = context
        self._import_path = (python or process_start()).import_path
        self._lock = threading.Lock()
        self._is_stopped = False
        self._process: subprocess.Popen[bytes] | Fork
        with (scratch / "output").open("ab") as output:
            if server and (fork := server.fork(output)):
                self._process = fork
            else:
                self._process = subprocess.Popen(
                    [python.path if python else sys.executable, main.__file__],
                    cwd=folder,
                    env=variables,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    start_new_session=True,  # so that whatever it starts can be ended with it
                )
        watchdog.watch(self._process.pid)
        self._output = (scratch / "output").open(errors="replace")
        self._is_greeted = False
        self.alarm = Alarm(self.stop)

    def start(self, job: Job) -> Rerun:
        """Wait until it has collected the tests."""
        if isinstance(self._process, Fork):
            # Its libraries have fixed their pools already.
            self._job = replace(
                job, arguments=[*_FORK_ARGUMENTS, *job.arguments], width=None, place=self._place
            )
            answer = self._ask([self._job], STARTUP_SECONDS)
        else:
            self._job = job
            answer = self._ask([self._import_path, job], STARTUP_SECONDS)
        assert isinstance(answer, list)
        [started] = answer
        if started.status is Status.PASSED:
            return started
        return replace(started, status=Status.NO_START)

    def run(self, tasks: Sequence[Task], time_limit: float) -> list[Rerun]:
        """Return an answer for each task, or just one that says how the process has ended."""
        answers = self._ask([[pickle.dumps(task) for task in tasks]], time_limit)
        if isinstance(answers, Farewell):
            return [self._ended(Status.INTERRUPTED, "it was interrupted")]
        if self.is_alive:
            answers[-1] = replace(answers[-1], output=self._output.read())
        return answers

    def finish(self) -> list[Origin]:
        """Let it tear down what it has set up."""
        answer = self._ask([None], STARTUP_SECONDS) if self.is_alive else None
        self.close()
        if not isinstance(answer, Farewell):
            return []
        coverage.merge(self._job.coverage)
        return answer.late

    def stop(self) -> None:
        """End it after a moment to tear down. Another thread may be waiting for its answer."""
        with self._lock:
            if not self._is_stopped:
                interrupt(self._process.pid)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(TEARDOWN_SECONDS)
        self._kill()

    def close(self) -> None:
        self.alarm.pause()
        self._kill()
        self.is_alive = False
        for file in (self._process.stdin, self._process.stdout, self._output):
            with suppress(OSError):
                assert file is not None
                file.close()

    def _kill(self) -> None:
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                self._watchdog.kill(self._process.pid)
                self._process.wait(TEARDOWN_SECONDS if isinstance(self._process, Fork) else None)

    def _ask(self, messages: list[object], time_limit: float) -> list[Rerun] | Farewell:
        with self.alarm.after(time_limit):
            answer = self._converse(messages)
        if self.alarm.has_rung:
            self.close()
            details = f"it ran for more than {time_limit:.0f} s"
            return [Rerun(status=Status.TIMED_OUT, details=details)]
        if answer is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(TEARDOWN_SECONDS)
            status = self._process.returncode
            ending = "ended" if status is None else f"ended with status {status}"
            return [self._ended(Status.CRASHED, f"its process {ending}")]
        return answer

    def _converse(self, messages: list[object]) -> list[Rerun] | Farewell | None:
        stdin = self._process.stdin
        stdout = self._process.stdout
        assert stdin and stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            # What comes before the greeting was printed as Python started.
            self._is_greeted = self._is_greeted or any(x.endswith(main.GREETING) for x in stdout)
            while True:
                stdin.write(b"".join(map(pickle.dumps, messages)))
                stdin.flush()
                answer = read_answer(stdout)
                if not isinstance(answer, FileRequest):
                    return answer
                messages = [remote.answer(self._context, *answer.request)]
        return None

    def _ended(self, status: Status, how: str) -> Rerun:
        output = self._output.read()
        if self.sandbox:
            output = output.replace(*self.sandbox.stands_for)
        last_lines = output.strip().splitlines()[-_LINES_SHOWN:]
        self.close()
        return Rerun(status=status, details="\n".join([how, *last_lines]))
