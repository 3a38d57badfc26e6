import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from support import failures, flip_bit, normal

X = normal(40, 50)
WIDE = normal(40, 50, dtype=float)
TINY = np.where(X > 1, X * np.float32(1e-40), X)
A, B = normal(40, 900, seed=1), normal(900, 50, seed=2)
LABELS = np.arange(200) % 3
COMPLEX = WIDE + 1j * WIDE[::-1]


def changed(index, change, array=X):
    result = array.copy()
    result[index] = change(result[index])
    return result


def tf32(array):
    return ((array.view("u4") + 0x1000) & 0xFFFFE000).view("f4")


def padded(mode):
    image = np.pad(X, 1, mode)
    return image[:-2, 1:-1] + image[2:, 1:-1] + image[1:-1, :-2] + image[1:-1, 2:]


def summed(order):
    return np.cumsum(A[:, order, None] * B[order], axis=1)[:, -1]


PLANTED = {
    "1 element off by a single bit, bit 19 (0x": (flip_bit(X, (3, 4), 19), X),
    "2 elements off by a single bit, bit 0, bit 62": (
        flip_bit(flip_bit(WIDE, (0, 0), 62), (9, 9), 0),
        WIDE,
    ),
    "fits float16": (X.astype("f2").astype("f4"), X),
    "fits bfloat16": (X.astype(ml_dtypes.bfloat16).astype("f4"), X),
    "fits float32": (WIDE.astype("f4").astype("f8"), WIDE),
    "flush to zero": (np.where(X > 1, 0, X), TINY),
    "overflow to infinity in 50 elements; float32 spans 1.18e-38 to 3.4e+38": (
        changed(3, lambda x: np.inf),
        X,
    ),
    "new NaNs in 40 elements": (changed(np.s_[:, 2], lambda x: np.nan), X),
    "sign flip of whole columns": (changed(np.s_[:, [1, 7]], np.negative), X),
    "sign flip of whole rows": (changed(5, np.negative), X),
    "sign flip of the whole array": (-X, X),
    "1.5 times the reference": (X * np.float32(1.5), X),
    "1.0001 times the reference": (X * np.float32(1.0001), X),
    "factor of 0": (X * 0, X),
    "the reference plus 0.01": (X + np.float32(0.01), X),
    "the same values in another order": (X[::-1], X),
    "confined to one slice [17, :]": (changed(17, lambda x: x + x * x), X),
    "confined to the edge slice [:, 49]": (changed(np.s_[:, -1], lambda x: 0), X),
    "as from padding": (padded("edge"), padded("constant")),
    "whole turns of 2 pi": (changed(4, lambda x: x + 2 * np.pi), X),
    "whole turns of 360": (changed(4, lambda x: x - 360, WIDE * 30), WIDE * 30),
    "renumbered labels": ((LABELS + 1) % 3, LABELS),
    "another complex phase of whole columns": (COMPLEX * np.exp(1j * WIDE[0]), COMPLEX),
    "an offset for each row": (X + A[:, :1], X),
}


@pytest.mark.parametrize("cause", PLANTED)
def test_each_planted_cause_is_named_and_no_other(cause):
    [found] = failures(*PLANTED[cause], bitwise=True)
    assert [words for words in PLANTED if words in found.diagnosis] == [cause]


@pytest.mark.parametrize("cause", PLANTED)
def test_causes_are_found_across_blocks(cause, monkeypatch):
    monkeypatch.setattr("pytest_numgold.values.leaf.BLOCK_SIZE", 150)
    [found] = failures(*PLANTED[cause], bitwise=True)
    assert cause in found.diagnosis


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.tanh(X), X),
        (X + normal(40, 50, seed=3) / 10, X),
        (tf32(A) @ tf32(B), A @ B),
        (1.7, 1.3),
        (2.0, 3.1),
        (2 * 0.731, 0.731),
        (701.0, 700.0),
        (np.append(X.ravel()[1:], X[0, :1] * 2), X.ravel()),
        ((X + 1j * X[::-1]).conj(), X + 1j * X[::-1]),
        ([1, 2, 4], [1, 2, 5]),
        (LABELS**3, LABELS),
        (normal(40, 50, seed=9), X),
        (normal(9999, seed=1).astype(ml_dtypes.bfloat16), normal(9999).astype(ml_dtypes.bfloat16)),
        (changed(np.s_[::2], lambda x: x + 5 * x / abs(x).max(), X * 1e4), X * 1e4),
    ],
)
def test_no_diagnosis_without_evidence(actual, expected):
    [found] = failures(actual, expected)
    assert found.diagnosis is None


def test_a_flipped_bit_in_a_scalar_but_not_its_sign():
    value = np.float32([0.731])
    assert "bit 19" in failures(flip_bit(value, 0, 19), value)[0].diagnosis
    assert failures(-value, value)[0].diagnosis is None


def test_a_wide_weight_beside_equal_scales_is_no_set_of_eigenvectors():
    old = {"weight": X[:2], "scale": np.ones(50, "f4")}
    [found] = failures({**old, "weight": flip_bit(X[:2], (1, 4), 19)}, old)
    assert "bit 19" in found.diagnosis


def test_integers_in_another_order():
    [found] = failures([5, 3, 9, 1], [1, 3, 5, 9])
    assert found.diagnosis.endswith("another order; to accept that, pass compare=up_to.order()")


@pytest.mark.parametrize(
    "pair", [(summed(np.s_[::-1]), summed(np.s_[:])), (np.nextafter(X % 1 + 1, 9), X % 1 + 1)]
)
def test_rounding_gets_no_cause(pair):
    [found] = failures(*pair, bitwise=True)
    assert found.diagnosis is None


def test_one_ulp_in_a_scalar_is_no_corruption():
    [found] = failures(np.nextafter(1.0, 2), 1.0, bitwise=True)
    assert found.diagnosis is None


def test_a_pass_is_not_diagnosed(monkeypatch):
    monkeypatch.setattr("pytest_numgold.compare.values.diagnose", pytest.fail)
    assert not failures(summed(np.s_[::-1]), summed(np.s_[:]))


@pytest.mark.parametrize("change", [np.negative, np.flipud, np.tanh, np.transpose])
def test_memory_stays_well_below_the_array(change):
    expected = normal(2048, 2048)
    actual = change(expected)
    tracemalloc.start()
    assert failures(actual, expected, bitwise=True, pictures=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < expected.nbytes / 2


def test_a_wide_border_of_an_image_is_no_offset_of_its_pixels():
    image = normal(48, 64, 3, dtype=float)
    border = np.pad(np.zeros((44, 60, 1)), [(2, 2), (2, 2), (0, 0)], constant_values=1)
    [found] = failures(image + border, image)
    assert "the edges of axes 0 and 1" in found.diagnosis
