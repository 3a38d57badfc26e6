import numpy as np
import pytest

from pytest_numgold.compare.differences import Blindness
from pytest_numgold.compare.rule import Rules
from pytest_numgold.compare.statistics import summarize
from pytest_numgold.compare.values import Comparison, Reference
from pytest_numgold.values.walk import flatten
from support import failures, normal

MARKERS = [9.97e36, 1e30, 1e20, -1e9, -1e4, -9999, -65504, -(2.0**31), -3.39e38]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("marker", MARKERS, ids=str)
def test_a_fill_value_or_mask_hides_nothing_and_must_itself_stay(marker, dtype):
    reference = normal(100, dtype=dtype)
    reference[::7] = marker
    noisy, slightly_wrong, unmasked = np.nextafter(reference, 0), reference.copy(), reference.copy()
    slightly_wrong[1] += 1e-3 if dtype == "f4" else 1e-9
    unmasked[0] /= 2
    assert not failures(noisy, reference)
    assert failures(slightly_wrong, reference)
    assert failures(unmasked, reference)


def test_counts_do_not_hide_the_losses_beside_them():
    rows = np.array([(1e11 * n, 2 / n) for n in range(1, 10)])
    assert failures(rows + np.array([0, 1e-6]), rows)
    assert not failures(np.nextafter(rows, 0), rows)


def test_a_computed_peak_still_scales_the_noise_that_it_leaves():
    signal = 1000.25 + normal(4096) * np.float32(1e-3)
    assert not failures(np.fft.fft(signal), np.fft.fft(signal.astype("f8")).astype("c8"))


@pytest.mark.parametrize(
    ("value", "rule", "blindness"),
    [
        (normal(99), {}, None),
        (np.zeros(9), {"floor": 1.0}, None),
        (np.eye(99) * 1e3 + 1e-14, {}, None),
        (np.exp(-np.arange(99.0)), {}, None),
        (normal(99), {"tol": 1.0}, Blindness.WIDE),
        (normal(99), {"rtol": 1.5}, Blindness.WIDE),
        (normal(99) * 1e-7, {"floor": 1.0}, Blindness.WIDE),
        (np.r_[np.pi * 1e14, np.ones(99)], {}, Blindness.OUTLIERS),
    ],
)
def test_a_check_that_would_pass_zeros_says_so(value, rule, blindness):
    leaves = flatten(value)
    reference = Reference(leaves[""], summarize(leaves[""]).magnitude)
    [found] = Comparison(Rules(rule)).run(leaves, {"": reference})
    assert (found.tolerated, found.blindness) == (True, blindness)
