"""End pytest's children and undo what they did, however pytest itself ends.

A child can't watch for that itself while it is inside a C loop. This file also runs as a script,
with nothing but the standard library.
"""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

# An interrupted child gets this long to tear down its fixtures, while a user waits after Ctrl-C.
TEARDOWN_SECONDS = 3


class Watchdog:
    """This process waits for the end of pytest, and then deletes the scratch `folder` too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        reading, self._pipe = os.pipe()
        command = [sys.executable, "-I", "-S", __file__, str(folder)]
        quiet = subprocess.DEVNULL
        self._process = subprocess.Popen(
            command, stdin=reading, stdout=quiet, stderr=quiet, start_new_session=True
        )
        os.close(reading)
        if sys.platform != "win32":
            # A test's forked worker would keep the pipe open after pytest had died.
            os.register_at_fork(after_in_child=self._close_pipe)

    def watch(self, pid: int) -> None:
        self._send("watch", pid)

    def forget(self, pid: int) -> None:
        self._send("forget", pid)

    def kill(self, pid: int) -> None:
        """Kill a process that it watches, with all that this has started."""
        _kill(pid)
        self.forget(pid)

    def delete(self, folder: str) -> None:
        """Have a part of the scratch folder deleted now, without waiting for that."""
        self._send("delete", folder)

    def call_at_end(self, script: str, function: str, *arguments: str) -> None:
        """Have a function of a script called once the children have ended."""
        self._send("call", [script, function, arguments])

    def close(self) -> None:
        self._close_pipe()
        self._process.wait()

    def _send(self, verb: str, subject: object) -> None:
        with suppress(OSError):
            os.write(self._pipe, f"{json.dumps([verb, subject])}\n".encode())

    def _close_pipe(self) -> None:
        with suppress(OSError):
            os.close(self._pipe)
        self._pipe = -1


def interrupt(pid: int) -> None:
    """Interrupt a process. Windows has no signal for that, so it is killed there."""
    with suppress(OSError):
        os.kill(pid, signal.SIGINT)


def _kill(pid: int) -> None:
    """Kill a child with all that it has started, which is the process group that it leads."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def _is_running(pid: int) -> bool:
    if sys.platform != "win32":
        with suppress(OSError):
            os.kill(pid, 0)
            return True
    return False


def _main() -> None:
    children = set()
    calls = []
    for verb, subject in map(json.loads, sys.stdin):
        if verb == "watch":
            children.add(subject)
        elif verb == "forget":
            children.discard(subject)
        elif verb == "delete":
            shutil.rmtree(subject, ignore_errors=True)
        else:
            calls.append(subject)
    for pid in children:
        interrupt(pid)
    deadline = time.monotonic() + TEARDOWN_SECONDS
    while any(map(_is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in children:
        _kill(pid)
    for script, function, arguments in calls:
        runpy.run_path(script)[function](*arguments)
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    _main()
