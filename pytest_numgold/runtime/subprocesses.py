"""The processes that a test starts. They read its width from variables, up to the core count."""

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
    """From the start of one test."""

    def __init__(self, width: int | None) -> None:
        self._width = width
        if width:
            self._before, self._workers = _children_seconds(), _workers_so_far()

    def widths(self) -> dict[str, int]:
        """Empty unless the test has a width, and has started any."""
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
    """A fork server's workers are its own children, so their time doesn't show here."""
    return repr(getattr(sys.modules.get("multiprocessing.process"), "_process_counter", count(1)))


_fork_servers: dict[int, dict[str, Any]] = {}  # by width


@contextmanager
def fork_server_for(width: int) -> Iterator[None]:
    """multiprocessing's keeps the variables that it started with, so each width gets its own."""
    outer = _swap_fork_server(_fork_servers.get(width, {}))
    try:
        yield
    finally:
        _fork_servers[width] = _swap_fork_server(outer)


def _swap_fork_server(state: dict[str, Any]) -> dict[str, Any]:
    """Ending one would wait for its workers, which a fixture may still have."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    fields = vars(server) if server else {}
    before = {name: value for name, value in fields.items() if name.startswith("_forkserver_")}
    fields.update({name: state.get(name) for name in before})
    return before
