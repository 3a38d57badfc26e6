"""The verdict on a failed `assert_agrees`, and the tolerance that is advised with it."""

import numpy as np
import pytest
import torch

from fake_runs import FakeRuns
from pytest_numgold import assert_agrees, trace
from pytest_numgold.check.current import agreement_names
from pytest_numgold.compare.pairing import as_paired
from pytest_numgold.moves.agreements import judge_disagreement
from pytest_numgold.runtime.rounding import can_direct_rounding
from pytest_numgold.values.walk import flatten

pytestmark = pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")

X = np.random.default_rng(0).random(200) + 0.5


def judged(sides, **options):
    """`sides` returns the actual and the expected value."""
    runs = FakeRuns(lambda *_: zip(agreement_names(1), sides()[::-1], strict=True), **options)
    found = judge_disagreement(runs, 0, 1)
    tol, floor = found.tolerance or (None, None)
    return found, {"tol": tol, "floor": floor}


def cast(x):
    return (x * 3 + 100).bfloat16()


def in_place(x):
    return x.bfloat16().mul_(3).add_(100)


@pytest.mark.parametrize("rounded", [cast, in_place])
def test_float64_starts_from_the_same_rounded_inputs(rounded):
    """The rounding of the inputs is far larger than the error that either side adds."""

    def sides():
        x = (rounded(torch.randn(64, 256, generator=torch.manual_seed(0))) - 100) * 0.37
        return sum(x.unbind(1)), x.sum(1)

    found, arguments = judged(sides, has_torch=True)
    assert found.judgement.verdict.value == "less accurate"
    assert found.judgement.before < 2**-8
    actual, expected = sides()
    assert_agrees(actual, expected, **arguments)
    with pytest.raises(AssertionError):
        assert_agrees(expected * 0.8, expected, **arguments)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1 + 1e-6, "changed")])
def test_sides_that_each_make_their_own_inputs(factor, verdict):
    def total(parts):
        x = torch.randn(64, 256, generator=torch.manual_seed(0)) * torch.tensor([0.3]).exp()
        return sum(part.sum(1) for part in x.chunk(parts, 1))

    found, arguments = judged(lambda: (total(8) * factor, total(1)), has_torch=True)
    assert (found.judgement.verdict.value, found.is_unsteady) == (verdict, False)
    assert (arguments["tol"] is None) == (verdict == "changed")


def test_a_backward_pass_does_not_make_each_loss_an_input_of_the_other():
    def gradients(parts):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU())
        for part in torch.randn(64, 16).chunk(parts):
            (model(part).square().sum() / 64).backward()
        return model[0].weight.grad

    found, _ = judged(lambda: (gradients(8), gradients(1)), has_torch=True)
    assert found.judgement.verdict.value == "rounding" and found.judgement.apart < 1e-14


def test_sides_that_each_draw_and_round_the_same_inputs():
    def inputs():
        torch.manual_seed(0)
        return (cast(torch.empty(64, 256).normal_()) - 100) * 0.37

    found, _ = judged(lambda: (sum(inputs().unbind(1)), inputs().sum(1)), has_torch=True)
    assert found.judgement.verdict.value == "less accurate"


def test_another_dtype_is_judged_by_its_numbers():
    found, arguments = judged(lambda: (X.astype("f4") / 3, X / 3))
    assert found.judgement.verdict.value == "rounding" and 1e-7 < arguments["tol"] < 1e-6


def test_the_advice_for_a_part_that_is_zero_passes_no_gross_error():
    def sides():
        return (
            {"weights": X + 1e3 - 1e3, "zero": X / 3 * 3.3 - X * 1.1},
            {"weights": X + 1e4 - 1e4, "zero": X * 3.3 / 3 - X * 1.1},
        )

    _, arguments = judged(sides)
    actual, expected = sides()
    assert_agrees(actual, expected, **arguments)
    with pytest.raises(AssertionError):
        assert_agrees(actual | {"weights": X + 1e-10}, expected, **arguments)


def test_a_side_that_varies_or_is_never_reached():
    assert judged(lambda: (np.random.default_rng().random(9), X[:9]))[0].is_unsteady
    found, _ = judged(lambda: 1 / 0)
    assert found.judgement is None and "ZeroDivisionError" in found.rerun.details


@pytest.mark.parametrize("has_extra_end", [False, True])
def test_traces_are_paired_as_the_assertion_pairs_them(has_extra_end):
    with trace() as ours, trace() as theirs:
        for name, value in (("a", X), ("extra", -X), ("b", X[None] ** 3)):
            ours.add(name, value)
        for name, value in (("first", X), ("second", X**3), ("end", 1 - X))[: 2 + has_extra_end]:
            theirs.add(name, value)
    actual, expected = as_paired(flatten(ours), flatten(theirs))
    assert len(actual) == 2 and len(expected) == 2 + has_extra_end
    for path, leaf in actual.items():
        assert np.array_equal(leaf.array, expected[path].array) and not leaf.is_point
