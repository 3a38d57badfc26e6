"""A process that ends pytest's children and deletes their files, however pytest itself ends.

A child can't watch for that itself while it is inside a C loop. This file also runs as a script,
with nothing but the standard library.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

# How long an interrupted child may take to tear down its fixtures.
TEARDOWN_SECONDS = 3


class Watchdog:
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
        self._send(f"+{pid}")

    def forget(self, pid: int) -> None:
        self._send(f"-{pid}")

    def close(self) -> None:
        self._close_pipe()
        self._process.wait()

    def _send(self, line: str) -> None:
        with suppress(OSError):
            os.write(self._pipe, f"{line}\n".encode())

    def _close_pipe(self) -> None:
        with suppress(OSError):
            os.close(self._pipe)
        self._pipe = -1


def interrupt(pid: int) -> None:
    """Windows has no signal for that, so the process is killed there."""
    with suppress(OSError):
        os.kill(pid, signal.SIGINT)


def kill(pid: int) -> None:
    """With all that it has started, since each child leads a process group."""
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
    for line in sys.stdin:
        if line.startswith("+"):
            children.add(int(line[1:]))
        else:
            children.discard(int(line[1:]))
    for pid in children:
        interrupt(pid)
    deadline = time.monotonic() + TEARDOWN_SECONDS
    while any(map(_is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in children:
        kill(pid)
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    _main()
