"""In 16 bits, one large element doesn't set the allowance for all the small ones."""

import ml_dtypes
import numpy as np
import pytest

from pytest_numgold import assert_agrees
from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.differences import Allowance
from pytest_numgold.values.walk import flatten
from support import normal


def with_peak(dtype, size):
    exact = (normal(64, 64) * size).astype("f4")
    exact[0, 0] = 4
    return exact, exact.astype(dtype)


@pytest.mark.parametrize(("dtype", "size"), [(ml_dtypes.bfloat16, 1e-2), (np.float16, 2e-3)])
@pytest.mark.parametrize(("factor", "word"), [(0.8, "small"), (1.25, "large"), (0, "small")])
def test_many_small_elements_may_not_change_their_size_in_one_direction(dtype, size, factor, word):
    exact, wrong = with_peak(dtype, size)
    assert_agrees((exact + normal(64, 64, seed=1) * size).astype(dtype), exact)
    wrong[48:] = exact[48:] * factor
    with pytest.raises(AssertionError, match=rf"2[45]% of its elements are over 10% too {word}"):
        assert_agrees(wrong, exact)
    for own_rule in ({"tol": 3e-2}, {"floor": 1}):
        assert_agrees(wrong, exact, **own_rule)


def test_the_residue_of_a_sum_may_vanish():
    exact, narrow = with_peak(ml_dtypes.bfloat16, 5e-7)
    narrow[1:] = 0
    assert_agrees(narrow, exact)


@pytest.mark.parametrize(("share", "shifted", "used"), [(0.2, -1024, 1.25), (0.3, 0, 0.01)])
def test_the_shifted_elements_are_a_share_of_those_that_may_be(share, shifted, used):
    expected = np.ones(4096, "f2")
    actual = np.r_[expected[:3072], expected[3072:] / 2]
    pair = Pair(flatten(actual)[""], flatten(expected)[""])
    found = pair.measure("", Allowance("", 50, most_shifted=share), 1.0)
    assert (found.shifted, found.tolerated) == (shifted, not shifted)
    assert found.share == pytest.approx(used)
