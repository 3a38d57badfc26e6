"""Running tests on the working tree and on its mixes with a base, and judging their values."""

import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from types import CodeType, FrameType
from typing import NamedTuple

from pytest_numgold.compare.values import Comparison
from pytest_numgold.divergence.steps import Sampling
from pytest_numgold.edits import verdict as verdicts
from pytest_numgold.edits.diff import Diff
from pytest_numgold.edits.search import Mix
from pytest_numgold.edits.source import Edit
from pytest_numgold.edits.verdict import Arrays, Judgement
from pytest_numgold.record.changes import differences
from pytest_numgold.report import words
from pytest_numgold.rerun.base import staged_golden
from pytest_numgold.rerun.children import Inherited
from pytest_numgold.rerun.protocol import Rerun, Status
from pytest_numgold.rerun.reruns import Conditions, Reruns
from pytest_numgold.results import TestRun, Verdict
from pytest_numgold.runtime.float64 import Float64
from pytest_numgold.runtime.rounding import DirectedFunctions, can_direct_rounding
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.leaf import gather
from pytest_numgold.versions.checkout import Checkout
from pytest_numgold.versions.interpreter import Interpreter

_INSTRUMENTED_SLOWDOWN = 200
_QUIET_SECONDS = 20
# All searches together may take this many times as long as the tests, and some seconds more.
_SLOWDOWN, _SECONDS = 500, 600
BASE = frozenset[Edit]()
FORKED = Conditions(may_fork=True, slowdown=20, grace=20)
PROBES = ("down", "up")
# These also reach what modules compute as they load. They come last, as they may change test ids.
_EARLY_PROBES = ("down from the start", "up from the start")


class OutOfTimeError(Exception):
    pass


def time_limit(tests: Iterable[TestRun]) -> float:
    return _SECONDS + _SLOWDOWN * sum(test.seconds for test in tests)


def ways_to_judge(*, has_torch: bool) -> list[Sequence[str]]:
    """Each is tried for the values that those before it couldn't judge."""
    probes = [PROBES, _EARLY_PROBES] if can_direct_rounding() else []
    return [*([["float64"]] if has_torch else []), *probes]


class Calls:
    """A context manager. It gives the file and the first line of each function that ran."""

    def __enter__(self) -> set[tuple[str, int]]:
        self._codes, self._seen = set[CodeType](), set[tuple[str, int]]()
        threading.setprofile(self._on_event)
        sys.setprofile(self._on_event)
        return self._seen

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            self._codes.add(frame.f_code)

    def __exit__(self, *error: object) -> None:
        sys.setprofile(None)
        threading.setprofile(None)
        self._seen.update((code.co_filename, code.co_firstlineno) for code in list(self._codes))


class Assertion(NamedTuple):
    """One assertion of one test run."""

    test: int  # its place in a list
    name: str


def captures_of(rerun: Rerun) -> dict[str, StagedCapture]:
    captures = (*rerun.run.captures, *rerun.run.live_captures) if rerun.run else ()
    return {capture.name: capture for capture in captures}


class Versions:
    """Runs of some tests on the working tree, which is None here, and on mixes with a base."""

    def __init__(
        self, reruns: Reruns, tests: Sequence[TestRun], conditions: Conditions, deadline: float
    ) -> None:
        self.reruns, self.tests, self.conditions = reruns, tests, conditions
        self.deadline, self._runs, self._last_said = deadline, 0, time.monotonic()
        self.base: tuple[Checkout, Diff] | None = None
        self.python: Interpreter | None = None  # or this is the base, and BASE its only mix
        self.varying: set[Assertion] = set()  # these count as the same within their tolerance
        self.troubles: dict[Status, str] = {}  # of the mixes that didn't run
        self._results: dict[tuple[object, ...], dict[int, Rerun]] = {}

    def run(
        self, jobs: Iterable[tuple[Mix | None, str]], tests: Sequence[int]
    ) -> list[dict[int, Rerun]]:
        """Each job is a version, and "plain", "again", "calls", "lines", "float64" or a probe."""
        keys, batches, wanted = [], {}, {}
        with ExitStack() as stack:
            for mix, way in jobs:
                files = self.base[1].variant(mix) if self.base and mix is not None else {}
                version = (
                    None
                    if mix is None
                    else (self.base, files is None, *sorted((files or {}).items()))
                )
                # What a run in float64 observes adds up over its tests.
                keys.append(key := (version, way, tuple(tests) if way == "float64" else ()))
                known = self._results.setdefault(key, {})
                if files is None:
                    known |= dict.fromkeys(tests, Rerun(status=Status.NO_START))
                missing = [test for test in tests if test not in known]
                if not missing or key in batches:
                    continue
                if time.monotonic() > self.deadline:
                    raise OutOfTimeError
                conditions, wanted[key] = self._conditions(way), missing
                if self.base and mix is not None:
                    checkout = self.base[0]
                    if files or way != "plain":
                        stack.callback((checkout := checkout.variant(files or {})).delete)
                    conditions = replace(conditions, checkout=checkout)
                elif mix is not None:
                    conditions = replace(conditions, python=self.python)
                batches[key] = [self.tests[test] for test in missing], conditions
            answers = self.reruns.run_all(list(batches.values()))
        for key, reruns in zip(batches, answers, strict=True):
            self._results[key] |= zip(wanted[key], reruns, strict=True)
        self._show_progress(len(batches))
        return [self._results[key] for key in keys]

    def functions_called(self, test: int) -> Iterable[tuple[str, int]]:
        [calls] = self.run([(None, "calls")], [test])
        return calls[test].observed or ()

    def _show_progress(self, runs: int) -> None:
        self._runs += runs
        if runs and time.monotonic() - self._last_said >= _QUIET_SECONDS:
            self._last_said = time.monotonic()
            self.reruns.invocation.say(f"{words.count(self._runs, 'run')} so far")

    def forget_base(self) -> None:
        self._results = {key: x for key, x in self._results.items() if key[0] is None}

    def _conditions(self, way: str) -> Conditions:
        slow = replace(self.conditions, slowdown=_INSTRUMENTED_SLOWDOWN)
        if way == "calls":
            return replace(slow, instrument=Calls())
        if way == "lines":
            return replace(slow, instrument=Sampling(), shares_fixtures=False, watch=None)
        if way == "float64":
            return replace(slow, process_instrument=Inherited(Float64()))
        if way in PROBES + _EARLY_PROBES:  # the rounding mode belongs to one thread
            probe = Inherited(DirectedFunctions(way.split()[0]))
            if way in _EARLY_PROBES:
                return replace(slow, process_instrument=probe, width=1)
            return replace(slow, instrument=probe, width=1, forgives=True)
        return self.conditions

    def are_same(self, value: Assertion, first: Rerun, second: Rerun) -> bool | None:
        """None if either lacks the value."""
        a, b = (captures_of(rerun).get(value.name) for rerun in (first, second))
        if not (a and b):
            return None
        if (a.digests, a.entry.reference_bits) == (b.digests, b.entry.reference_bits):
            return True
        return value in self.varying and self.are_close(value, first, second)

    def are_close(self, value: Assertion, first: Rerun, second: Rerun) -> bool:
        old, new = (self._golden(value, rerun) for rerun in (first, second))
        return all(x.tolerated for x in differences(new, old, self._comparison(new)))

    def _golden(self, value: Assertion, rerun: Rerun) -> Golden:
        assert rerun.run is not None
        return staged_golden(self.reruns.context, rerun.run, captures_of(rerun)[value.name])

    def _comparison(self, golden: Golden) -> Comparison:
        defaults = self.reruns.context.settings.defaults
        return Comparison(golden.entry.rules, defaults, diagnoses=False)

    def arrays(
        self, value: Assertion, rerun: Rerun, like: tuple[Assertion, Rerun]
    ) -> Arrays | None:
        """Aligned to those of `like`, where the assertion has a rule for that."""
        if value.name not in captures_of(rerun):
            return None
        golden, arrays = self._golden(value, rerun), {}
        sources, references = golden.sources, self._golden(*like).references
        for path, source in sources.items():
            other = references.get(path)
            if other and other.source.shape == source.shape and path in golden.entry.rules.up_to:
                source, _ = self._comparison(golden).aligned(sources, references, path)
            arrays[path] = gather(source)
        return arrays

    def judge(
        self,
        old: Mix | None,
        new: Mix | None,
        pairs: Sequence[tuple[Assertion, Assertion]],
        *,
        has_torch: bool,
    ) -> list[Judgement]:
        """Of each pair, the first value in the version `old` against the second in `new`."""
        found: dict[int, Judgement] = {}
        unsure: set[int] = set()  # where float64 disagrees, but was given rounded numbers
        for ways in ways_to_judge(has_torch=has_torch):
            places = [place for place in range(len(pairs)) if place not in found]
            if ways is _EARLY_PROBES:
                places = [place for place, judgement in found.items() if judgement.may_be_noise]
            if not places:
                continue
            tests = sorted({pairs[place][0].test for place in places})
            jobs = [(version, way) for version in (old, new) for way in ("plain", *ways)]
            results = self.run(jobs, tests)
            for place in places:
                before, after = pairs[place]
                reruns, half = [result[before.test] for result in results], len(results) // 2
                olds = [self.arrays(before, x, (before, reruns[0])) for x in reruns[:half]]
                news = [self.arrays(after, x, (before, reruns[0])) for x in reruns[half:]]
                if not (olds[0] and news[0]):
                    continue
                if ways in (PROBES, _EARLY_PROBES):
                    probes = ([x for x in side[1:] if x] for side in (olds, news))
                    probed = verdicts.by_probes(olds[0], news[0], *probes)
                    if ways is PROBES or probed.move:  # which it lacks if a probe didn't get there
                        found[place] = probed
                elif olds[1] and news[1]:
                    judgement = verdicts.by_float64(olds[0], news[0], olds[1], news[1])
                    is_fair = reruns[1].observed == reruns[3].observed
                    if judgement and (is_fair or judgement.verdict is not Verdict.CHANGED):
                        found[place] = judgement
                    elif judgement:
                        unsure.add(place)
        for place in unsure:
            if place in found and found[place].verdict is Verdict.ROUNDING:
                text = f"{found[place].evidence}, but it differs in float64, given other inputs"
                found[place] = found[place]._replace(verdict=Verdict.UNDECIDED, evidence=text)
        unknown = Judgement(Verdict.UNDECIDED, "no probe could measure its noise")
        return [found.get(place, unknown) for place in range(len(pairs))]

    def tolerance(self, expected: Assertion, actual: Assertion) -> str | None:
        """For two values of the working tree, from the runs that have judged them."""
        runs = [
            x[expected.test]
            for key, x in self._results.items()
            if key[0] is None and expected.test in x
        ]
        like = expected, runs[0]
        sides = [
            [x for run in runs if (x := self.arrays(value, run, like))]
            for value in (expected, actual)
        ]
        pairs = [(side[0], other) for side in sides for other in side[1:]]
        return verdicts.measured_tolerance(sides[0][0], [(sides[0][0], sides[1][0]), *pairs])
