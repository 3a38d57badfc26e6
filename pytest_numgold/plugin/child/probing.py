"""The probe runs of `--calibrate-goldens`, seen from the controller.

Each kind of probe runs in a pytest process of its own. A crash, a hang or a cache filled under
another rounding mode therefore can't reach this one, and every fixture is built under the probe.
"""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest

from pytest_numgold.calibration.probes import DIRECTED, PORTABLE
from pytest_numgold.plugin.startup import PROBE_VARIABLE
from pytest_numgold.runtime.rounding import can_direct_rounding, portable_variables
from pytest_numgold.store.staged import Observation

_SLOWDOWN = 20
_GRACE_SECONDS = 10
_STARTUP_SECONDS = 120


class Job(msgspec.Struct):
    kind: str
    root: str
    staging: str
    log: str
    time_limits: dict[str, float]  # by key


class Event(msgspec.Struct):
    """A line of the log. A test's first line has neither observations nor a problem."""

    key: str
    observations: list[Observation] | None = None
    problem: str | None = None


class Probes:
    def __init__(self, config: pytest.Config, root: Path, staging: Path) -> None:
        self.config, self.root, self.staging = config, root, staging
        self.results: dict[str, dict[str, list[Observation]]] = {}  # by key, then by kind
        self.notes: list[str] = []

    def run(self, seconds: dict[str, float]) -> None:
        """`seconds` is how long each test to probe took."""
        if not seconds:
            return
        if not can_direct_rounding():
            self.notes.append("no probe ran: this platform has no working fesetround")
            return
        # Any test may be the one that pays for a shared fixture in the probe.
        shared = 2 * max(seconds.values()) + _GRACE_SECONDS
        limits = {key: _SLOWDOWN * taken + shared for key, taken in seconds.items()}
        for kind in (*DIRECTED, PORTABLE):
            waiting = dict(limits)
            while waiting:
                self._run_process(kind, waiting)

    def _run_process(self, kind: str, waiting: dict[str, float]) -> None:
        """Removes the tests that it has dealt with from `waiting`: always at least one."""
        log, job_file = self.staging / "probe.log", self.staging / "probe.job"
        log.write_bytes(b"")
        job = Job(kind, str(self.root), str(self.staging), str(log), waiting)
        job_file.write_bytes(msgspec.json.encode(job))
        # A module compiled under directed rounding may hold other constants.
        variables = {PROBE_VARIABLE: str(job_file), "PYTHONDONTWRITEBYTECODE": "1"}
        variables |= portable_variables() if kind == PORTABLE else {}
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable, "-m", "pytest", *map(str, self.config.invocation_params.args)],
                cwd=self.config.invocation_params.dir,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=sum(waiting.values()) + _STARTUP_SECONDS,
            )
        # The last piece is empty, or a line that a crash cut short.
        lines = log.read_bytes().split(b"\n")[:-1]
        events = {x.key: x for x in (msgspec.json.decode(line, type=Event) for line in lines)}
        never_started = {key: Event(key, problem="its process didn't reach it") for key in waiting}
        for key, event in (events or never_started).items():
            limit = waiting.pop(key)
            if event.observations is not None:
                self.results.setdefault(key, {})[kind] = event.observations
            else:
                problem = event.problem or f"it crashed, or ran for more than {limit:.0f} s"
                self.notes.append(f"discarded the probe '{kind}' of {key}: {problem}")
