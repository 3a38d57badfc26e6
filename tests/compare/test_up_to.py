"""Each rule accepts every move of its equivalence, and no such move with a fault added."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_numgold import assert_agrees, up_to

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
shapes = st.lists(st.integers(3, 6), min_size=1, max_size=3).map(tuple)
floats = st.sampled_from(["f4", "f8", "c8", "c16"])
reals = st.sampled_from(["f4", "f8"])


def draw(rng, shape, dtype):
    values = rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)
    return (values * np.exp(1j * rng.uniform(0, 6, shape)) if "c" in dtype else values).astype(
        dtype
    )


def axes_of(shape):
    return st.none() | st.integers(-len(shape), len(shape) - 1)


def noisy(rng, array):
    return (array * (1 + np.finfo(array.dtype).eps * rng.uniform(-2, 2, array.shape))).astype(
        array.dtype
    )


def disagree(actual, expected, rule):
    with pytest.raises(AssertionError, match="disagree"):
        assert_agrees(actual, expected, compare=rule)


def with_one_changed(rng, array, change):
    changed = array.copy()
    at = tuple(rng.integers(array.shape))
    changed[at] = change(changed[at])
    return changed


@given(seeds, shapes, floats, st.data())
def test_sign(rng, shape, dtype, data):
    x, axis = draw(rng, shape, dtype), data.draw(axes_of(shape))
    turns = np.sign(draw(rng, x.sum(axis, keepdims=True).shape, dtype))
    moved, rule = noisy(rng, x * turns), up_to.sign(axis)
    assert_agrees(moved, x, compare=rule)
    disagree(with_one_changed(rng, moved, lambda value: -value), x, rule)
    disagree(moved * np.float32(1.001), x, rule)


@given(seeds, st.lists(st.integers(1, 3), min_size=2, max_size=4), floats)
def test_eigenspaces(rng, sizes, dtype):
    count, wide = sum(sizes), "c16" if "c" in dtype else "f8"
    values = np.repeat(np.arange(1.0, len(sizes) + 1), sizes)
    vectors, mix = np.linalg.qr(draw(rng, (count, count), wide))[0], np.zeros((count, count), wide)
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        mix[end - size : end, end - size : end] = np.linalg.qr(draw(rng, (size, size), wide))[0]

    def value(columns):
        return {"values": noisy(rng, values), "vectors": columns.astype(dtype)}

    rule, mixed = {"vectors": up_to.eigenspaces("values")}, vectors @ mix
    assert_agrees(value(mixed), value(vectors), compare=rule)
    leak = np.eye(count)
    leak[np.ix_([0, -1], [0, -1])] = [[np.cos(0.01), -np.sin(0.01)], [np.sin(0.01), np.cos(0.01)]]
    disagree(value(mixed @ leak), value(vectors), rule)
    disagree(value(mixed * np.r_[1.01, np.ones(count - 1)]), value(vectors), rule)


@given(seeds, shapes, floats | st.just("i4"), st.data())
def test_order(rng, shape, dtype, data):
    axis = data.draw(axes_of(shape))
    # Few distinct values, so that sorting meets ties that noise then breaks.
    x = rng.integers(1, 4, shape).astype(dtype)
    moved = (
        rng.permutation(x.ravel()).reshape(shape)
        if axis is None
        else rng.permutation(x, axis % x.ndim)
    )
    moved, rule = moved if dtype == "i4" else noisy(rng, moved), up_to.order(axis)
    assert_agrees(moved, x, compare=rule)
    disagree(
        with_one_changed(rng, moved, lambda value: value % 3 + 1 if dtype == "i4" else value + 1),
        x,
        rule,
    )


@given(seeds)
def test_order_keeps_each_slice_together(rng):
    x = draw(rng, (5, 3), "f8")
    torn = np.c_[np.roll(x[:, 0], 1), x[:, 1:]]
    disagree(torn, x, up_to.order(axis=0))
    assert_agrees(torn, x, compare=up_to.order())


@given(seeds, st.integers(2, 6), st.sampled_from(["i8", "u1"]))
def test_labels(rng, count, dtype):
    x = rng.permutation(np.arange(40) % count).astype(dtype)
    moved, rule = rng.permutation(100)[x].astype(dtype), up_to.labels()
    assert_agrees(moved, x, compare=rule)
    disagree(with_one_changed(rng, moved, lambda label: moved[moved != label][0]), x, rule)
    disagree(with_one_changed(rng, moved, lambda label: 101), x, rule)
    disagree(np.where(x == 0, moved[x == 1][0], moved), x, rule)


def test_noise_is_no_cluster():
    disagree([0, 0, 1, 1], [0, 0, -1, -1], up_to.labels())


@given(seeds, shapes, reals, st.sampled_from([2 * np.pi, 360.0, 1.0]))
def test_angle(rng, shape, dtype, period):
    x = draw(rng, shape, dtype) * period / 4
    moved, rule = (x + period * rng.integers(-3, 4, shape)).astype(dtype), up_to.angle(period)
    assert_agrees(moved, x, compare=rule)
    for share in (0.5, 0.001):
        disagree(with_one_changed(rng, moved, lambda value: value + share * period), x, rule)  # noqa: B023


@given(seeds, shapes, reals, st.data())
def test_offset(rng, shape, dtype, data):
    x, axis = draw(rng, shape, dtype), data.draw(axes_of(shape))
    x.flat[0] = 9
    moved = x + 3 * draw(rng, x.sum(axis, keepdims=True).shape, dtype)
    assert_agrees(moved, x, compare=up_to.offset(axis))
    disagree(with_one_changed(rng, moved, lambda value: value + 0.01), x, up_to.offset(axis))
    disagree(moved * 1.01, x, up_to.offset(axis))


def test_an_offset_does_not_scale_the_tolerance():
    x = 1e6 + np.arange(4.0)
    assert_agrees(x + [0, 0, 0, 1e-6], x)  # noqa: RUF005
    disagree(x + [0, 0, 0, 1e-6], x, up_to.offset())  # noqa: RUF005


def test_a_function_of_the_user():
    def rescaled(actual, reference):
        return actual * (reference[0] / actual[0])

    assert_agrees([2.0, 4.0], [1.0, 2.0], compare=rescaled)
    disagree([2.0, 5.0], [1.0, 2.0], rescaled)
    with pytest.raises(TypeError, match="must return the actual array"):
        assert_agrees([2.0], [1.0], compare=lambda actual, reference: True)


def test_a_rule_passes_over_what_it_is_not_for():
    value = {"labels": [0, 1, 1], "centres": [1.5, 2.5], "name": "a"}
    assert_agrees(value | {"labels": [1, 0, 0]}, value, compare=up_to.labels())
    disagree(value | {"centres": [2.5, 1.5]}, value, up_to.labels())


@pytest.mark.parametrize(
    ("rule", "error", "words"),
    [
        (up_to.labels(), TypeError, "takes integers"),
        (up_to.sign(axis=2), ValueError, "needs axis 2"),
        (up_to.sign, TypeError, "the call up_to.sign"),
        ({"y": up_to.sign()}, ValueError, "'y' of compare matches no part"),
        (up_to.eigenspaces("w"), ValueError, "'w' of up_to.eigenspaces"),
    ],
)
def test_misuse(rule, error, words):
    with pytest.raises(error, match=words):
        assert_agrees({"x": np.eye(2)}, {"x": np.eye(2)}, compare=rule)
