"""The probe runs of a calibration.

Each kind of probe runs in a pytest process of its own. A crash, a hang or a cache filled under
another rounding mode therefore can't reach this one, and every fixture is built under the probe.
"""

import pytest

from pytest_numgold.calibration.probes import DIRECTED, PORTABLE
from pytest_numgold.golden.context import Context
from pytest_numgold.plugin.child.messages import Task
from pytest_numgold.plugin.child.process import Child
from pytest_numgold.runtime.rounding import Rounding, can_direct_rounding, portable_variables
from pytest_numgold.store.staged import Observation

_SLOWDOWN = 20
_GRACE_SECONDS = 10


class Probes:
    def __init__(self, config: pytest.Config, context: Context) -> None:
        self.config, self.context = config, context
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
        for kind in (*DIRECTED, PORTABLE):
            # A module compiled under directed rounding may hold other constants.
            variables = {"PYTHONDONTWRITEBYTECODE": "1"}
            variables |= portable_variables() if kind == PORTABLE else {}
            child = Child(self.config, self.context, variables=variables)
            instrument = Rounding(kind) if kind in DIRECTED else None
            for key, taken in seconds.items():
                result = child.run(Task(key, 1, key, instrument, _SLOWDOWN * taken + shared))
                if result.outcome and not result.trouble:
                    self.results.setdefault(key, {})[kind] = result.outcome.observations
                else:
                    self.notes.append(f"discarded the probe '{kind}' of {key}: {result.details}")
            child.finish()
