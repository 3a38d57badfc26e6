"""A fork server imports a run's libraries while it runs, so that children start quickly.

A fork isn't always like a new process, since its libraries load before the project's own code.
Whoever uses one must check that it computes the same.
"""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from inspect import getattr_static
from pathlib import Path
from types import ModuleType
from typing import IO, BinaryIO

from pytest_numgold.environment.distributions import installed_on
from pytest_numgold.rerun import main
from pytest_numgold.rerun.protocol import STARTUP_SECONDS
from pytest_numgold.rerun.watchdog import Watchdog
from pytest_numgold.runtime.imports import author_of, is_installed
from pytest_numgold.runtime.start import process_start
from pytest_numgold.versions.interpreter import Interpreter

# pyarrow's allocator starts this one, and does without it in a fork.
_DISPENSABLE_THREAD = "jemalloc_bg_thd"


class Fork:
    """A fork stands for a `Popen`, as far as a child needs one. Its exit status is lost."""

    returncode = None

    def __init__(self, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self.stdin, self.stdout = stdin, stdout
        self.pid: int = pickle.load(stdout)

    def wait(self, timeout: float | None = None) -> None:
        hangup = select.poll()
        hangup.register(self.stdout, select.POLLHUP)
        hangup.poll(timeout and 1000 * timeout)


class ForkServer:
    """A fork server imports the libraries that it is sent, until its first fork."""

    def __init__(
        self,
        folder: Path,
        variables: Mapping[str, str],
        own: Container[str],
        watchdog: Watchdog,
        python: Interpreter | None = None,
    ) -> None:
        """Start the server, which will leave out the project's `own` modules."""
        self.has_forked = False
        self._is_sealed = False
        self._seen: set[str] = set()
        self._own = own
        self._watchdog = watchdog
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python.path if python else sys.executable, main.__file__, main.AS_FORK_SERVER],
                cwd=folder,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        watchdog.watch(self._process.pid)
        self._send((python or process_start()).import_path)

    def catch_up(self) -> None:
        """Have it import the libraries that this process has loaded since the last call."""
        if libraries := list(self._new_libraries()):
            self._send(libraries)

    def fork(self, output: IO[bytes]) -> Fork | None:
        """Wait for the imports and fork, or return None if the server has ended as unfit."""
        if not self._is_sealed:
            self._is_sealed = True
            self._send(None)
        (their_input, writing), (reading, their_output) = os.pipe(), os.pipe()
        stdin, stdout = os.fdopen(writing, "wb"), os.fdopen(reading, "rb")
        with suppress(OSError):
            socket.send_fds(self._requests, [b"."], [their_input, their_output, output.fileno()])
        os.close(their_input)
        os.close(their_output)
        try:
            fork = Fork(stdin, stdout)
        except EOFError:
            stdin.close()
            stdout.close()
            return None
        self.has_forked = True
        return fork

    def close(self) -> None:
        with suppress(OSError), self._requests, self._process:
            self._process.kill()
        self._watchdog.forget(self._process.pid)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _new_libraries(self) -> Iterator[str]:
        """Yield the installed modules, but not the tests and plugins that pytest loads itself."""
        for name in [name for name in list(sys.modules) if name not in self._seen]:
            self._seen.add(name)
            # An ordinary lookup would load a lazy module.
            spec = getattr_static(sys.modules.get(name), "__spec__", None)
            loader = getattr(spec, "loader", None)
            is_ordinary = isinstance(loader, SourceFileLoader | ExtensionFileLoader)
            is_library = is_ordinary and name.partition(".")[0] not in self._own
            if is_library and spec.name == name and is_installed(Path(spec.origin)):
                yield name


def become_fork(incoming: BinaryIO, requests: socket.socket) -> None:
    """Serve requests for forks, and return only in one, with the streams that it was sent."""
    if not _import_for_forks(incoming):
        os._exit(0)
    usual = signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no fork lingers as a zombie
    while streams := socket.recv_fds(requests, 1, 3)[1]:
        is_fork = os.fork() == 0
        for standard, stream in enumerate(streams):
            if is_fork:
                os.dup2(stream, standard)
            os.close(stream)
        if is_fork:
            requests.close()
            signal.signal(signal.SIGCHLD, usual)
            os.setsid()
            os.write(1, pickle.dumps(os.getpid()))
            return
    os._exit(0)


def _import_for_forks(incoming: BinaryIO) -> bool:
    """Import the libraries, and tell whether they left no thread, open file or folder behind."""
    # Each fork keeps this hook, which is called even for `id()`, so it runs no Python.
    unseen: dict[str, object] = {"tempfile.mkdtemp": None}
    sys.addaudithook(unseen.pop)
    files = _open_files()
    while libraries := pickle.load(incoming):
        signal.alarm(STARTUP_SECONDS)
        for name in libraries:
            with suppress(Exception):
                import_module(name)
        signal.alarm(0)
        if "numpy" in sys.modules:
            _do_what_each_fork_would()
    return bool(unseen) and _open_files() == files and not _has_threads()


def _do_what_each_fork_would() -> None:
    for name in ("assertion", "rerun.children", "noise.probes", "capture.watcher"):
        import_module(f"pytest_numgold.{name}")
    for distribution in installed_on(sys.path).values():
        _ = distribution.modules, distribution.is_pytest_plugin, distribution.is_editable
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            author_of(vars(module).get("__file__") or "<")


def _open_files() -> set[Path]:
    """Return the open files. A fork that read one would move its position for all the others."""
    return {x for x in Path("/proc/self/fd").iterdir() if x.exists() and not x.is_char_device()}


def _has_threads() -> bool:
    """Tell whether threads outlast a fork. OpenBLAS ends its own for one, and starts them anew."""
    if not (trial := os.fork()):
        os._exit(0)
    os.waitpid(trial, 0)
    others = (x for x in Path("/proc/self/task").iterdir() if x.name != str(os.getpid()))
    return any((x / "comm").read_text().strip() != _DISPENSABLE_THREAD for x in others)
