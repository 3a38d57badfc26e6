import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pytest_numgold.compare.sketch import sketch
from pytest_numgold.compare.values import Comparison
from pytest_numgold.values.walk import flatten
from support import failures, normal

FLOATS = ["f2", "f4", "f8", "c8", ml_dtypes.bfloat16]
DTYPES = st.sampled_from([*FLOATS, "bool", "u1", "i4", "i8"])
SHAPES = st.sampled_from([(200, 200), (256, 256), (4096, 10), (3, 20_000), (5, 91, 91)])
SEEDS = st.integers(0, 999)


def sketch_failures(actual, expected):
    left, right = ({"": sketch(flatten(x)[""])} for x in (actual, expected))
    assert right[""].sketch_of
    return Comparison(diagnoses=False).run_live(left, right, bitwise=False)


def drawn(shape, dtype, seed):
    values = normal(*shape, seed=seed)
    if dtype in FLOATS:
        return values.astype(dtype)
    return values > 0 if dtype == "bool" else (np.abs(values) * 30).astype(dtype)


def swapped(array, first, second, axis):
    order = np.arange(array.shape[axis])
    order[[first, second]] = order[[second, first]]
    return array.take(order, axis)


def two_of(count, seed):
    return np.random.default_rng(seed).choice(count, 2, replace=False)


def zeroed_row(array, seed):
    wrong = array.copy()
    wrong[..., seed % array.shape[-2], :] = 0
    return wrong


ERRORS = {
    "transposed": lambda x, seed: x.swapaxes(-1, -2).reshape(x.shape),
    "columns swapped": lambda x, seed: swapped(x, *two_of(x.shape[-1], seed), -1),
    "rows swapped": lambda x, seed: swapped(x, *two_of(x.shape[-2], seed), -2),
    "shifted": lambda x, seed: np.roll(x, 1),
    "reversed": lambda x, seed: x[..., ::-1],
    "row zeroed": zeroed_row,
    "unrelated": lambda x, seed: np.random.default_rng(seed).permuted(x),
}


@pytest.mark.parametrize("kind", ERRORS)
@settings(max_examples=40)
@given(SHAPES, DTYPES, SEEDS)
def test_a_gross_error_shows(kind, shape, dtype, seed):
    array = drawn(shape, dtype, seed)
    wrong = ERRORS[kind](array, seed)
    assume(not np.array_equal(wrong, array))
    # In 16 bits, the few sums of a short row may all stay within the tolerance by chance.
    assume(array.dtype.itemsize != 2 or np.count_nonzero(wrong != array) > 64)
    assert sketch_failures(wrong, array)


@settings(max_examples=40)
@given(SHAPES, st.sampled_from(FLOATS), SEEDS, st.sampled_from([np.nan, np.inf, -np.inf]))
def test_the_place_and_kind_of_each_non_finite_element_shows(shape, dtype, seed, odd):
    clean = drawn(shape, dtype, seed)
    here, moved, other = clean.copy(), clean.copy(), clean.copy()
    here.flat[seed], moved.flat[seed + 1] = odd, odd
    other.flat[seed] = np.inf if np.isnan(odd) else np.nan
    assert not sketch_failures(here, here)
    assert all(sketch_failures(wrong, here) for wrong in (clean, moved, other))


@settings(max_examples=40)
@given(SHAPES, st.sampled_from(["bool", "u1", "i4", "i8"]), SEEDS)
def test_one_wrong_bool_or_integer_shows(shape, dtype, seed):
    array = drawn(shape, dtype, seed)
    wrong = array.copy()
    wrong.flat[seed] ^= True
    assert sketch_failures(wrong, array)


def test_any_two_columns_swapped_show():
    array = normal(256, 10)
    for pair in itertools.combinations(range(10), 2):
        assert sketch_failures(swapped(array, *pair, -1), array)


@given(st.integers(0, 12_287))
def test_every_float32_element_reaches_the_sketch(index):
    array = normal(12_288)
    array[0] = np.finfo("f4").min
    wrong = array.copy()
    wrong[index] = 0 if index == 0 else wrong[index] + 0.01
    assert sketch_failures(wrong, array)


@settings(max_examples=40)
@given(SHAPES, st.sampled_from([("f2", 1e-3), ("f4", 5e-6), ("f8", 5e-12)]), SEEDS)
def test_noise_within_the_tolerance_stays_within_it(shape, noise, seed):
    dtype, size = noise
    array = drawn(shape, dtype, seed)
    noisy = (array + normal(*shape, seed=seed + 1, dtype="f8") * size).astype(dtype)
    assert not failures(noisy, array)
    assert not sketch_failures(noisy, array)
