"""These guards keep a call on other inputs from harming anything beyond its own process."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pytest_numgold.runtime.gpus import gpu_started
from pytest_numgold.runtime.imports import is_inquiry

if sys.platform != "win32":
    import resource

_MOST_MEMORY = 2 << 30  # that one call may add, which is 500 times its arguments
# With other numbers, such a call would reach another process, port or job than its test did.
_OUTSIDE = frozenset(
    """
    os.exec os.fork os.forkpty os.kill os.killpg os.posix_spawn os.spawn os.startfile os.system
    socket.bind socket.connect socket.getaddrinfo socket.sendmsg socket.sendto subprocess.Popen
    """.split()  # noqa: SIM905
)
# Python announces these before it opens a file, so the sandbox can undo what follows.
_ANNOUNCED = frozenset(
    {"open", "import", "os.listdir", "os.scandir", "ctypes.dlopen", "sqlite3.connect"}
)
_guards: list["Guard"] = []  # of the call that is running, if any is


class Guard:
    """This context manager limits the memory of a call, and what it can open or start.

    A number may be part of a file's name, as of a checkpoint's. Compiled code such as `torch.save`
    would overwrite that file unannounced, so it gets no file descriptor.
    """

    def __init__(self, *, allows_files: bool) -> None:
        self.has_refused = False
        self._allows_files = allows_files

    def __enter__(self) -> None:
        _install_hook()
        self._memory = _limited_memory()
        self._memory.__enter__()
        if sys.platform != "win32":
            self._files = resource.getrlimit(resource.RLIMIT_NOFILE)
        _guards.append(self)
        self._allow_files(False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _guards.pop()
        sys.setprofile(None)
        self._allow_files(True)
        self._memory.__exit__(None, None, None)
        self.has_refused |= "Too many open files" in str(error)

    def _allow_files(self, is_allowed: bool) -> None:
        if sys.platform != "win32":
            usual, hard = self._files
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (usual if is_allowed or self._allows_files else 0, hard)
            )

    def hear(self, event: str) -> None:
        if event in _OUTSIDE and not is_inquiry():
            self.has_refused = True
            raise PermissionError(f"{event} is refused for other inputs")
        if event in _ANNOUNCED:
            self._allow_files(True)
            sys.setprofile(self._after_opening)

    def _after_opening(self, *event: Any) -> None:
        """Take the descriptors away again at the next call or return, which follows the opening."""
        sys.setprofile(None)
        self._allow_files(self not in _guards)


@cache
def _install_hook() -> None:
    def on_event(event: str, arguments: object) -> None:
        if _guards:
            _guards[-1].hear(event)

    sys.addaudithook(on_event)


@contextmanager
def _limited_memory() -> Iterator[None]:
    """Make a call raise where it would fill memory. A GPU's driver maps far more than it uses."""
    if sys.platform != "linux" or gpu_started():
        yield
        return
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    usual, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = used + _MOST_MEMORY
    is_limited = usual != resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_DATA, (min(limit, usual) if is_limited else limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (usual, hard))
