"""What a comparison of whole values says of dtypes, shapes, sketches and traces."""

import numpy as np
import pytest

from pytest_numgold.compare.differences import RENAMED, Allowance, Blindness
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import EXACT, blindness
from pytest_numgold.compare.values import Comparison, Reference
from pytest_numgold.values.leaf import Leaf, Outline
from support import failures

X = np.linspace(1, 2, 9)


def leaf(numbers, dtype=None, **facts):
    array = np.asarray(numbers, dtype)
    return Leaf(array, array.dtype.name, **facts)


def compared(actual, expected, **settings):
    [found] = Comparison(**settings).run({"": actual}, {"": Reference(expected, 2.0)})
    return found


def test_by_default_nothing_is_drawn_and_no_element_is_an_outlier():
    found = compared(leaf(X + 1), leaf(X))
    assert found.diagnosis and (found.picture, found.allowance.outlier_rtol) == (None, 0)
    assert EXACT.atol == 0


def test_it_takes_two_elements_to_draw_a_picture():
    pictures = [compared(leaf(X[:n] + 1), leaf(X[:n]), pictures=True).picture for n in (1, 2)]
    assert pictures[0] is None and pictures[1]


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float32"])
def test_a_tight_measurement_holds_only_for_the_dtype_that_was_measured(dtype):
    reference = Reference(leaf(X, "f4"), 2.0, measured=Allowance("measured", 1e-30))
    assert (reference.allowance({}, Defaults(), dtype).atol == 1e-30) == (dtype == "float32")


def test_a_huge_element_hides_the_typical_ones_unless_they_are_tiny():
    found = [blindness(Allowance("", 1), 100, lambda x=x: x) for x in (1e-4, 0.5)]
    assert found == [None, Blindness.OUTLIERS]


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        (leaf([1], "f4"), leaf([1], "f8"), "has dtype float32, expected float64"),
        (leaf([1], "f8"), leaf([1], "f4"), "has dtype float64, expected float32"),
        (leaf([1], "m8[s]"), leaf([1], "i8"), "has dtype timedelta64[s], expected int64"),
        (leaf([1], "m8[s]"), leaf([1], "M8[s]"), "has dtype timedelta64[s], expected datetime64"),
        (leaf([1, 2], "m8[s]"), leaf([1], "m8[ms]"), "has dtype"),
        (leaf([1], "m8[s]"), leaf([1, 2], "m8[ms]"), "has dtype"),
        (leaf([1, 3], "m8[s]"), leaf([1000, 2001], "m8[ms]"), "has other times: 3 seconds, "),
        (leaf([1, 2], "m8[s]"), leaf([1000, 2001], "m8[ms]"), "has other times: 2 seconds, "),
        (leaf([1], sketch_of=Outline((2,))), leaf([1, 2]), "is a sketch in only one"),
        (leaf([1, 2]), leaf([3], sketch_of=Outline((2,))), "is a sketch in only one"),
        (leaf(1), leaf([2]), "has shape (), expected (1,)"),
    ],
)
def test_why_two_arrays_cannot_be_compared(actual, expected, problem):
    found = compared(actual, expected)
    assert found.problem.startswith(problem) and found.first is None


@pytest.mark.parametrize(
    ("dtype", "is_exact", "words"),
    [("f8", False, "has NaNs"), ("f8", True, "has other values"), ("i8", False, "has other val")],
)
@pytest.mark.parametrize("patterns", ["ab", "ba"])
def test_a_sketch_with_another_pattern_fails(dtype, is_exact, words, patterns):
    actual, expected = (
        leaf([1, 2], dtype, exact=is_exact, sketch_of=Outline((999,), x)) for x in patterns
    )
    assert compared(actual, expected).problem.startswith(words)
    assert not compared(actual, leaf([1, 2], dtype, sketch_of=Outline((999,), patterns[0]))).failed


def test_only_a_trace_pairs_arrays_of_other_names():
    actual, expected = {".a": leaf(X, is_point=True)}, {".b": Reference(leaf(X), 2.0)}
    assert {x.problem for x in Comparison().run(actual, expected)} == {"is new", "is gone"}
    [found] = Comparison(traced=True).run(actual, expected)
    assert (found.problem, found.paired_with) == (RENAMED, ".b")


def test_a_point_with_equal_bits_stays_unmoved_beside_a_renamed_one():
    actual = {".a": leaf(X, is_point=True), ".b": leaf(X**3, is_point=True)}
    expected = {".a": Reference(leaf(X), 2.0), ".c": Reference(leaf(X**3), 8.0)}
    found = Comparison(traced=True).run(actual, expected, same={".A".lower()})
    assert [x.path for x in found] == [".b"]


def test_a_bitwise_failure_gets_no_advice():
    diagnoses = [failures(-X, X, bitwise=bitwise)[0].diagnosis for bitwise in (False, True)]
    assert ["to accept that" in text for text in diagnoses] == [True, False]


@pytest.mark.parametrize(("actual", "expected"), [([1], 2), ([[1, 2]], [[[1, 3]]])])
def test_integers_with_other_axes_have_no_fork(actual, expected):
    assert compared(leaf(actual), leaf(expected)).first is None


def test_an_array_that_passes_is_not_explained():
    found = compared(leaf(X + 1e-12), leaf(X), pictures=True)
    assert found.changed and not found.failed and (found.picture, found.cause) == (None, None)


@pytest.mark.parametrize("allowance", [Allowance("", 1), Allowance("", 0.5, 0.25)])
def test_an_allowance_from_a_tenth_of_the_magnitude_on_is_wide(allowance):
    assert blindness(allowance, 5, lambda: 0.5) is Blindness.WIDE
