"""The processes that a test starts. They read its width from variables, up to the core count."""

import os
import sys

from pytest_numgold.runtime.variables import usable_cores

POOL_NAME = "subprocesses"
# A process that has imported a numerical library has used more than this.
_LEAST_SECONDS = 0.05


class Spawning:
    """From the start of one test."""

    def __init__(self, width: int | None) -> None:
        self._width = width
        self._before = _children_seconds() if width else 0.0

    def widths(self) -> dict[str, int]:
        """Empty unless the test has a width, and has started any."""
        if self._width is None:
            return {}
        running = getattr(sys.modules.get("multiprocessing"), "active_children", list)
        if _children_seconds() - self._before < _LEAST_SECONDS and not running():
            return {}
        return {POOL_NAME: min(self._width, usable_cores())}


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
