"""Inside a template: import the libraries, then fork for each request."""

import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from pytest_numgold.plugin.child.messages import STARTUP_SECONDS

# pyarrow's allocator starts this one, and does without it in a fork.
_DISPENSABLE_THREAD = "jemalloc_bg_thd"
_PR_SET_PDEATHSIG = 1


def become_fork(incoming: BinaryIO, requests: socket.socket) -> None:
    """Returns only in a fork, which has the standard streams that its request carried."""
    # While it imports, nothing else would tell it that pytest was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    requests.send(b".")  # raises if that has happened already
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
    """False if that leaves what forks would lack or share: a thread, an open file or a folder."""
    events: set[str] = set()
    sys.addaudithook(lambda event, _: events.add(event))
    files = _open_files()
    gc.disable()  # imports make many objects and little garbage
    while libraries := pickle.load(incoming):
        signal.alarm(STARTUP_SECONDS)
        for name in libraries:
            with suppress(Exception):
                import_module(name)
        signal.alarm(0)
    gc.freeze()
    gc.enable()
    return "tempfile.mkdtemp" not in events and _open_files() == files and not _has_threads()


def _open_files() -> set[Path]:
    """A fork that reads one moves the position of all the others."""
    return {x for x in Path("/proc/self/fd").iterdir() if x.exists() and not x.is_char_device()}


def _has_threads() -> bool:
    """After a fork, since OpenBLAS ends its threads for one, and starts them again when needed."""
    if not (trial := os.fork()):
        os._exit(0)
    os.waitpid(trial, 0)
    others = (x for x in Path("/proc/self/task").iterdir() if x.name != str(os.getpid()))
    return any((x / "comm").read_text().strip() != _DISPENSABLE_THREAD for x in others)
