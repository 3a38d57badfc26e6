"""These records carry what the probes gave from the process that ran them to the recording."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from pytest_numgold.compare.findings import Finding
from pytest_numgold.moved import Unreached
from pytest_numgold.noise.probes import Probe
from pytest_numgold.store.staged import StagedCapture


class ProbeRun(NamedTuple):
    """This is one value under one probe."""

    probe: Probe
    capture: StagedCapture
    unreached: frozenset[Unreached] = frozenset()
    programs: Sequence[str] = ()  # that its test started, and that the probe didn't reach


class VariationCause(NamedTuple):
    """This is what is known of why a test's bits vary from run to run."""

    findings: Sequence[Finding] = ()  # the operators that vary, or else the first such line
    is_cured: bool = False  # in deterministic mode, its bits repeated


class Probed(msgspec.Struct):
    """This holds the probe runs of a session's tests."""

    runs: dict[str, list[ProbeRun]] = {}  # by the test's key
    notes: list[str] = []
    causes: dict[str, VariationCause] = {}

    def update(self, other: "Probed") -> None:
        self.notes += other.notes
        self.causes |= other.causes
        for test, runs in other.runs.items():
            self.runs.setdefault(test, []).extend(runs)

    def by_name(self, test: str) -> dict[str, list[ProbeRun]]:
        runs: dict[str, list[ProbeRun]] = {}
        for run in self.runs.get(test, ()):
            runs.setdefault(run.capture.name, []).append(run)
        return runs
