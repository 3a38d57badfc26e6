import math
from fractions import Fraction
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.rule import Defaults, make_rule, override
from pytest_numgold.compare.statistics import summarize
from pytest_numgold.compare.tolerance import resolve
from pytest_numgold.values import leaf
from pytest_numgold.values.walk import flatten
from support import failures, normal

FLOATS = [
    *(np.float16, np.float32, np.float64, np.longdouble, np.complex64, np.complex128),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
]
INTEGERS = [bool, *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))]


@st.composite
def pairs(draw):
    """Arrays of any bits, equal but in a few places, in any layout."""
    dtype = np.dtype(draw(st.sampled_from(FLOATS + INTEGERS)))
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5))
    if dtype.kind in "biu":
        first, second = (draw(arrays.arrays(dtype, shape)) for _ in range(2))
    else:
        top = float(min(ml_dtypes.finfo(dtype).max, np.finfo(float).max))
        reals = st.floats(-4, 4) | st.floats() | st.sampled_from([top, -top, top * 0.9])
        numbers = st.builds(complex, reals, reals) if dtype.kind == "c" else reals
        wide = complex if dtype.kind == "c" else float
        with np.errstate(all="ignore"):
            first, second = (
                draw(arrays.arrays(wide, shape, elements=numbers)).astype(dtype) for _ in range(2)
            )
    actual = np.where(draw(arrays.arrays(bool, shape)), first, second)
    return np.array(actual, order=draw(st.sampled_from("CF"))), second


def plain_error(actual, expected):
    """Of one element, in exact arithmetic where that matters."""
    if actual.dtype.kind in "biu":
        return abs(int(actual) - int(expected))
    gaps = []
    for part in ("real", "imag"):
        a, b = getattr(complex(actual), part), getattr(complex(expected), part)
        if math.isfinite(a) and math.isfinite(b):
            gap = abs(Fraction(a) - Fraction(b))
            gaps.append(2 * float(gap / 2) if gap > 1 else float(gap))
        else:
            gaps.append(0 if a == b or (math.isnan(a) and math.isnan(b)) else math.inf)
    return math.hypot(*gaps)


@settings(max_examples=600)
@given(
    pairs(), st.integers(1, 9), st.sampled_from([0, 0.5, 1e30, 1e39]), st.sampled_from([0, 0.25])
)
def test_blocks_agree_with_a_plain_comparison(pair, block_size, atol, rtol):
    actual, expected = pair
    errors = [plain_error(a, b) for a, b in zip(actual.flat, expected.flat, strict=True)]
    sizes = [math.hypot(complex(b).real, complex(b).imag) for b in expected.flat]
    top = np.finfo(float).max
    allowed = [min(top, atol + rtol * size) if rtol else atol for size in sizes]

    with mock.patch.object(leaf, "BLOCK_SIZE", block_size):
        found = Pair(flatten(actual)[""], flatten(expected)[""]).measure(
            "", Allowance("", atol, rtol), 0.0
        )

    # The subtraction rounds, so an error within a float32 step of its limit may go either way.
    surely, possibly = (
        sum(error * slack > limit for error, limit in zip(errors, allowed, strict=True))
        for slack in (1 - 1e-6, 1 + 1e-6)
    )
    assert surely <= found.beyond <= possibly
    assert found.changed == np.count_nonzero(errors)
    assert found.largest_error == pytest.approx(max(errors, default=0), rel=1e-6, abs=1e-44)
    if found.worst:
        place = np.ravel_multi_index(found.worst.index, actual.shape) if actual.ndim else 0
        assert found.worst.error == pytest.approx(errors[place], rel=1e-6, abs=1e-44)


@pytest.mark.parametrize("index", [0, leaf.BLOCK_SIZE - 1, leaf.BLOCK_SIZE, 3 * leaf.BLOCK_SIZE])
def test_real_block_edges(index):
    expected = normal(3 * leaf.BLOCK_SIZE + 1)
    actual = expected.copy()
    actual[index] += 1
    [found] = failures(actual, expected)
    assert (found.beyond, found.worst.index) == (1, (index,))


@pytest.mark.parametrize(
    ("dtype", "tol"),
    [("f8", 1e-11), ("f4", 1e-5), ("c8", 1e-5), ("f2", 4e-3), (ml_dtypes.bfloat16, 3e-2)],
)
def test_default_tolerances_scale_with_the_largest_element(dtype, tol):
    expected = np.array([100, 0], dtype)
    assert not failures(np.array([100, 90 * tol], dtype), expected)
    assert failures(np.array([100, 110 * tol], dtype), expected)


def test_masks_and_infinities_are_no_magnitude():
    values = np.array([np.finfo("f4").min, -np.inf, np.nan, 2, -3], "f4")
    assert summarize(flatten(values)[""])[:4] == (3, -3, 2, -0.5)


def test_a_zeroed_tiny_gradient_fails_unless_the_caller_gives_a_floor():
    gradient = normal(9) * np.float32(1e-7)
    assert failures(gradient * 0, gradient)
    assert not failures(gradient * 0, gradient, rule={"floor": 1.0})


def test_integers_and_strings_are_exact_unless_a_tolerance_is_given():
    assert failures(2**62 + 1, 2**62, rule={"floor": 1.0})
    assert not failures([100, 5], [100, 6], rule={"tol": 0.01})
    assert failures("a", "b", rule={"atol": 9.0})
    assert failures(np.timedelta64(1, "s"), np.timedelta64("NaT", "s"))


def test_signed_zero_differs_only_in_bits():
    assert not failures([1.0, -0.0], [1.0, 0.0])
    [found] = failures([1.0, -0.0], [1.0, 0.0], bitwise=True)
    assert (found.worst.index, found.worst.actual, found.tolerated) == ((1,), "-0.0", True)


def test_strict_floating_point_errors_of_the_caller_do_no_harm():
    with np.errstate(all="raise"):
        assert failures([np.inf, 1e308, 1e-320], [np.inf, -1e308, 0.0])


def test_structure():
    problems = failures({"a": np.ones(2), "b": 1, "c": 0}, {"a": np.ones(3), "b": 1.0, "d": 0})
    assert [found.problem for found in problems] == [
        "has shape (2,), expected (3,)",
        "has dtype int64, expected float64",
        "is gone",
        "is new",
    ]


@pytest.mark.parametrize("ending", [[9, 4, 5], [9]])
def test_tokens_give_the_first_position_that_forks(ending):
    [found] = failures([[1, 2, *ending]], [[1, 2, 3, 4, 500]])
    assert found.first.index == (0, 2)


def test_precedence():
    project, measured = Defaults({"float64": 1e-3}), Allowance("calibration", 0.5)
    assert resolve("float64", 10, {}, Defaults()).atol == pytest.approx(1e-10)
    assert resolve("float64", 10, {}, project).atol == pytest.approx(1e-2)
    assert resolve("float64", 10, {}, project, measured) == measured
    assert resolve("float64", 10, {"tol": 1e-6}, project, measured).atol == pytest.approx(1e-5)


def test_a_floor_never_multiplies_a_measured_tolerance():
    measured = Allowance("calibration", 8e-15)
    assert resolve("float64", 1e-15, {"floor": 1.0}, Defaults(), measured).atol == 1e-11


def test_rules_merge_only_with_their_own_kind():
    assert override({"tol": 1, "floor": 1}, {"tol": 2}) == {"tol": 2, "floor": 1}
    assert override({"tol": 1}, {"rtol": 2}) == {"rtol": 2}
    with pytest.raises(ValueError, match="either tol and floor, or rtol and atol"):
        make_rule(tol=1, atol=1)
