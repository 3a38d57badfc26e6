"""Running tests on mixes of a base and the working tree, to name and judge their edits."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from itertools import combinations
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pytest_numgold.compare.values import Comparison
from pytest_numgold.edits import verdict as verdicts
from pytest_numgold.edits.diff import Diff, are_linked
from pytest_numgold.edits.search import Culprit, Mix, Outcome, Search
from pytest_numgold.edits.source import Edit
from pytest_numgold.edits.verdict import Arrays, Judgement
from pytest_numgold.environment.matching import on_accelerator
from pytest_numgold.record.changes import differences
from pytest_numgold.report import words
from pytest_numgold.rerun.base import staged_golden
from pytest_numgold.rerun.checkout import Checkout
from pytest_numgold.rerun.protocol import Rerun, Status
from pytest_numgold.rerun.reruns import Conditions, Reruns
from pytest_numgold.rerun.site import sitecustomize
from pytest_numgold.results import TestRun, Verdict
from pytest_numgold.runtime.float64 import Float64
from pytest_numgold.runtime.rounding import DirectedFunctions, can_direct_rounding
from pytest_numgold.runtime.variables import variables_set
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.leaf import gather

_MOST_PAIRS = 20
_INSTRUMENTED_SLOWDOWN = 200
_PROBES = ("down", "up")


class OutOfTimeError(Exception):
    pass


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


class Inherited:
    """An instrument that the Python processes which a test starts run under too."""

    def __init__(self, instrument: AbstractContextManager[Any]) -> None:
        self.instrument = instrument

    def __enter__(self) -> Any:
        path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        variables = {
            sitecustomize.INSTRUMENT: pickle.dumps(self.instrument).hex(),
            "PYTHONPATH": os.pathsep.join(
                filter(None, dict.fromkeys([sitecustomize.FOLDER, *path]))
            ),
            # A module compiled under directed rounding may hold other constants.
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        self._stack = ExitStack()
        self._stack.enter_context(variables_set(variables))
        self._stack.callback(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode)
        sys.dont_write_bytecode = True
        return self._stack.enter_context(self.instrument)

    def __exit__(self, *error: object) -> None:
        self._stack.close()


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
        self.deadline, self.runs = deadline, 0
        self.base: tuple[Checkout, Diff] | None = None
        self.varying: set[Assertion] = set()  # these count as the same within their tolerance
        self.troubles: dict[Status, str] = {}  # of the mixes that didn't run
        self._results: dict[tuple[object, ...], dict[int, Rerun]] = {}

    def run(
        self, jobs: Iterable[tuple[Mix | None, str]], tests: Sequence[int]
    ) -> list[dict[int, Rerun]]:
        """Each job is a version, and "plain", "again", "calls", "float64", "down" or "up"."""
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
                batches[key] = [self.tests[test] for test in missing], conditions
            self.runs += len(batches)
            answers = self.reruns.run_all(list(batches.values()), self._at_once)
        for key, reruns in zip(batches, answers, strict=True):
            self._results[key] |= zip(wanted[key], reruns, strict=True)
        return [self._results[key] for key in keys]

    def forget_base(self) -> None:
        self._results = {key: x for key, x in self._results.items() if key[0] is None}

    @property
    def _at_once(self) -> int:
        """A GPU's memory may not hold the model twice."""
        checks = (check for test in self.tests for check in test.checks)
        on_gpu = any(on_accelerator(check.environment) for check in checks)
        return 1 if on_gpu or not self.conditions.may_fork else self.reruns.invocation.cores

    def _conditions(self, way: str) -> Conditions:
        slow = replace(self.conditions, slowdown=_INSTRUMENTED_SLOWDOWN)
        if way == "calls":
            return replace(slow, instrument=Calls())
        if way == "float64":
            return replace(slow, instrument=Inherited(Float64()), from_start=True)
        if way in _PROBES:  # the rounding mode belongs to one thread
            return replace(slow, instrument=Inherited(DirectedFunctions(way)), width=1)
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
        for ways in (["float64"] if has_torch else [], _PROBES if can_direct_rounding() else []):
            places = [place for place in range(len(pairs)) if place not in found]
            if not (ways and places):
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
                if ways is _PROBES:
                    probes = ([x for x in side[1:] if x] for side in (olds, news))
                    found[place] = verdicts.by_probes(olds[0], news[0], *probes)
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


class Judged(NamedTuple):
    culprit: Culprit
    values: dict[Assertion, Judgement]  # those that it moves

    @property
    def verdict(self) -> Verdict:
        return verdicts.worst(self.values.values()).verdict if self.values else Verdict.ROUNDING


class EditSearch:
    """For values that the base computes otherwise than the working tree."""

    def __init__(self, versions: Versions, values: Sequence[Assertion]) -> None:
        assert versions.base is not None
        self.versions, self.values, self.diff = versions, values, versions.base[1]
        self.judged: list[Judged] = []
        self.suspects: list[Culprit] = []  # found, but not judged yet
        self.has_torch = any(versions.tests[x.test].has_torch for x in values) or any(
            "torch" in edit.new_words for edit in self.diff.edits
        )

    def run(self) -> list[Assertion]:
        """Returns the values whose move no mix of the edits gives in full."""
        say, open_values = self.versions.reruns.invocation.say, list(self.values)
        unexplained: list[Assertion] = []
        while open_values:
            # The cheapest test finds edits, which may then account for the others too.
            test = min((x.test for x in open_values), key=lambda x: self.versions.tests[x].seconds)
            own = [value for value in open_values if value.test == test]
            edits = self._candidates(own)
            say(f"trying {words.count(len(edits), 'edit')} on {self.versions.tests[test].test}")
            search = Search(self.diff, partial(self._compare, own))
            try:
                search.run(edits)
            finally:
                self.suspects += [x for x in search.culprits if x not in self.suspects]
            together = frozenset[Edit]().union(*(x.after for x in self.suspects))
            unexplained += self._unlike_now(
                frozenset[Edit]().union(*(x.after for x in search.culprits)), own
            )
            open_values = self._unlike_now(together, [x for x in open_values if x not in own])
        say(f"judging {words.count(len(self.suspects), 'edit')}")
        for judged in self._joined(self._judge_all(self.suspects)):
            self.judged.append(judged)
        self.suspects = []
        for judged in list(self.judged):
            narrowed = self._narrowed(judged)
            self.judged.remove(judged)
            self.judged += narrowed
        return unexplained

    def _candidates(self, values: list[Assertion]) -> list[Edit]:
        """Without the functions that the test doesn't call, unless the others fall short."""
        [calls] = self.versions.run([(None, "calls")], [values[0].test])
        called = {(os.path.realpath(x), line) for x, line in calls[values[0].test].observed or ()}
        likely = [
            edit
            for edit in self.diff.edits
            if not (edit.is_function and edit.new)
            or (str(self.diff.top / edit.file), edit.line) in called
        ]
        return self.diff.edits if self._unlike_now(frozenset(likely), values) else likely

    def _unlike_now(self, mix: Mix, values: list[Assertion]) -> list[Assertion]:
        now, mixed = self.versions.run([(None, "plain"), (mix, "plain")], _tests_of(values))
        return [x for x in values if not self.versions.are_same(x, now[x.test], mixed[x.test])]

    def _compare(self, values: list[Assertion], before: Mix, mixes: Sequence[Mix]) -> list[Outcome]:
        jobs = [(mix, "plain") for mix in (before, *mixes)]
        first, *results = self.versions.run(jobs, _tests_of(values))
        outcomes = []
        for result in results:
            same = [self.versions.are_same(x, first[x.test], result[x.test]) for x in values]
            if None in same:
                rerun = result[values[same.index(None)].test]
                self.versions.troubles.setdefault(rerun.status, rerun.details)
            outcomes.append(
                Outcome.BROKEN if None in same else Outcome.SAME if all(same) else Outcome.MOVED
            )
        return outcomes

    def _judge_all(
        self, culprits: Sequence[Culprit], values: Sequence[Assertion] = ()
    ) -> list[Judged]:
        values = values or self.values
        mixes = [mix for culprit in culprits for mix in (culprit.before, culprit.after)]
        results = iter(self.versions.run([(mix, "plain") for mix in mixes], _tests_of(values)))
        moved = [
            [x for x in values if self.versions.are_same(x, old[x.test], new[x.test]) is False]
            for old, new in zip(results, results, strict=True)
        ]
        # Side by side, which `judge` alone couldn't do.
        if all(own == moved[0] for own in moved) and moved and moved[0]:
            ways = ["float64"] if self.has_torch else _PROBES if can_direct_rounding() else []
            self.versions.run([(mix, way) for mix in mixes for way in ways], _tests_of(moved[0]))
        judged = []
        for culprit, own in zip(culprits, moved, strict=True):
            pairs = [(value, value) for value in own]
            found = self.versions.judge(
                culprit.before, culprit.after, pairs, has_torch=self.has_torch
            )
            judged.append(Judged(culprit, dict(zip(own, found, strict=True))))
        return judged

    def _joined(self, judged: list[Judged]) -> list[Judged]:
        """Edits that each change the result may undo each other, as a change of units does."""
        changed = [x for x in judged if x.verdict is Verdict.CHANGED]
        pairs = [pair for pair in combinations(changed, 2) if _are_linked(*pair)][:_MOST_PAIRS]
        for group in [*pairs, *([tuple(changed)] if changed[1:] else [])]:
            if all(each in judged for each in group):
                edits = frozenset[Edit]().union(*(each.culprit.edits for each in group))
                before = frozenset[Edit]().union(*(each.culprit.before for each in group)) - edits
                values = list({value: None for each in group for value in each.values})
                if Outcome.BROKEN in self._compare(values, before, [before | edits]):
                    continue
                [joint] = self._judge_all([Culprit(edits, before)], values)
                if joint.verdict in (Verdict.ROUNDING, Verdict.LESS_ACCURATE):
                    judged = [each for each in judged if each not in group] + [joint]
        return [each for each in judged if each.values]

    def _narrowed(self, whole: Judged) -> list[Judged]:
        """To its hunks, as far as those run."""
        edits = sorted(whole.culprit.edits, key=lambda edit: (edit.file, edit.line))
        hunks = [hunk for edit in edits for hunk in edit.hunks]
        if len(hunks) == len(edits):
            return [whole]
        values = list(whole.values)
        culprits = Search(self.diff, partial(self._compare, values)).run(
            hunks, whole.culprit.before
        )
        if whole.verdict is Verdict.ROUNDING and culprits:
            guilty = frozenset[Edit]().union(*(culprit.edits for culprit in culprits))
            return [whole._replace(culprit=whole.culprit._replace(edits=guilty))]
        parts = self._joined(self._judge_all(culprits, values))
        # A hunk may look worse or better without the others than the whole definition is.
        is_consistent = parts and min(x.verdict.rank for x in parts) == whole.verdict.rank
        return parts if is_consistent else [whole]


def _are_linked(first: Judged, second: Judged) -> bool:
    return any(are_linked(a, b) for a in first.culprit.edits for b in second.culprit.edits)


def _tests_of(values: Iterable[Assertion]) -> list[int]:
    return sorted({value.test for value in values})
