"""This module notices assertions in a child process, or in a thread that outlives its test.

Such a call raises where nobody may be listening, so it also leaves word here. Imports no NumPy.
"""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from pytest_numgold.runtime.imports import is_installed

# Names the file that a child process creates. It is inherited by fork and by spawn alike.
MAILBOX_VARIABLE = "NUMGOLD_MAILBOX"
_ASSERTION = "assert_golden"


class Origin(NamedTuple):
    """An origin is the test that started some work of a thread."""

    key: str
    nodeid: str


class ThreadWatcher:
    """A watcher knows which test each thread of one process is working for."""

    def __init__(self, root: Path) -> None:
        self.process = os.getpid()
        self.mailbox = f"{tempfile.gettempdir()}{os.sep}numgold-{os.urandom(8).hex()}"
        self._root = f"{root}{os.sep}"
        self._late: list[Origin] = []
        self._last: Origin | None = None
        self._shared: set[threading.Thread] = set()
        # What each other thread was doing when a test ended, and which test that was.
        self._lingering: dict[threading.Thread, tuple[FrameType | None, Origin]] = {}

    def child_asserted(self) -> bool:
        """Tell whether a child process has asserted since this was last asked."""
        if asserted := os.access(self.mailbox, os.F_OK):
            Path(self.mailbox).unlink(missing_ok=True)
        return asserted

    def share_threads(self, before: set[threading.Thread]) -> None:
        """Note that the threads started since `before` serve many tests."""
        self._shared |= set(threading.enumerate()) - before

    def end_test(self, origin: Origin) -> None:
        """Note what each thread is still doing as a test ends."""
        self._last = origin
        if threading.active_count() == 1 and not self._lingering:
            return
        frames = sys._current_frames()
        lingering = {}
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            job = self._job(thread, frames.get(thread.ident or 0))
            if job or isinstance(thread, threading.Timer):
                earlier = self._origin(thread, job)
                lingering[thread] = (job, earlier or origin)
        self._lingering = lingering

    def origin_of_this_thread(self) -> Origin | None:
        """Return the test that ended while this thread was at its present work."""
        thread = threading.current_thread()
        if thread not in self._lingering:
            return None
        return self._origin(thread, self._job(thread, sys._getframe()))

    def note_late(self, origin: Origin | None) -> None:
        if origin := origin or self._last:
            self._late.append(origin)

    def take_late(self, *, at_end: bool = False) -> list[Origin]:
        """Return the tests whose threads asserted too late, and forget them.

        At the end of the run, it also returns those whose threads may have an assertion ahead.
        """
        frames = sys._current_frames() if at_end else {}
        for thread, (_, origin) in self._lingering.items():
            frame = frames.get(thread.ident or 0)
            unfinished = frame and self._origin(thread, self._job(thread, frame))
            if unfinished and self._may_assert(thread, frame):
                self._late.append(origin)
        late = list(dict.fromkeys(self._late))
        self._late.clear()
        return late

    def _origin(self, thread: threading.Thread, job: FrameType | None) -> Origin | None:
        earlier, origin = self._lingering.get(thread, (None, None))
        return origin if earlier is job or isinstance(thread, threading.Timer) else None

    def _job(self, thread: threading.Thread, frame: FrameType | None) -> FrameType | None:
        """Return the outermost call into the project, of which each task has its own."""
        own = [x for x in _stack(frame) if self._is_own(x)]
        if own and thread in self._shared and _is_thread_target(own[-1]):
            return None
        return own[-1] if own else None

    def _is_own(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return file.startswith(self._root) and not is_installed(Path(file))

    def _may_assert(self, thread: threading.Thread, frame: FrameType | None) -> bool:
        codes = [x.f_code for x in _stack(frame) if self._is_own(x)]
        if isinstance(thread, threading.Timer) and not thread.finished.is_set():
            codes += filter(None, [getattr(thread.function, "__code__", None)])
        return any(_ASSERTION in (x.co_name, *x.co_names, *x.co_freevars) for x in codes)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_thread_target(frame: FrameType) -> bool:
    return frame.f_back is not None and frame.f_back.f_code.co_filename == threading.__file__


_watching: ThreadWatcher | None = None


@contextmanager
def watching(watcher: ThreadWatcher) -> Iterator[None]:
    """Make this the watcher of the process, for the block."""
    global _watching
    outer = _watching
    _watching = watcher
    try:
        yield
    finally:
        _watching = outer
        watcher.child_asserted()


def in_this_process() -> ThreadWatcher | None:
    """Return the watcher, or None in a child or where pytest isn't running."""
    return _watching if _watching and _watching.process == os.getpid() else None


def tell_parent() -> None:
    """Leave word for the parent process that its child has asserted."""
    with suppress(KeyError, OSError):
        Path(os.environ[MAILBOX_VARIABLE]).touch()
