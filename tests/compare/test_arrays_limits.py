"""The error and the limit of single elements, in every kind of dtype."""

import math

import numpy as np
import pytest

from pytest_numgold.compare.arrays import Pair, block_errors, in_region
from pytest_numgold.compare.differences import Allowance, Growth
from pytest_numgold.compare.tolerance import EXACT
from pytest_numgold.values.leaf import BLOCK_SIZE, Leaf, Outline, Printed, object_leaf
from support import failures

INF, NAN = math.inf, math.nan
MOST32, MOST64 = float(np.finfo("f4").max), float(np.finfo("f8").max)


def leaf(numbers, dtype=None, **facts):
    array = np.asarray(numbers, dtype)
    return Leaf(array, array.dtype.name, **facts)


def measured(actual, expected, allowance=EXACT, error_bars=None):
    return Pair(actual, expected, error_bars).measure("", allowance, 1.0)


def test_a_pair_is_exact_if_either_array_is():
    plain, exact = leaf([1]), leaf([1], exact=True)
    pairs = (plain, plain), (plain, exact), (exact, plain)
    assert [Pair(*pair).exact for pair in pairs] == [False, True, True]


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (leaf([2**63 - 1], "i8"), leaf([2**63 + 2], "u8"), 3),
        (leaf([-128], "i1"), leaf([127], "i1"), 255),
        (leaf([1], "i1"), leaf([300], "i2"), 299),
        (leaf([True]), leaf([False]), 1),
        (leaf([60000], "f2"), leaf([-60000], "f2"), 120000),
        (leaf([MOST32], "f4"), leaf([-MOST32], "f4"), 2 * MOST32),
        (leaf([3 + 4j]), leaf([0j]), 5),
        (leaf([-MOST32, 1], "f4"), leaf([-MOST64, 1.5]), 0.5),
        (leaf([MOST64, 1]), leaf([MOST32, 1.5], "f4"), 0.5),
        (leaf([MOST32], "f4"), leaf([-MOST64]), 2 * MOST32),
        (leaf([INF]), leaf([1], "i8"), INF),
        (leaf([MOST64], "c16"), leaf([MOST32], "c8"), MOST64),
    ],
)
def test_errors_neither_wrap_nor_overflow_and_masks_of_two_dtypes_agree(actual, expected, error):
    found = measured(actual, expected)
    assert (found.largest_error, found.changed) == (error, 1)


@pytest.mark.parametrize(
    ("actual", "expected", "errors"),
    [
        ([NAN, INF, INF, NAN, 1, 1], [NAN, INF, -INF, 1, NAN, 3], [0, 0, INF, INF, INF, 2]),
        ([complex(NAN, 1), 3 + 4j, 1j, INF], [complex(NAN, 3), 0, 1j, 0], [2, 5, 0, INF]),
    ],
)
def test_a_nan_or_an_infinity_equals_only_its_like(actual, expected, errors):
    actual, expected = np.array(actual), np.array(expected)
    with np.errstate(all="ignore"):
        found, at = block_errors(actual, expected, actual.dtype.name)
    assert (found.tolist(), at) == (errors, errors.index(INF))


def test_a_caller_may_have_made_floating_point_errors_raise():
    with np.errstate(all="raise"):
        assert measured(leaf([INF, 1]), leaf([INF, 2])).changed == 1


def test_only_the_strings_that_differ_count():
    found = measured(object_leaf(["a", "b", "c"], "str"), object_leaf(["a", "x", "c"], "str"))
    assert (found.changed, found.beyond, found.worst.index) == (1, 1, (1,))


def test_the_worst_element_is_the_farthest_for_its_own_limit():
    found = measured(leaf([0, 100.5, 1.25, 8]), leaf([0, 100, 1, 8.0]), Allowance("", 0, 0.5))
    assert (found.changed, found.beyond, found.share, found.largest_error) == (2, 0, 0.5, 0.5)
    assert (found.worst.index, found.worst.error, found.worst.allowed) == ((2,), 0.25, 0.5)


def test_the_error_of_a_coarser_dtype_may_be_part_of_an_ulp():
    assert measured(leaf([1 + 2**-25]), leaf([1], "f4")).worst.ulps == 0.25


def test_an_index_counts_from_the_start_of_its_block():
    expected = np.zeros((3, BLOCK_SIZE // 2 + 1), "i1")
    actual = expected.copy()
    actual[1, 1], actual[2, 2] = 1, 5
    found = measured(leaf(actual), leaf(expected))
    assert (found.first.index, found.worst.index) == ((1, 1), (2, 2))


def test_rtol_applies_to_the_modulus_of_a_complex_number():
    assert measured(leaf([4 + 4j]), leaf([3 + 4j]), Allowance("", 0, 0.25)).worst.allowed == 1.25


@pytest.mark.parametrize(
    ("allowance", "row", "limit"),
    [
        (Allowance("", 0, 2**-60), [1, 16], 2**-56 + 2**-52 + 2**-44),
        (Allowance("", 2**-60), [1, INF], 2**-60),
        (EXACT, [1, 16], 0),
    ],
)
def test_a_sketch_may_be_off_by_its_own_rounding_unless_it_is_exact(allowance, row, limit):
    table = leaf([row], float, sketch_of=Outline((999,)))
    assert Pair(table, table).limits(allowance, 0, table.array.ravel())[0] == limit


def test_growth_and_regions_of_axes_that_an_array_lacks_are_ignored():
    allowance = Allowance("", 9, growth=Growth(2, (1,), (0.5,)))
    assert not measured(leaf([1.0]), leaf([0.0]), allowance).beyond
    assert in_region(((1,), (0,)), (3,), 0, 3).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("allowance", "bars"), [(Allowance("", 0, 1e-9), None), (EXACT, np.array([1e-9]))]
)
def test_any_tolerance_lets_a_printed_number_move_by_its_last_digit(allowance, bars):
    expected = leaf([1.2345], printed=Printed(5, 4))
    assert not measured(leaf([1.2346]), expected, allowance, bars).beyond


@pytest.mark.parametrize("zero", [-0.0, complex(0, -0.0), complex(-0.0, -0.0)])
def test_the_first_zero_of_another_sign_is_shown(zero):
    expected = np.zeros(3 * BLOCK_SIZE, type(zero))
    actual = expected.copy()
    actual[[BLOCK_SIZE + 2, -1]] = zero
    pair = Pair(leaf(actual), leaf(expected))
    pair.find_signed_zeros(found := pair.measure("", EXACT, 0.0))
    assert (found.changed, found.worst.index, found.worst.error) == (2, (BLOCK_SIZE + 2,), 0)


@pytest.mark.parametrize(
    ("actual", "expected", "shown"),
    [
        (b"a" * 31 + b"x", b"a" * 31 + b"y", f"...b'{'a' * 20}x' (from character 11)"),
        (np.array(["ab", None], object), np.array(["ab", "c"], object), "None"),
    ],
)
def test_bytes_and_missing_strings_are_shown_too(actual, expected, shown):
    [found] = failures(actual, expected)
    assert found.worst.actual == shown


def test_the_onset_is_the_first_element_beyond_its_limit_and_not_at_it():
    assert measured(leaf([1, 2.0]), leaf([0, 0.0]), Allowance("", 1)).onset.index == (1,)


def test_an_infinity_is_no_mask_of_the_wider_dtype():
    assert measured(leaf([MOST32], "f4"), leaf([INF])).largest_error == INF


def test_float64_errors_meet_their_limit_unrounded():
    assert measured(leaf([0.1, 1]), leaf([0, 0.0]), Allowance("", 0.1)).beyond == 1
