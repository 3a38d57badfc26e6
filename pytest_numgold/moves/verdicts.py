"""This module runs the probes that a verdict needs, and no more of them than it needs."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pytest_numgold.capture.names import OUTCOME
from pytest_numgold.capture.value import Masks
from pytest_numgold.moved import Example, Ground, Judgement, Verdict
from pytest_numgold.moves.history import Move, outcome_of
from pytest_numgold.noise import verdict
from pytest_numgold.noise.gaps import Arrays, example_of, moved_paths, scale_of
from pytest_numgold.noise.probes import DIRECTED, Probe, Trial, trials_for, unreached_by_all
from pytest_numgold.noise.verdict import Side
from pytest_numgold.rerun.runs import Request, Run, Runs
from pytest_numgold.rerun.versions import Version
from pytest_numgold.values.text import is_spelling

UNJUDGED = Judgement(Verdict.UNDECIDED, Ground.UNFINISHED)
STOPPED_REPEATING = Judgement(Verdict.UNDECIDED, Ground.STOPPED_REPEATING)

# float64 has an eps of 2e-16, so a move beyond this share may be the rounding of a narrower type.
_NARROW_MOVE = 1e-12
# Two more pairs of probes give three samples of each error, which narrows the margin by a quarter
# and makes a chance cancellation of all of them rare.
_MORE_PAIRS = (1, 2)


class Operand(NamedTuple):
    """This is one of the two values of a question."""

    version: Version
    name: str


class Question(NamedTuple):
    """This asks whether two values of one test differ only by rounding."""

    test: int
    old: Operand
    new: Operand
    left_out: frozenset[str] = frozenset()
    shared: frozenset[str] = frozenset()  # the inputs that a run in float64 leaves rounded
    masks: Masks | None = None

    @property
    def is_live(self) -> bool:
        """Tell the two sides of one assertion from two versions of one value."""
        return self.old.version == self.new.version and self.old.name != self.new.name


def question_on(move: Move, old: Version, new: Version) -> Question:
    test, name = move.id
    return Question(test, Operand(old, name), Operand(new, name), move.left_out, masks=move.masks)


def judge_all(runs: Runs, questions: Sequence[Question]) -> list[Judgement]:
    return answer_all(runs, [Inquiry(runs, question) for question in questions])


def answer_all(runs: Runs, inquiries: Sequence["Inquiry"]) -> list[Judgement]:
    """Return the verdicts. In each round, the probes that any of them needs run side by side."""
    pending = {place: inquiry.steps() for place, inquiry in enumerate(inquiries)}
    answers: dict[int, Judgement] = {}
    while pending:
        requests = []
        for place, steps in list(pending.items()):
            try:
                requests += inquiries[place].requests(next(steps))
            except StopIteration as end:
                answers[place] = end.value
                del pending[place]
        runs.run(requests)
    return [answers[place] for place in range(len(inquiries))]


class Inquiry:
    """This decides which probes one question needs, in the light of those that have run."""

    def __init__(self, runs: Runs, question: Question) -> None:
        self._runs = runs
        self._question = question
        self._test = runs.tests[question.test]
        self.evidence: set[Trial] = set()  # the trials that the verdict rests on

    def requests(self, trials: set[Trial]) -> list[Request]:
        versions = self._question.old.version, self._question.new.version
        ordered = sorted(trials, key=lambda x: (x.probe.name, x.number))
        return [Request(x, self._question.test, trial) for trial in ordered for x in versions]

    def steps(self) -> Generator[set[Trial], None, Judgement]:
        """Yield the trials that are needed next, and return the verdict once they have run."""
        yield {Trial()}
        plain = [self._run(version, Trial()) for version, _ in self._operands]
        if not all(run.find(x.name) for run, x in zip(plain, self._operands, strict=True)):
            return Judgement(Verdict.UNDECIDED, Ground.NO_PROBE)
        if self._runs.watches and self._question.old.name == OUTCOME:
            example = Example("", None, *(str(outcome_of(run)) for run in plain))
            return Judgement(Verdict.CHANGED, Ground.OUTCOME, move=math.inf, example=example)
        found = yield from self._on_numbers(plain)
        found = replace(found, example=example_of(*self._plain_arrays(), found.path, found.move))
        values = (run.find(x.name) for run, x in zip(plain, self._operands, strict=True))
        digests = [
            x.digests[found.path] for x in values if x and x.load and found.path in x.digests
        ]
        return replace(found, digests=tuple(digests))

    def _on_numbers(self, plain: Sequence[Run]) -> Generator[set[Trial], None, Judgement]:
        found, dtypes = self._by_form()
        if found:
            return found
        has_torch = any(run.result and run.result.has_torch for run in plain)
        can_widen = has_torch or any(run.result and run.result.has_jax for run in plain)
        # A run in float64 says most, but only of what was computed in fewer bits.
        is_narrow = dtypes != {"float64"}
        in_float64 = (yield from self._in_float64()) if can_widen and is_narrow else None
        if in_float64 and in_float64.ground is not Ground.OTHER_INPUTS:
            return self._by_names(in_float64)
        if not in_float64 and (found := verdict.by_last_bits(*self._plain_arrays())):
            return found
        trials = trials_for(dtypes, has_torch=has_torch, has_gpu=self._test.has_gpu)
        found = yield from self._by_probes(trials)
        if found.verdict is Verdict.CHANGED:
            return self._by_names(found)
        if can_widen and not is_narrow and found.move > _NARROW_MOVE:
            in_float64 = yield from self._in_float64()
        if in_float64 is None or in_float64.verdict is Verdict.UNDECIDED:
            # What differs even in float64 isn't shown to be rounding by its small size.
            return in_float64 if in_float64 and found.verdict is Verdict.ROUNDING else found
        return in_float64

    def _by_form(self) -> tuple[Judgement | None, set[str]]:
        """Return the verdict if it takes no probe, and the precisions of the arrays that moved."""
        old, new = self._plain_arrays()
        scales = (scale_of(old[x], new[x]) for x in moved_paths(old, new))
        found = verdict.by_form(old, new, may_differ_in_dtype=self._question.is_live)
        return found, {scale.limits.name for scale in scales}

    def _in_float64(self) -> Generator[set[Trial], None, Judgement | None]:
        """Judge in float64. Where a draw's type is in doubt, a second run takes the other one."""
        for number in (0, 1):
            trial = Trial(Probe.FLOAT64, number, self._question.shared)
            yield {trial}
            old, new = (self._run(x.version, trial).reach.widening for x in self._operands)
            widening = old | new
            found = verdict.by_float64(*self.sides({trial}), widening)
            if found and found.verdict is Verdict.CHANGED and old.outside != new.outside:
                return replace(found, verdict=Verdict.UNDECIDED, ground=Ground.OTHER_INPUTS)
            if found:
                self.evidence = {trial}
            if found or not widening.has_wide_draws:
                return found
        return None

    def _by_probes(self, trials: set[Trial]) -> Generator[set[Trial], None, Judgement]:
        """Judge by pairs of probes, and by more of them if the first can't tell."""
        self.evidence = trials
        yield trials
        found = verdict.by_probes(*self.sides(trials))
        if found.ground not in (Ground.TOO_NEAR, Ground.NO_PROBE):
            return found
        # A pair of random probes takes two numbers.
        more = {Trial(x.probe, x.number + 2 * pair) for x in trials for pair in _MORE_PAIRS}
        self.evidence = trials | more
        yield more
        return verdict.by_probes(*self.sides(self.evidence))

    def _by_names(self, found: Judgement) -> Judgement:
        """Pass over a new name in a review's value, which no test has asked for."""
        if self._runs.watches and found.ground in (Ground.SHAPE, Ground.CONTENTS):
            return verdict.by_names(*self._plain_arrays()) or found
        return found

    @property
    def _operands(self) -> tuple[Operand, Operand]:
        return self._question.old, self._question.new

    def _run(self, version: Version, trial: Trial) -> Run:
        [run] = self._runs.run([Request(version, self._question.test, trial)]).values()
        return run

    def _plain_arrays(self) -> tuple[Arrays, Arrays]:
        old, new = self.sides(set())
        return old.arrays, new.arrays

    def sides(self, trials: set[Trial]) -> tuple[Side, Side]:
        """Read both values, with their results in these trials."""
        like = self._run(self._question.old.version, Trial()).find(self._question.old.name)
        other = self._run(self._question.new.version, Trial()).find(self._question.new.name)
        assert like and other
        left_out = self._question.left_out
        # The spelling of a text moves with each of its numbers, and says no more than they do.
        if not all(map(is_spelling, like.differing_parts(other))):
            left_out |= set(filter(is_spelling, like.digests))

        def arrays(run: Run, name: str) -> Arrays:
            value = run.find(name)
            assert value is not None
            return value.without(left_out, self._question.masks).arrays(like)

        def side(version: Version, name: str) -> Side:
            runs = self._complete_runs(version, name, trials)
            probed: dict[Probe, list[Arrays]] = {}
            for trial, run in runs.items():
                probed.setdefault(trial.probe, []).append(arrays(run, name))
            unreached = unreached_by_all(run.unreached for run in runs.values())
            return Side(arrays(self._run(version, Trial()), name), probed, unreached)

        return side(*self._question.old), side(*self._question.new)

    def _complete_runs(
        self, version: Version, name: str, trials: set[Trial]
    ) -> Mapping[Trial, Run]:
        """Return the runs that gave the value, and the directed ones only in whole pairs."""
        runs = {x: self._run(version, x) for x in sorted(trials, key=lambda x: x.number)}
        lacking = {trial for trial, run in runs.items() if run.find(name) is None}
        lacking |= {Trial(x, y.number) for y in lacking if y.probe in DIRECTED for x in DIRECTED}
        return {trial: run for trial, run in runs.items() if trial not in lacking}
