"""`--golden-explain` judges the two values of a failed `assert_agrees` like two versions of one."""

from typing import NamedTuple

from pytest_numgold.check.current import agreement_names
from pytest_numgold.moved import Judgement, Verdict
from pytest_numgold.moves.verdicts import Inquiry, Operand, Question, answer_all
from pytest_numgold.noise.gaps import largest_gap, moved_paths, scale_of
from pytest_numgold.noise.probes import Probe, Trial
from pytest_numgold.noise.tolerance import agreement_tolerance
from pytest_numgold.rerun.runs import Request, Run, Runs
from pytest_numgold.rerun.versions import WORKING_TREE
from pytest_numgold.runtime.lineage import Lineage, Tracing


class Disagreement(NamedTuple):
    """This is what the reruns say of a failed `assert_agrees`."""

    rerun: Run
    judgement: Judgement | None = None  # None if the rerun didn't get that far
    is_unsteady: bool = False
    tolerance: tuple[float, float | None] | None = None  # the `tol` and `floor` that it passes with


def judge_disagreement(runs: Runs, test: int, number: int) -> Disagreement:
    """Judge the call of `assert_agrees` that has this number in its test."""
    names = agreement_names(number)
    trials = Trial(), Trial(Probe.REPEAT, 1)
    plain, again = runs.run(Request(WORKING_TREE, test, trial) for trial in trials).values()
    pairs = [(plain.find(name), again.find(name)) for name in names]
    is_unsteady = False
    for first, second in pairs:
        if first is None or second is None:
            return Disagreement(plain if first is None else again)
        is_unsteady |= bool(first.differing_parts(second))
    expected, actual = (Operand(WORKING_TREE, name) for name in names)
    question = Question(test, expected, actual)
    question = question._replace(shared=_shared_inputs(runs, question))
    inquiry = Inquiry(runs, question)
    [found] = answer_all(runs, [inquiry])
    if found.verdict not in (Verdict.ROUNDING, Verdict.LESS_ACCURATE):
        return Disagreement(plain, found, is_unsteady)
    return Disagreement(plain, found, is_unsteady, _tolerance(inquiry))


def _shared_inputs(runs: Runs, question: Question) -> frozenset[str]:
    """Return the tensors that both values were computed from."""
    if not runs.tests[question.test].has_torch:
        return frozenset()
    [lineages] = runs.observe([WORKING_TREE], [question.test], Tracing())
    expected, actual = (side.arrays for side in Inquiry(runs, question).sides(set()))
    paths = moved_paths(expected, actual)
    results = ([arrays[path] for path in paths] for arrays in (expected, actual))
    lineage = lineages[question.test] or Lineage()
    return frozenset(lineage.shared_inputs(*results))


def _tolerance(inquiry: Inquiry) -> tuple[float, float | None] | None:
    expected, actual = inquiry.sides(inquiry.evidence)
    arrays = []
    for path in moved_paths(expected.arrays, actual.arrays):
        pair = expected.arrays[path], actual.arrays[path]
        scale = scale_of(*pair)
        arrays.append((largest_gap(*pair), expected.noise(path, scale), actual.noise(path, scale)))
    return agreement_tolerance(arrays) if arrays else None
