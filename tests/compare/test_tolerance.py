"""Which allowance applies to an array, and when it checks nothing."""

import math
import sys

import numpy as np
import pytest

from pytest_numgold.compare.arrays import Pair, coarser, ulp
from pytest_numgold.compare.differences import Allowance, Blindness, Growth
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import (
    EXACT,
    allowed_at,
    blindness,
    default_tolerance,
    loosest,
    resolve,
    round_up,
)
from pytest_numgold.compare.values import Comparison, Reference
from pytest_numgold.values.leaf import BLOCK_SIZE, Leaf, Printed
from support import failures

MEASURED = Allowance("measured", 0.5)
TIGHT = Allowance("measured", 1e-30, 1e-9, 0.5)
REGION = Allowance("measured", 0.5, region=((1,),), region_atol=7.0)
GROWING = Allowance("measured", 0.5, growth=Growth(0, (3, 6), (0.01, 0.25)))
EACH = Allowance("measured", 0.5, atols=(0.01, 0.25))
EIGHTH = Defaults({"float64": 0.125})


def leaf(numbers, dtype="float64", **facts):
    return Leaf(np.asarray(numbers, dtype), dtype, **facts)


@pytest.mark.parametrize(
    ("dtype", "magnitude", "rule", "defaults", "measured", "expected"),
    [
        ("bool", 1, {"atol": 1}, Defaults(), None, EXACT),
        ("str", 1, {"atol": 1}, Defaults(), None, EXACT),
        ("int64", 4, {}, Defaults(), None, EXACT),
        ("int64", 4, {"floor": 9}, Defaults(), MEASURED, MEASURED),
        ("int64", 4, {"tol": 0.5}, Defaults(), MEASURED, Allowance("tol=0.5", 2)),
        ("float64", 4, {"rtol": 0.5}, EIGHTH, MEASURED, Allowance("rtol=0.5", 0, 0.5)),
        ("float64", 4, {"atol": 3}, EIGHTH, MEASURED, Allowance("atol=3", 3, 0)),
        ("float64", 4, {"tol": 2, "floor": 8}, EIGHTH, None, Allowance("tol=2, floor=8", 16)),
        ("float64", 1e308, {"tol": 9}, EIGHTH, None, Allowance("tol=9", sys.float_info.max)),
        ("float64", 1, {}, Defaults(), None, Allowance("default tol=1e-11", 1e-11)),
        ("float32", 1, {}, EIGHTH, None, Allowance("default tol=1e-05", 1e-5)),
        ("float64", 1e20, {}, Defaults(), TIGHT, TIGHT),
        ("float64", 4, {}, EIGHTH, TIGHT, TIGHT),
        ("float64", 5, {}, EIGHTH, TIGHT, Allowance("ini tol=0.125", 0.625)),
        (
            "float64",
            1,
            {},
            Defaults({}, 1e11),
            TIGHT,
            Allowance("default tol=1e-11, floor=1e+11", 1e-11 * 1e11),
        ),
        ("float64", 1, {"floor": 2}, EIGHTH, TIGHT, MEASURED),
        ("float64", 1, {"floor": 4}, EIGHTH, TIGHT, Allowance("ini tol=0.125, floor=4", 0.5)),
        ("float64", 8, {}, EIGHTH, REGION, Allowance("measured", 1, 0, None, 0, ((1,),), 7)),
        (
            "float64",
            0.5,
            {"floor": 1},
            EIGHTH,
            EACH,
            Allowance("measured", 0.5, atols=(0.125, 0.25)),
        ),
        (
            *("float64", 0.5, {"floor": 1}, EIGHTH, GROWING),
            Allowance("measured", 0.5, growth=Growth(0, (3, 6), (0.125, 0.25))),
        ),
    ],
)
def test_the_allowance_that_applies(dtype, magnitude, rule, defaults, measured, expected):
    assert resolve(dtype, magnitude, rule, defaults, measured) == expected


def test_small_figures():
    assert [default_tolerance(x, Defaults()) for x in ("int8", "float8_e5m2")] == [0, 0.25]
    assert [round_up(x) for x in (1.99, 2, 9.4e-9, sys.float_info.max)] == [
        *(2.1, 2.1, 9.9e-9, sys.float_info.max)
    ]
    assert [allowed_at(Allowance("", 1, 3, 9), size) for size in (0, 2, 4)] == [1, 7, 9]
    assert [coarser("bool", "int8"), coarser("float16", "int64")] == ["int8", "float16"]
    assert ulp([0, 1, 3], "float32").tolist() == [2**-149, 2**-23, 2**-22]
    assert ulp(0, "float64") == math.ulp(0)


@pytest.mark.parametrize(
    ("allowance", "magnitude", "typical", "expected"),
    [
        (Allowance("", 1), 0, 0, None),
        (Allowance("", 0, near_zero=True), 1, 1, None),
        (Allowance("", 1e-9, near_zero=True), 1, 1, Blindness.NEAR_ZERO),
        (Allowance("", 5), 5, 9, Blindness.WIDE),
        (Allowance("", 0, 1), 5, 5, Blindness.WIDE),
        (Allowance("", 4.99), 5, 5, None),
        (Allowance("", 0.5), 5, 0.5, Blindness.WIDE),
        (Allowance("", 0.5), 5, 0.501, None),
        (Allowance("", 0.4, 0.5), 5, 0.1, None),
        (Allowance("", 0.499), 5, 0.1, None),
        (Allowance("", 1), 99.9, 0.1, None),
        (Allowance("", 1), 100, 1e-3, Blindness.OUTLIERS),
        (Allowance("", 1), 0.999e8, 0.999e-3, None),
        (Allowance("", 1), 1e8, 1e-9, Blindness.OUTLIERS),
        (Allowance("", 9, growth=Growth(0, (1, 2), (0.1, 9))), 5, 5, None),
        (Allowance("", 9, growth=Growth(0, (1, 2), (6, 9))), 5, 5, Blindness.WIDE),
    ],
)
def test_when_an_allowance_would_pass_unrelated_values(allowance, magnitude, typical, expected):
    assert blindness(allowance, magnitude, lambda: typical) is expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (TIGHT, Allowance("b", 0.25, near_zero=True), Allowance("measured", 0.5, near_zero=True)),
        (MEASURED, REGION, REGION),
        (REGION, REGION, REGION),
        (REGION, Allowance("b", 1, region=((2,),), region_atol=3), Allowance("measured", 7)),
    ],
)
def test_an_allowance_that_passes_what_either_does(first, second, expected):
    assert loosest(first, second) == expected


def test_a_reference_adapts_its_allowance():
    plain = Reference(leaf([1, 2]), 2.0, measured=Allowance("measured", 1e-9))
    assert plain.allowance({}, Defaults()) == plain.measured
    assert plain.allowance({}, Defaults(), "float32").atol == 2e-5
    assert plain._replace(measured=MEASURED).allowance({}, Defaults(), "float32") == MEASURED
    assert plain._replace(source=leaf([1], exact=True)).allowance({"tol": 1}, Defaults()) == EXACT
    masked = plain._replace(has_outliers=True)
    rtols = [masked.allowance(x, Defaults()).outlier_rtol for x in ({}, {"tol": 0.5}, {"rtol": 1})]
    assert rtols == [1e-11, 0.5, 0]


@pytest.mark.parametrize(("is_exact", "expected"), [(False, Blindness.OUTLIERS), (True, None)])
def test_known_bits_are_as_blind_as_a_comparison_would_be(is_exact, expected):
    numbers = np.r_[3.3e13, np.linspace(1, 2, 50)]
    stored = Reference(leaf(numbers * 0), 3.3e13)
    [found] = Comparison().of_equals({"": leaf(numbers, exact=is_exact)}, {"": stored})
    assert (found.blindness, found.allowance.atol) == (expected, pytest.approx(330))


@pytest.mark.parametrize(
    ("allowance", "limits"),
    [
        (Allowance("", 1, 0.5, 3), [1, 2, 3, 3]),
        (Allowance("", 1, outlier_rtol=0.25), [1, 1, 1, 2]),
        (Allowance("", 1, cap=0.5), [0.5] * 4),
        (Allowance("", 1, region=((1, 3),), region_atol=5), [1, 5, 1, 5]),
        (Allowance("", 9, growth=Growth(0, (1, 3), (2, 4))), [2, 4, 4, 9]),
        (Allowance("", 9, growth=Growth(1, (1, 3), (2, 4))), [9] * 4),
        (Allowance("", 3, atols=(1, 2, 3, 4)), [1, 2, 3, 3]),
        (Allowance("", 3, atols=(1, 2)), [3] * 4),
        (Allowance("", 3, atols=(1,) * 5), [3] * 4),
    ],
)
def test_each_element_may_reach_its_limit_and_not_pass_it(allowance, limits):
    expected = np.array([0, -2, 4, 8.0])
    for factor, beyond in ((1, 0), (1 + 2**-40, 4)):
        actual = leaf(expected + np.array(limits) * factor)
        found = Pair(actual, leaf(expected)).measure("", allowance, 8.0)
        assert (found.beyond, found.share) == (beyond, pytest.approx(1))


def test_the_worst_and_the_first_element_across_blocks():
    expected = np.ones((3, BLOCK_SIZE))
    actual, bars = expected.copy(), np.ones((3, 1)) * [[1], [2], [8]]
    actual[0, 1], actual[1, 4], actual[1, 7], actual[2, 9] = 1.5, 4, 9, 17
    found = Pair(leaf(actual), leaf(expected), bars).measure("", Allowance("", 2), 1.0)
    assert (found.changed, found.beyond, found.largest_error, found.share) == (4, 3, 16, 4)
    assert (found.worst.index, found.worst.allowed, found.worst.ulps) == ((1, 7), 2, 8 * 2**52)
    assert (found.onset.index, found.onset.error, found.first) == ((1, 4), 3, None)


def test_float32_errors_meet_a_limit_that_float32_does_not_hold():
    error = np.float32(0.1)
    for limit, beyond in ((float(error), 0), (np.nextafter(float(error), 0), 2)):
        pair = Pair(leaf([error, error, 0.09], "float32"), leaf([0, 0, 0], "float32"))
        assert pair.measure("", Allowance("", limit), 0.0).beyond == beyond


@pytest.mark.parametrize(("atol", "steps", "beyond"), [(1e-9, 1, 0), (1e-9, 1.01, 1), (0, 1, 1)])
def test_a_printed_number_may_move_by_its_last_digit(atol, steps, beyond):
    expected = leaf([1.2345], printed=Printed(5, 4))
    found = Pair(leaf([1.2345 + steps * 1e-4]), expected).measure("", Allowance("", atol), 1.0)
    assert found.beyond == beyond


@pytest.mark.parametrize(
    ("actual", "expected", "shown"),
    [
        ("a" * 30 + "x", "a" * 30 + "y", f"'{'a' * 30}x'"),
        ("a" * 31 + "x", "a" * 31 + "y", f"...'{'a' * 20}x' (from character 11)"),
        ("x" * 58, "y", f"'{'x' * 58}'"),
        ("x" * 59, "y", f"'{'x' * 56}..."),
        (2**128 - 1, 2**128, str(2**128 - 1)),
        (2**128, 2**129, hex(2**128)),
    ],
)
def test_how_an_element_is_shown(actual, expected, shown):
    [found] = failures(actual, expected)
    assert found.worst.actual == shown


@pytest.mark.parametrize(
    ("actual", "expected", "fork"),
    [
        ([1, 2, 9], [1, 3], (1,)),
        ([1, 2, 9], [1, 2], None),
        ([1.0, 2.0, 9.0], [1.0, 3.0], None),
        (np.int32([1, 2, 9]), [1, 3], None),
        ([[1, 2, 9]], [1, 3], None),
        ([[1, 2, 9]], [[1, 3], [1, 3]], None),
        ([[1, 3], [1, 3]], [[1, 2, 9]], None),
        (np.ones(16 * BLOCK_SIZE, int), [1, 3], (1,)),
        (np.ones(16 * BLOCK_SIZE + 1, int), [1, 3], None),
    ],
)
def test_only_sequences_of_tokens_have_a_fork(actual, expected, fork):
    [found] = failures(actual, expected)
    assert found.problem and (found.first and found.first.index) == fork


def test_only_the_worst_five_arrays_are_diagnosed_and_drawn():
    expected = {str(n): np.linspace(1, 2, 9) for n in range(7)} | {"one": 1.5}
    actual = {name: x * (9 if name == "one" else 2 + int(name)) for name, x in expected.items()}
    found = failures(actual, expected, pictures=True)
    assert [x.picture is not None for x in found] == [True, False, False, *[True] * 4, False]
    assert not any(x.picture or x.cause for x in failures(actual, expected, diagnoses=False))
