"""An errand is a function that a child calls in place of a test, once it has collected."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pytest_numgold.rerun.protocol import Rerun, Status
from pytest_numgold.rerun.runs import OutOfTimeError, Runs
from pytest_numgold.rerun.versions import Version


class Errands:
    """This keeps one child for each version, which has imported the files of some tests."""

    def __init__(self, runs: Runs, versions: Sequence[Version], tests: Sequence[int]) -> None:
        self._runs = runs
        self._tests = [runs.tests[test] for test in tests]
        self._conditions = [
            replace(runs.on(version, runs.fastest), replica=number, watch=None)
            for number, version in enumerate(versions)
        ]

    def __enter__(self) -> "Errands":
        return self

    def __exit__(self, *error: object) -> None:
        self._runs.reruns.finish()

    def run(self, errands: Sequence[Sequence[Callable[[], Any]]], limit: float) -> list[list[Any]]:
        """Return what each version's errands give, each within a limit in seconds.

        One that ends its process gives a text that says how, and one that didn't run gives None.
        """
        if time.monotonic() > self._runs.deadline:
            raise OutOfTimeError
        batches = [
            (self._tests, replace(conditions, errands=own, grace=limit))
            for conditions, own in zip(self._conditions, errands, strict=True)
        ]
        return [list(map(_answer, own)) for own in self._runs.reruns.run_all(batches)]


def _answer(rerun: Rerun) -> Any:
    if rerun.status is Status.TIMED_OUT:
        return "no end within its time"
    return "a crash of its process" if rerun.status is Status.CRASHED else rerun.observed
