"""This searches for the simplest call on which two versions of one function differ."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.capture.samples import Sample
from pytest_numgold.inputs import differences
from pytest_numgold.inputs.calls import Attempt, Function, Outcome
from pytest_numgold.inputs.differences import Baseline, Evidence
from pytest_numgold.inputs.domain import Domain
from pytest_numgold.inputs.slots import Change, Changes, Slots
from pytest_numgold.inputs.snippet import Snippet, WriteChecks, WriteTest, split_path
from pytest_numgold.inputs.variations import Hints, Planner, Variation, nudged, simplifications
from pytest_numgold.moved import Judgement, Obstacle, Variety
from pytest_numgold.noise.probes import Probe, Trial, trials_for
from pytest_numgold.values.dtypes import dtype_name

# This runs errands on the old and on the new version, with a limit in seconds for each. For one
# that was stopped it gives a text that says how, and after a few of those None.
RunErrands = Callable[[Sequence[Sequence[Callable[[], Any]]], float], list[list[Any]]]

# A function gets so many variations, as far as its share of the work goes.
_FEWEST_CALLS = 20
_MOST_CALLS = 300
_WORK_OF_A_CALL = 1000  # for copying, sending and reading
_BYTES_FOR_A_UNIT = 20
_SLOWEST_SAMPLE = 2.0  # seconds
_GRACE_SECONDS = 2.0
_STARTUP_SECONDS = 30.0  # for the first calls, which may import or compile
_SLOWDOWN = 20
_PROBE_SLOWDOWN = 10  # times that
_MOST_STOPPED = 3
_MOST_JUDGED = 25  # calls that differ, near and far each. All of them may be rounding
_LARGE_MOVE = 1e-4  # of a result, which rounding seldom reaches
_MOST_SIMPLIFIED = 60  # calls, which halve 4,000 elements to two
# Its callers may have converted the arguments of a private helper, and removed the NaNs.
_UP_TO_CALLERS = frozenset({Variety.INTEGERS, Variety.NAN, Variety.LAYOUT})

_PLAIN = Trial()


class Pair(NamedTuple):
    """This is one call of a test, as each version got it."""

    old: Sample
    new: Sample


class Subject(NamedTuple):
    """This is an edited function, with all that the tests have shown of it."""

    old: Function
    new: Function
    number: int  # among the edited definitions
    pairs: Sequence[Pair]
    ranges: Mapping[str, tuple[float, float]] = {}  # of its scalar arguments
    hints: Hints = Hints()
    rewired: Collection[str] = ()  # the attributes that only one version reads
    unreached: Collection[int] = ()  # its changed lines that no test runs
    is_helper: bool = False  # it is private, and no test calls it directly
    seconds: float = 0.0  # of its slowest test


class Finding(NamedTuple):
    """This is a call that differs."""

    judgement: Judgement
    is_near: bool
    varieties: Mapping[str, Variety]
    snippet: Snippet
    lines: Mapping[int, set[int]]  # that it runs of each edited definition
    has_raised: bool


class _Tried(NamedTuple):
    """This is a variation with what each version gave."""

    variation: Variation
    old: Outcome
    new: Outcome


class Search:
    """This tries the samples of one function as they are, and then variations of them."""

    def __init__(self, subject: Subject, run: RunErrands, work: int) -> None:
        self.calls = 0  # of variations that the old version gave a result for
        self.stopped = 0
        self.obstacle: Obstacle | None = None
        self.has_reached = False  # a changed line that no test runs
        self._subject = subject
        self._run = run
        self._work = work
        self._limit = _STARTUP_SECONDS + _SLOWDOWN * subject.seconds
        self._slots: dict[int, Slots] = {}  # that both versions have, of the samples that are fit
        self._alignments: dict[int, Changes] = {}  # which give the new version the same numbers
        self._baselines: dict[int, Baseline] = {}
        self._costs: list[int] = []
        self._unseen: Finding | None = None  # on a sample as it is

    def run(self) -> Finding | None:
        self.obstacle = self._try_samples()
        if self._unseen:
            self.obstacle = None
            return self._unseen
        if self.obstacle:
            return None
        subject = self._subject
        self._domain = Domain(list(self._slots.values()), subject.ranges, subject.rewired)
        planner = Planner(self._slots, self._domain, subject.hints)
        cost = sum(self._costs) // len(self._costs)
        most = min(max(self._work // cost - 2 * len(self._costs), _FEWEST_CALLS), _MOST_CALLS)
        variations = planner.first(most)
        if not variations:
            self.obstacle = Obstacle.NO_NUMBERS
            return None
        differing, seeds = self._screen(variations)
        differing += self._screen(planner.around(seeds, most // 2))[0]
        if not self.calls:
            self.obstacle = Obstacle.NO_RESULT
        for is_near in (True, False):
            chosen = sorted((x for x in differing if self._is_near(x) == is_near), key=_priority)
            for tried in chosen[:_MOST_JUDGED]:
                if found := self._judge(tried):
                    return self._finding(tried, found, is_near=is_near)
        return None

    def _try_samples(self) -> Obstacle | None:
        """Keep the samples that work apart from their tests, or say why there are none."""
        obstacles: list[Obstacle | None] = []
        seconds = 0.0
        for sample, pair in enumerate(self._subject.pairs):
            functions = self._subject.old, self._subject.new
            errands = [[Attempt(x, y, is_first=True)] for x, y in zip(functions, pair, strict=True)]
            [old], [new] = self._outcomes(errands, self._limit)
            if obstacle := _obstacle_of(old) or _obstacle_of(new):
                obstacles.append(obstacle)
                if self.stopped >= _MOST_STOPPED:
                    break
                continue
            seconds = max(seconds, old.seconds, new.seconds)
            obstacles.append(self._admit(sample, old, new))
            if obstacles[-1] is Obstacle.DIFFERS:
                return Obstacle.DIFFERS
            # A costly function gets fewer samples, so that some work is left for variations.
            if obstacles[-1] is Obstacle.TOO_SLOW or 8 * sum(self._costs) > self._work:
                break
        self._limit = _GRACE_SECONDS + _SLOWDOWN * seconds
        return None if self._baselines else obstacles[0]

    def _admit(self, sample: int, old: Outcome, new: Outcome) -> Obstacle | None:
        slots, alignment = _shared_slots(old, new)
        self._slots[sample], self._alignments[sample] = slots, alignment
        unchanged = Variation(sample, {})
        [(_, again, aligned)] = self._try([unchanged])
        left_out = differences.unsteady_parts(old, again) | (
            old.digests.keys() ^ new.digests.keys()
        )
        baseline = self._baselines[sample] = Baseline(old.arrays, left_out)
        obstacle = _obstacle_of(again) or _obstacle_of(aligned)
        if again.seconds > _SLOWEST_SAMPLE:
            obstacle = Obstacle.TOO_SLOW
        elif not old.digests.keys() - left_out:
            obstacle = obstacle or (Obstacle.NO_REPEAT if old.digests else Obstacle.NO_NUMBERS)
        elif not obstacle and differences.may_differ(again, aligned, baseline):
            tried = _Tried(unchanged, again, aligned)
            found = self._judge(tried)
            obstacle = Obstacle.DIFFERS if found else None
            # The tests' results are known to agree, but no test has asked for this gradient.
            if found and ".grad" in found.path and not alignment:
                snippet = self._snippet(unchanged, found)
                self._unseen = Finding(found, True, {}, snippet, aligned.lines, has_raised=False)
        if obstacle:
            del self._slots[sample], self._baselines[sample]
            return obstacle
        size = self._subject.pairs[sample].old.size + sum(x.nbytes for x in old.arrays.values())
        self._costs.append(_WORK_OF_A_CALL + again.work + size // _BYTES_FOR_A_UNIT)
        return None

    def _screen(self, variations: Sequence[Variation]) -> tuple[list[_Tried], list[Variation]]:
        """Return the calls that may differ, and the variations that reach an unreached line."""
        differing, seeds = [], []
        for start in range(0, len(variations), _FEWEST_CALLS):
            if self.stopped >= _MOST_STOPPED:
                break
            for tried in self._try(variations[start : start + _FEWEST_CALLS]):
                variation, old, new = tried
                if not old.has_returned or new.obstacle:
                    continue
                self.calls += 1
                if not new.lines.get(self._subject.number, set()).isdisjoint(
                    self._subject.unreached
                ):
                    self.has_reached = True
                    seeds.append(variation)
                if differences.may_differ(old, new, self._baselines[variation.sample]):
                    differing.append(tried)
        return differing, seeds

    def _is_near(self, tried: _Tried) -> bool:
        variation = tried.variation
        if self._subject.is_helper and not _UP_TO_CALLERS.isdisjoint(variation.varieties.values()):
            return False
        if variation.is_only_unsorted:
            return differences.ignores_order(tried.old, self._baselines[variation.sample])
        return variation.is_near

    def _judge(self, tried: _Tried) -> Judgement | None:
        """Probe a call. Only one that still differs under the first probes gets the others."""
        variation, old, new = tried
        baseline = self._baselines[variation.sample]
        dtypes = {dtype_name(array.dtype) for array in old.arrays.values()}
        trials = sorted(trials_for(dtypes, has_torch=old.has_torch, has_gpu=False), key=str)
        slots = self._slots[variation.sample]
        rounds = []
        for number in (0, 2):  # a pair of random probes takes two numbers
            probes = [
                (x.probe, Trial(x.probe, x.number + number), variation.changes) for x in trials
            ]
            for seed in (number, number + 1):
                changes = nudged(slots, variation.changes, seed, all_numbers=old.has_xla)
                probes.append((Probe.RANDOM, _PLAIN, changes))
            rounds.append(probes)
        rounds[0].insert(0, (Probe.REPEAT, Trial(Probe.REPEAT), variation.changes))
        sides: tuple[dict[Probe, list[Outcome]], ...] = ({}, {})
        found = None
        for probes in rounds:
            calls = [self._attempts(variation.sample, changes, x) for _, x, changes in probes]
            olds, news = ([pair[side] for pair in calls] for side in (0, 1))
            # An error needs no noise, and each call that is stopped costs a process.
            if new.error:
                news = news[:1] if probes is rounds[0] else []
            slowdown = 1 if new.is_stopped else _PROBE_SLOWDOWN
            outcomes = self._outcomes([olds, news], slowdown * self._limit)
            for side, own in zip(sides, outcomes, strict=True):
                for (probe, _, _), outcome in zip(probes, own, strict=False):
                    side.setdefault(probe, []).append(outcome)
            found = differences.judge(Evidence(old, sides[0]), Evidence(new, sides[1]), baseline)
            if not found:
                break
        return found

    def _finding(self, tried: _Tried, found: Judgement, *, is_near: bool) -> Finding:
        if not tried.new.is_stopped:
            simplest = self._simplified(tried)
            again = self._judge(simplest) if simplest is not tried else None
            if again and again.verdict is found.verdict:
                tried, found = simplest, again
        variation, _, new = tried
        snippet = self._snippet(variation, found)
        varieties = {x: y for x, y in variation.varieties.items() if x in variation.changes}
        return Finding(found, is_near, varieties, snippet, new.lines, bool(new.error))

    def _snippet(self, variation: Variation, found: Judgement) -> Snippet:
        old, new = self._attempts(variation.sample, variation.changes)
        limit = _PROBE_SLOWDOWN * self._limit
        [checks], _ = self._run([[WriteChecks(old, found)], []], limit)
        errand = WriteTest(
            new, checks if isinstance(checks, list) else [], split_path(found.path)[0]
        )
        _, [snippet] = self._run([[], [errand]], limit)
        return snippet if isinstance(snippet, Snippet) else Snippet(f"{new.function.path}(...)", "")

    def _simplified(self, tried: _Tried) -> _Tried:
        """Take each simpler input that differs in the same way, and that is no farther."""
        sample = tried.variation.sample
        slots, baseline = self._slots[sample], self._baselines[sample]
        departures = self._domain.departures(slots, tried.variation.changes)
        room = _MOST_SIMPLIFIED
        has_shrunk = True
        while has_shrunk:
            has_shrunk = False
            for changes in simplifications(slots, tried.variation):
                varied = {x: y for x, y in changes.items() if x in tried.variation.varieties}
                if not self._domain.departures(slots, varied) <= departures:
                    continue
                if not room or self.stopped >= _MOST_STOPPED:
                    return tried
                room -= 1
                [other] = self._try([tried.variation._replace(changes=changes)])
                if differences.is_alike(tried[1:], other[1:], baseline):
                    tried, has_shrunk = other, True
                    break
        return tried

    def _attempts(
        self, sample: int, changes: Changes, trial: Trial = _PLAIN
    ) -> tuple[Attempt, Attempt]:
        old, new = self._subject.pairs[sample]
        return (
            Attempt(self._subject.old, old, changes, trial),
            Attempt(self._subject.new, new, {**self._alignments[sample], **changes}, trial),
        )

    def _try(self, variations: Sequence[Variation]) -> list[_Tried]:
        pairs = [self._attempts(variation.sample, variation.changes) for variation in variations]
        olds, news = self._outcomes(list(zip(*pairs, strict=True)), self._limit)
        return list(map(_Tried, variations, olds, news))

    def _outcomes(self, errands: Sequence[Sequence[Attempt]], limit: float) -> list[list[Outcome]]:
        outcomes = [list(map(_as_outcome, answers)) for answers in self._run(errands, limit)]
        self.stopped += max(sum(outcome.is_stopped for outcome in own) for own in outcomes)
        return outcomes


def _as_outcome(answer: Outcome | str | None) -> Outcome:
    if answer is None:
        return Outcome(obstacle=Obstacle.NO_REPEAT)
    return Outcome(error=answer, is_stopped=True) if isinstance(answer, str) else answer


def _obstacle_of(outcome: Outcome) -> Obstacle | None:
    return outcome.obstacle or (Obstacle.NO_REPEAT if outcome.error else None)


def _shared_slots(old: Outcome, new: Outcome) -> tuple[Slots, Changes]:
    """Return the slots of both versions, and the old numbers for those that the new has others in.

    Another edit may have rounded them. But each version keeps a default of its own.
    """
    slots: Slots = {}
    alignment = {}
    for path, slot in old.slots.items():
        other = new.slots.get(path)
        if other is None or (other.dtype, other.numbers.shape) != (slot.dtype, slot.numbers.shape):
            continue
        if not np.array_equal(slot.numbers, other.numbers, equal_nan=True):
            if path in (*old.defaults, *new.defaults):
                continue
            alignment[path] = Change(slot.numbers)
        slots[path] = slot._replace(siblings=slot.siblings | other.siblings)
    return slots, alignment


def _priority(tried: _Tried) -> tuple[bool, bool, int, int]:
    """Rank the simplest call first, but a large difference before any small one."""
    _, old, new = tried
    is_small = differences.largest_move(old, new) < _LARGE_MOVE
    size = sum(array.nbytes for array in old.arrays.values())
    return new.is_stopped, is_small, len(tried.variation.changes), size
