"""The ways in which a test is run again to measure its noise, and what those runs gave."""

from collections.abc import Sequence
from enum import Enum

import msgspec

from pytest_numgold.environment.matching import on_accelerator
from pytest_numgold.runtime.rounding import can_direct_rounding
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import float_format


class Probe(Enum):
    """The slowest come first, so that they start first."""

    RANDOM = "random"  # each torch operator in a wider type, rounded at random
    RANDOM_AGAIN = "random again"  # from another seed
    PORTABLE = "portable"  # on the oldest instruction set
    REPEAT = "repeat"  # as it ran
    DOWN = "down"  # every operation rounded down
    UP = "up"
    SAMPLE = "sample"  # one of many that round at random, for a result that rounding scrambles


DIRECTED = (Probe.DOWN, Probe.UP)
RANDOM = (Probe.RANDOM, Probe.RANDOM_AGAIN)
ProbeRun = tuple[Probe, StagedCapture]


def probes_for(captures: Sequence[StagedCapture]) -> set[Probe]:
    """Those that can move these values. The rounding mode reaches neither GPUs nor 16 bits."""
    formats = [float_format(x.dtype) for each in captures for x in each.entry.arrays]
    narrow = [limits.eps > 1e-4 for limits in formats if limits]
    has_torch = any("torch.version" in each.environment for each in captures)
    on_device = any(on_accelerator(each.environment) for each in captures)
    probes = {Probe.REPEAT}
    if not (has_torch and narrow and all(narrow)):
        probes |= {*DIRECTED} if can_direct_rounding() else set()
        probes |= set() if on_device else {Probe.PORTABLE}
    if has_torch:
        needs_pair = on_device or any(narrow) or Probe.DOWN not in probes
        probes |= {*RANDOM} if needs_pair else {Probe.RANDOM}
    return probes


class Probed(msgspec.Struct):
    runs: dict[str, list[ProbeRun]] = {}  # by the test's key
    notes: list[str] = []
    programs: dict[str, list[str]] = {}  # that a test starts, and that no probe reaches

    def update(self, other: "Probed") -> None:
        self.notes += other.notes
        self.programs |= other.programs
        for test, runs in other.runs.items():
            self.runs.setdefault(test, []).extend(runs)

    def by_name(self, test: str) -> dict[str, list[ProbeRun]]:
        runs: dict[str, list[ProbeRun]] = {}
        for probe, capture in self.runs.get(test, ()):
            runs.setdefault(capture.name, []).append((probe, capture))
        return runs
