"""Notices the processes that a test starts. They get its width, up to the number of cores."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from pytest_numgold.runtime.variables import usable_cores

POOL_NAME = "subprocesses"
# A process that has imported a numerical library has used more than this.
_LEAST_SECONDS = 0.05


class Spawning:
    """Watches, from the start of one test, whether it starts any process."""

    def __init__(self, width: int | None) -> None:
        self._width = width
        if width:
            self._before = _children_seconds()
            self._workers = _workers_so_far()

    def widths(self) -> dict[str, int]:
        """Return the width of the test's processes, if it has a width and has started any."""
        if self._width is None:
            return {}
        running = getattr(sys.modules.get("multiprocessing"), "active_children", list)
        has_workers = bool(running()) or _workers_so_far() != self._workers
        if _children_seconds() - self._before < _LEAST_SECONDS and not has_workers:
            return {}
        return {POOL_NAME: min(self._width, usable_cores())}


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _workers_so_far() -> str:
    """Return a text that changes whenever multiprocessing makes a process.

    A fork server's workers are its own children, so their time doesn't show here.
    """
    return repr(getattr(sys.modules.get("multiprocessing.process"), "_process_counter", count(1)))


_fork_servers: dict[int, dict[str, Any]] = {}  # by width


@contextmanager
def fork_server_for(width: int) -> Iterator[None]:
    """Give each width its own fork server, since one keeps the variables it started with."""
    outer = _swap_fork_server(_fork_servers.get(width, {}))
    try:
        yield
    finally:
        _fork_servers[width] = _swap_fork_server(outer)


def _swap_fork_server(state: dict[str, Any]) -> dict[str, Any]:
    """Swap the state of multiprocessing's fork server, and return the old one.

    Ending a server would wait for its workers, which a fixture may still have.
    """
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    fields = vars(server) if server else {}
    before = {name: value for name, value in fields.items() if name.startswith("_forkserver_")}
    fields.update({name: state.get(name) for name in before})
    return before
