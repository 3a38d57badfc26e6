"""A calibrated recording, from its probes to its checks, with the children run in this process."""

import itertools

import numpy as np
import pytest
import torch
from recording import TORCH, Recording

from one_golden import KEY
from pytest_numgold import up_to
from pytest_numgold.calibration.tolerances import computed_in
from pytest_numgold.errors import GoldenError
from pytest_numgold.runtime.rounding import can_direct_rounding
from pytest_numgold.values.leaf import Leaf

pytestmark = pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")

A, B = np.random.default_rng(0).standard_normal((2, 60, 60))
TERMS = np.random.default_rng(0).random(100_003)


def product(a, b, width):
    """Add in an order that depends on the width, as another machine would."""
    return np.cumsum(np.roll(a[:, :, None] * b, 7 * (width - 1), axis=1), axis=1)[:, -1]


def directed():
    return bool(1 + 1e-30 * TERMS[0] > 1 or 1 - 1e-30 * TERMS[0] < 1)


@pytest.fixture
def record(tmp_path):
    return lambda *arguments, **options: Recording(tmp_path, *arguments, **options)


def test_a_result_that_is_all_noise_gets_a_limit_on_its_size(record):
    def residual(width):
        return product(A, np.linalg.solve(A, B), width) - B

    golden = record(residual, (1, 3))
    assert "is zero but for rounding, so zeros pass" in golden.notes
    assert golden.passes(residual(5)) and not golden.passes(residual(5) + 1e-9)


def probabilities(width, bug=0):
    weights = np.exp(product(A, B, width))
    return np.maximum(weights / weights.sum(), bug * 1e-15)


def units(width, bug=0):
    return product(A, B, width)[:, :3] * [1e9, 1, 1e-9 * (1 + bug / 1000)]


def masked(width, bug=0):
    logits = product(A, B, width).astype("f4") + np.float32(bug / 100)
    return logits + np.where(np.tri(60), 0, -1e9).astype("f4")


@pytest.mark.parametrize("compute", [probabilities, units, masked])
def test_small_elements_beside_large_ones_become_visible(record, compute):
    golden = record(compute)
    assert "tightened" in golden.notes or compute is masked
    assert all(golden.passes(compute(width)) for width in (2, 3, 5))
    assert not golden.passes(compute(3, bug=1))


def test_a_function_that_ignores_the_rounding_mode_has_its_noise_too(record):
    x = np.linspace(0.5, 1.5, 200) / 1e4
    golden = record(lambda _: 1 - np.cos(x))
    assert golden.passes(1 - np.nextafter(np.cos(x), 0)) and not golden.passes(1.0001 - np.cos(x))


def test_an_allowance_that_grew_is_called_wider(record):
    notes = record(lambda width: np.exp(product(A, B, width) + 1e6 - 1e6)).notes
    assert "widened" in notes and "tightened" not in notes


def test_a_tolerance_that_the_test_gives_is_kept(record):
    golden = record(lambda width: product(A, B, width) + 1e6 - 1e6, tol=1e-3)
    assert "keeps the tolerance that its test gives" in golden.notes
    assert golden.passes(product(A, B, 1) + 1e-3)


def test_a_threading_bug_is_refused_although_it_is_too_light_for_the_rule_without_probes(record):
    terms = TERMS * np.geomspace(1, 1e-5, len(TERMS))
    with pytest.raises(GoldenError, match="likely threading bug"):
        record(lambda width: terms[: len(terms) // width * width].sum(), (1, 8))


def test_a_recording_on_many_threads_is_held_to_the_serial_probe(record):
    with pytest.raises(GoldenError, match="likely threading bug"):
        record(lambda width: A / 3 + (width > 1) * 1e-6, (8,))


def test_chaos_is_no_threading_bug(record):
    def compute(width):
        x = np.float64(0.1) + 0.2
        for _ in range(300):
            x = 3.9 * x * (1 - x) if width == 1 else 3.9 * (x - x * x)
        return x

    assert "chaotic" in record(compute, (1, 8)).notes


@pytest.mark.parametrize("widths", [(1,), (1, 8)])
@pytest.mark.parametrize("bitwise", [None, False])
def test_an_unseeded_value_is_refused(record, widths, bitwise):
    with pytest.raises(GoldenError, match="varies from run to run") as refusal:
        record(lambda _: np.random.default_rng().random(9), widths, bitwise=bitwise)
    assert "threading" not in str(refusal.value)
    assert bitwise is None or "unseeded generator" in str(refusal.value)


def test_a_later_width_that_varies_is_named(record):
    counter = itertools.count()
    with pytest.raises(GoldenError, match=r"two runs in one environment \(width 8\)"):
        record(lambda width: A + 2.0**-20 * (width > 1 and next(counter) + 1), (1, 8))


def test_variation_in_the_last_bits_counts_as_noise_where_it_is_allowed(record):
    counter = itertools.count(1)
    golden = record(lambda _: product(A, B, next(counter)), bitwise=False)
    assert "varies from run to run at width 1" in golden.notes and golden.widest < 1e-9


@pytest.mark.parametrize(
    ("compute", "words"),
    [
        (lambda _: product(A, B, 1)[int(directed()) :], "changes the shape or dtype of x"),
        (lambda _: np.where(directed(), np.nan, A), "a probe gave NaN"),
    ],
)
def test_what_cannot_be_measured_gets_no_tolerance(record, compute, words):
    golden = record(compute)
    assert words in golden.notes and golden.tolerances == [None]


@pytest.mark.parametrize(
    ("fails", "words"),
    [(lambda: 1 + 1e-30 * TERMS[0] > 1, "one direction of rounding"), (directed, "too few probes")],
)
def test_a_probe_that_raises_is_discarded(record, fails, words):
    golden = record(lambda _: A / 3 + 0 / (not fails()))
    assert words in golden.notes
    assert f"discarded the probe 'up' of {KEY}: ZeroDivisionError" in " ".join(golden.probed.notes)


def test_a_flipped_branch_is_not_taken_for_noise(record):
    def growth(_, step=0.1):
        total = 1.0
        for _ in range(int(1 / step)):
            total += step * total
        return total

    golden = record(growth)
    assert "that jump is ignored" in golden.notes and not golden.passes(growth(1) + 1e-9)


def test_a_length_that_one_direction_alone_changes_is_a_flipped_branch(record):
    golden = record(lambda _, step=0.1: A[: int(1 / step)] / 3 + 1e6 - 1e6)
    assert "that jump is ignored" in golden.notes and "will fail" not in golden.notes
    assert golden.passes(A[:10] / 3) and not golden.passes(A[:10] / 3 + 1e-8)


def eigenvectors():
    basis = np.linalg.qr(A[:40, :40])[0]
    return np.linalg.eigh(product(basis * np.r_[1.0, 1, 1:39], basis.T, 1))


@pytest.mark.parametrize(
    ("compute", "advice"),
    [
        (
            lambda _: product(A, B, 1) * np.where(directed() * np.arange(60) % 7 == 1, -1, 1),
            "up_to.sign(axis=0)",
        ),
        (
            lambda _: {"rows": np.roll(product(A, B, 1), int(directed()), axis=0)},
            '{"rows": up_to.order(axis=0)}',
        ),
        (lambda _: (np.arange(99) + directed()) % 3, "up_to.labels()"),
        (lambda _: eigenvectors(), '{"eigenvectors": up_to.eigenspaces("eigenvalues")}'),
    ],
)
def test_a_convention_gets_its_rule_and_no_wide_tolerance(record, compute, advice):
    golden = record(compute)
    assert f"Pass compare={advice}" in golden.notes
    assert golden.tolerances == [None] or golden.widest < 1e-9


def test_vectors_of_equal_eigenvalues_leave_the_others_checked(record):
    golden = record(lambda _: eigenvectors()[1], compare=up_to.sign(axis=0))
    assert "x[:, 0:3] is far noisier than the rest" in golden.notes
    assert golden.passes(eigenvectors()[1]) and not golden.passes(eigenvectors()[1] + 1e-8)


@pytest.mark.parametrize(
    ("name", "usual", "move", "advice"),
    [("n_iter", 40, 1, 'pass atol={"n_iter": 2}'), ("ids", 700, 2, "4}"), ("ids", 9, 5, "them")],
)
def test_integers_that_rounding_moves_get_advice_and_no_allowance(
    record, name, usual, move, advice
):
    golden = record(lambda _: {name: usual + move * directed()})
    assert f"rounding changes x['{name}']" in golden.notes and golden.notes.endswith(advice)
    assert golden.tolerances == [None] and not golden.passes({name: usual + 1})


def test_a_shape_that_moves_leaves_the_other_arrays_calibrated(record):
    golden = record(lambda _: {"steps": np.ones(20 + directed()), "x": A / 3})
    assert 'pass ignore=["steps"]' in golden.notes
    assert [x is None for x in golden.tolerances] == [True, False]


def lorenz(steps, rho=28.0, is_regrouped=False):
    x = y = z = 1.0
    path = []
    for _ in range(steps):
        dy = x * rho - x * z - y if is_regrouped else x * (rho - z) - y
        x, y, z = x + 0.1 * (y - x), y + 0.01 * dy, z + 0.01 * (x * y - 8 / 3 * z)
        path.append((x, y, z))
    return np.array(path)


def test_a_chaotic_path_is_checked_while_it_can_be(record):
    golden = record(lambda width: lorenz(8000, is_regrouped=width > 1), (1, 2))
    assert "grows along axis 0" in golden.notes and "up to step" in golden.notes
    assert golden.passes(lorenz(8000, is_regrouped=True))
    assert not golden.passes(lorenz(8000, 28 + 1e-6))


def test_a_threading_bug_in_the_first_steps_is_no_chaos(record):
    with pytest.raises(GoldenError, match="likely threading bug"):
        record(lambda width: lorenz(8000, 28 + (width - 1) / 1000), (1, 2))


def test_a_chaotic_statistic_gets_samples(record):
    golden = record(lambda _: lorenz(10_000)[:, 2].mean())
    assert "1 false alarm in 1,000" in golden.notes and "taking 24 more" in " ".join(golden.said)
    assert golden.passes(lorenz(10_000, is_regrouped=True)[:, 2].mean())
    assert not golden.passes(lorenz(10_000, 32)[:, 2].mean())


def test_a_statistic_with_a_tolerance_of_its_own_gets_no_samples(record):
    assert len(record(lambda _: lorenz(10_000)[:, 2].mean(), tol=0.1).batches) == 3


def test_autocast_gets_one_line_and_is_not_taken_for_chaos(record):
    def gradients(_):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(4)])
        with torch.autocast("cpu"):
            model(torch.randn(32, 64)).float().square().mean().backward()
        return {name: x.grad for name, x in model.named_parameters()}

    notes = record(gradients, fields=TORCH).notes
    assert notes.count("widened") == 1 and "samples" not in notes and "threading" not in notes


def test_a_gpu_result_is_measured_with_tf32_as_it_is(record):
    fields = TORCH | {"device": "cuda", "cuda.version": "12.8", "cudnn.conv.fp32_precision": "tf32"}
    golden = record(lambda _: torch.tensor(A).float() + 1e3 - 1e3, fields=fields)
    assert "measured with TF32 on (cudnn.conv" in golden.notes and "widened" in golden.notes
    assert not any(conditions.variables for conditions in golden.batches)


def test_a_platform_without_a_rounding_mode(record, monkeypatch):
    monkeypatch.setattr("pytest_numgold.noise.probes.can_direct_rounding", bool)
    golden = record(lambda _: A / 3)
    assert "not calibrated" in golden.notes and golden.tolerances == [None]


@pytest.mark.parametrize(("unfit", "last"), [("may_fork", False), ("after_earlier_tests", True)])
def test_the_probes_run_in_a_process_that_repeats_the_value(tmp_path, unfit, last):
    def compute(_):
        conditions = golden.conditions
        return A / 3 + (conditions is not None and getattr(conditions, unfit) is not last)

    (golden := Recording.__new__(Recording)).__init__(tmp_path, compute, earlier_tests=1)
    assert golden.widest < 1e-9
    assert (golden.batches[-1].may_fork, golden.batches[-1].after_earlier_tests) == (False, last)


@pytest.mark.parametrize(("is_portable", "runs"), [(True, 3), (False, 4)])
def test_only_a_value_with_other_bits_on_other_kernels_is_repeated(tmp_path, is_portable, runs):
    def compute(_):
        has_other_kernels = bool(golden.conditions and golden.conditions.variables)
        return np.nextafter(A, 9) if has_other_kernels and not is_portable else A

    (golden := Recording.__new__(Recording)).__init__(tmp_path, compute)
    assert len(golden.batches) == runs


@pytest.mark.parametrize(
    ("factors", "is_reached", "dtype"),
    [
        ((1, 1), True, "float64"),
        ((1, 1), False, "float32"),
        ((1, 2), True, "float32"),
        ((1, 2), False, "float32"),
        ((1, 1.1), False, "float64"),
    ],
)
def test_numbers_that_fit_float32_were_computed_in_it_unless_they_are_exact(
    factors, is_reached, dtype
):
    runs = [Leaf(A.astype("f4").astype("f8") * factor, "float64") for factor in factors]
    assert computed_in(runs, is_reached=is_reached) == dtype
