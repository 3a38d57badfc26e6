"""The probe runs of a calibration, started by the process that ran the tests.

Each kind of probe runs in a pytest process of its own. A crash, a hang or a cache filled under
another rounding mode therefore can't reach this one, and every fixture is built under the probe.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, product, repeat

from pytest_numgold.calibration import chaos
from pytest_numgold.calibration.probes import DIRECTED, RANDOM, Probe, Probed, probes_for
from pytest_numgold.report import words
from pytest_numgold.rerun.base import staged_golden
from pytest_numgold.rerun.children import Inherited, NotingPrograms
from pytest_numgold.rerun.protocol import Rerun, Status
from pytest_numgold.rerun.reruns import Conditions, Reruns
from pytest_numgold.results import TestRun
from pytest_numgold.runtime.rounding import (
    RandomRounding,
    Rounding,
    ShakenRounding,
    portable_variables,
)
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import StagedCapture

_SLOWDOWN, _RANDOM_SLOWDOWN = 20, 200
_GRACE_SECONDS = 10
_UNSEEDED_SHARE = 0.02  # a repeat that differs by more has drawn other numbers

# By the place of a test's run in this process's history.
Needs = dict[int, set[Probe]]
Results = dict[tuple[int, Probe], Rerun]


class Probing:
    def __init__(self, reruns: Reruns) -> None:
        self._reruns, self._history = reruns, list[TestRun]()

    def prepare(self, run: TestRun | None = None) -> None:
        """A spare core begins the probes' imports before it is known that a test needs them."""
        if run is None:
            probes = {Probe.REPEAT} if self._reruns.invocation.cores > 1 else set()
        else:
            probes = probes_for(run.captures) if _wants_probes(run) else set()
        for probe in probes:
            self._reruns.prepare_forks(_variables(probe))

    def run(self) -> Probed:
        """A test that doesn't repeat may need a new process, or what earlier tests left."""
        self._history = self._reruns.ledger.in_order()
        needs = self._needs()
        # Only a repeat with the very same bits shows that forks compute as this process did.
        if not all(capture.digests for capture in self._values(needs)):
            self._reruns.end_forks()
        results = self._run(needs, after_earlier_tests=False)
        have_forked = self._reruns.has_forked
        odd = {
            place: probes
            for place, probes in needs.items()
            if not _repeats(self._history[place], results[place, Probe.REPEAT])
            and (have_forked or self._lacked_history(place, needs))
        }
        if odd:
            self._reruns.end_forks()
        results |= self._run(odd, after_earlier_tests=True)
        samples = self._sample([x for x in needs if self._is_scrambled(x, results)], needs, odd)
        self._reruns.end_forks()
        probed = Probed()
        for (place, probe), rerun in [*results.items(), *samples]:
            key = self._history[place].test
            if rerun.observed:
                probed.programs[key] = sorted(rerun.observed)
            if rerun.run and rerun.status is Status.PASSED:
                probed.runs.setdefault(key, []).extend((probe, x) for x in rerun.run.captures)
            elif probe is not Probe.SAMPLE:
                cause = rerun.details.partition("\n")[0]
                probed.notes.append(f"discarded the probe '{probe.value}' of {key}: {cause}")
        return probed

    def _is_scrambled(self, place: int, results: Results) -> bool:
        """Of a float that the test has given no tolerance and no rule."""
        run, context, again = (
            self._history[place],
            self._reruns.context,
            results[place, Probe.REPEAT],
        )
        if not _repeats(run, again, within=_UNSEEDED_SHARE):
            return False
        reruns = (results.get((place, probe)) for probe in (*DIRECTED, *RANDOM, Probe.PORTABLE))
        probed = [x for rerun in reruns if rerun and rerun.run for x in rerun.run.captures]
        for capture in (x for x in _results_of(run) if x.wants_probes):
            like = (
                x
                for x in probed
                if (x.name, x.entry.structure) == (capture.name, capture.entry.structure)
            )
            first, *others = (staged_golden(context, run, x).sources for x in (capture, *like))
            rules = capture.entry.rules
            plain = (
                x.path for x in capture.entry.arrays if not (x.up_to or rules.has_tolerance(x.path))
            )
            eps = chaos.coarsest_eps(first.values())
            if any(chaos.is_scrambled(first[x], [y[x] for y in others], eps) for x in plain):
                return True
        return False

    def _sample(
        self, places: list[int], needs: Needs, odd: Needs
    ) -> list[tuple[tuple[int, Probe], Rerun]]:
        if not places:
            return []
        tests = words.count(len(places), "test")
        self._reruns.invocation.say(
            f"rounding scrambles {tests}: taking {chaos.SAMPLES} more samples"
        )
        groups: dict[tuple[bool, bool], list[int]] = {}
        for place in places:
            # The rounding mode reaches neither a GPU nor 16 bits.
            groups.setdefault((Probe.RANDOM_AGAIN in needs[place], place in odd), []).append(place)
        batches, wanted = [], []
        for ((by_operator, is_odd), own), seed in product(groups.items(), range(chaos.SAMPLES)):
            instrument = (
                RandomRounding(len(RANDOM) + seed)
                if by_operator
                else Inherited(ShakenRounding(seed))
            )
            conditions = replace(_conditions(Probe.RANDOM, is_odd), instrument=instrument)
            batches.append(([self._history[place] for place in own], conditions))
            wanted += [(place, Probe.SAMPLE) for place in own]
        return list(zip(wanted, chain(*self._reruns.run_all(batches)), strict=True))

    def _needs(self) -> Needs:
        """A later width is only repeated, and only if it has other bits than those before."""
        failed = {run.test for run in self._history if not run.passed}
        needs, bits = {}, dict[str, list[list[str]]]()
        for place, run in enumerate(self._history):
            if run.test in failed or not _wants_probes(run):
                continue
            own = [capture.entry.reference_bits for capture in run.captures]
            if run.width == run.selected_widths[0]:
                needs[place] = probes_for(run.captures)
            elif own not in bits.get(run.test, ()):
                needs[place] = {Probe.REPEAT}
            bits.setdefault(run.test, []).append(own)
        return needs

    def _lacked_history(self, place: int, needs: Needs) -> bool:
        key = self._history[place].test
        return any(x not in needs and self._history[x].test != key for x in range(place))

    def _values(self, places: Iterable[int]) -> Iterator[StagedCapture]:
        return (x for place in places for x in _results_of(self._history[place]))

    def _run(self, needs: Needs, *, after_earlier_tests: bool) -> Results:
        places = {probe: [x for x in needs if probe in needs[x]] for probe in Probe}
        places = {probe: own for probe, own in places.items() if own}
        batches = [
            ([self._history[place] for place in own], _conditions(probe, after_earlier_tests))
            for probe, own in places.items()
        ]
        answers = self._reruns.run_all(batches)
        return {
            (place, probe): rerun
            for (probe, own), reruns in zip(places.items(), answers, strict=True)
            for place, rerun in zip(own, reruns, strict=True)
        }


def _conditions(probe: Probe, after_earlier_tests: bool) -> Conditions:
    instrument: RandomRounding | NotingPrograms | None = None
    if probe in RANDOM:
        instrument = RandomRounding(RANDOM.index(probe))
    elif probe in DIRECTED:
        instrument = NotingPrograms(Inherited(Rounding(probe.value)))
    return Conditions(
        variables=_variables(probe),
        may_fork=True,
        width=None if probe is Probe.REPEAT else 1,
        instrument=instrument,
        after_earlier_tests=after_earlier_tests,
        slowdown=_RANDOM_SLOWDOWN if probe in RANDOM else _SLOWDOWN,
        grace=_GRACE_SECONDS,
    )


def _repeats(run: TestRun, rerun: Rerun, within: float = 1e-4) -> bool:
    again = rerun.run.captures if rerun.run and rerun.status is Status.PASSED else []
    first = _results_of(run)
    return len(again) == len(first) and all(map(_is_like, first, again, repeat(within)))


def _variables(probe: Probe) -> dict[str, str]:
    # A module compiled under directed rounding may hold other constants.
    variables = {"PYTHONDONTWRITEBYTECODE": "1"}
    return variables | (portable_variables() if probe is Probe.PORTABLE else {})


def _wants_probes(run: TestRun) -> bool:
    return any(capture.wants_probes for capture in run.captures)


def _results_of(run: TestRun) -> list[StagedCapture]:
    """Without the stored inputs of `golden_given`, which a probe doesn't observe."""
    return [capture for capture in run.captures if capture.entry.layout is None]


def _is_like(first: StagedCapture, second: StagedCapture, within: float) -> bool:
    """Where bits aren't expected to repeat, other inputs still show in the statistics."""
    if first.digests or first.entry.structure != second.entry.structure:
        return first.bits is not None and first.bits == second.bits
    return all(map(_has_like_statistics, first.entry.arrays, second.entry.arrays, repeat(within)))


def _has_like_statistics(first: StoredArray, second: StoredArray, within: float) -> bool:
    pairs = ((first.min, second.min), (first.max, second.max), (first.mean, second.mean))
    return all(abs((a or 0) - (b or 0)) <= within * first.magnitude for a, b in pairs)
