import math

import numpy as np
import pytest
import torch
from torch import nn

from pytest_numgold import (
    assert_agrees,
    assert_gradients,
    assert_reproducible,
    assert_unchanged,
    thread_width,
)
from support import normal

X = torch.from_numpy(normal(10**6))
pytestmark = pytest.mark.filterwarnings("ignore:.*didn't reach")


def test_redundant_computations_agree_at_the_coarser_tolerance():
    a = normal(50, 50)
    assert_agrees(torch.tensor(a) @ torch.tensor(a), a @ a)
    assert_agrees(a.astype(float) @ a, a @ a)
    assert_agrees(torch.tensor(a).bfloat16(), a)
    assert_agrees(X.abs().sum(), math.fsum(X.abs().tolist()))
    assert_agrees(np.int32(3), 3)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (np.float32(1.0001), 1.0, "default tol=1e-05"),
        (1 + 1e-9, 1.0, "default tol=1e-11"),
        (np.uint64(2**63), np.int64(2**63 - 1), "error 1,"),
        (np.ones((2, 1)), np.ones(2), "shape"),
    ],
)
def test_disagreements(actual, expected, words):
    with pytest.raises(AssertionError, match=words):
        assert_agrees(actual, expected)


def test_assertions_disturb_no_pool():
    with thread_width(3):
        assert_agrees(X, X)
        assert torch.get_num_threads() == 3


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 40), nn.BatchNorm1d(40), nn.Dropout(), nn.Linear(40, 2))


@pytest.mark.parametrize("room", [0, 10**6])
def test_unchanged_names_the_parameter_or_buffer(model, room, monkeypatch):
    monkeypatch.setattr("pytest_numgold.live._MOST_COPIED_BYTES", room)
    with assert_unchanged(model):
        model.eval()(torch.ones(4, 3)).sum().backward()
    with pytest.raises(AssertionError, match=r"1\.running_mean"), assert_unchanged(model.train()):
        model(torch.rand(4, 3))
    with pytest.raises(AssertionError, match=r"3\.weight") as failure, assert_unchanged([model]):
        model[3].weight.data.view(torch.int32)[1, 2] ^= 1 << 19
    assert "0.weight" not in str(failure.value) and str(failure.value).count("value[0]") == 1
    assert ("bit 19" in str(failure.value)) == bool(room)


def test_unchanged_sees_a_replaced_item():
    state = {"w": np.zeros(2)}
    with pytest.raises(AssertionError, match=r"\['w'\]"), assert_unchanged(state):
        state["w"] = -np.zeros(2)


class WrongScale(nn.Module):
    class Multiply(torch.autograd.Function):
        @staticmethod
        def forward(context, x, scale):
            context.save_for_backward(x, scale)
            return x * scale

        @staticmethod
        def backward(context, gradient):
            x, scale = context.saved_tensors
            return gradient * scale, 2 * (gradient * x).sum(0)

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.Multiply.apply(x, self.scale)


def test_correct_gradients_pass_and_leave_the_module_alone():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    with assert_unchanged(model):
        assert_gradients(model, torch.from_numpy(normal(5, 3)))
    assert model[0].weight.grad is None
    assert_gradients(lambda x, n, y: {"z": (x.sin_() * y) ** n}, normal(3), 2, torch.ones(3))


def test_the_wrong_parameter_is_named():
    with pytest.raises(AssertionError) as failure:
        assert_gradients(nn.Sequential(nn.Linear(3, 2), WrongScale()), normal(4, 3))
    headline, culprit, _ = str(failure.value).splitlines()
    assert headline.startswith("1 of 4 gradients")
    assert "parameter '1.scale'" in culprit


def test_the_wrong_input_is_named():
    with pytest.raises(AssertionError, match="input 1"):
        assert_gradients(lambda x, y: x * y.detach(), torch.ones(2), torch.ones(2))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: (x["k"] * 2, x["k"].detach() ** 2), r"input 0\['k'\]"),
        (lambda x: 1e-6 * (2 * x["k"].detach() - x["k"]), "1 of 1"),
    ],
    ids=["one output is detached", "tiny, with the wrong sign"],
)
def test_faults_that_gradcheck_alone_passes(fn, words):
    with pytest.raises(AssertionError, match=words):
        assert_gradients(fn, {"k": torch.ones(2)}, raise_exception=False)


def test_nested_inputs():
    assert_gradients(nn.LSTM(2, 2), torch.ones(3, 2), (torch.ones(1, 2), torch.ones(1, 2)))


@pytest.mark.parametrize("mask", [np.finfo("f4").min, np.finfo("f8").min])
def test_masks_of_two_dtypes_agree_and_hide_nothing(mask):
    expected = np.array([1, mask], "f8")
    assert_agrees(np.float32([1, np.finfo("f4").min]), expected)
    with pytest.raises(AssertionError, match="1 beyond"):
        assert_agrees(np.float32([1.5, np.finfo("f4").min]), expected)


def test_a_gradient_check_of_nothing_is_refused():
    with pytest.raises(ValueError, match="no floating-point input"):
        assert_gradients(lambda x: x * 1.0, torch.arange(3))


def test_agreeing_bit_for_bit_and_by_key():
    x = {"a": np.ones(3), "t": 1.0}
    assert_agrees(x | {"t": 2.0}, x, bitwise=True, ignore="t")
    assert_agrees(x | {"t": 1.5}, x, atol={"t": 1})
    for other in (np.nextafter(np.ones(3), 2), np.ones(3, "f4")):
        with pytest.raises(AssertionError, match="don't have the same bits"):
            assert_agrees(x | {"a": other}, x, bitwise=True)


def test_labels_count():
    xr = pytest.importorskip("xarray")
    north = xr.DataArray([1.0, 2.0], {"lat": [10, 20]})
    assert_agrees(north, north.copy())
    for other in (north.assign_coords(lat=[-10, -20]), north.drop_vars("lat"), [1.0, 2.0]):
        with pytest.raises(AssertionError, match="disagree"):
            assert_agrees(north, other)


def test_accelerate_alone_cannot_compare_two_widths(monkeypatch):
    """Its pool stands in for macOS."""
    monkeypatch.setattr("pytest_numgold.live.fixed_widths", lambda: {"accelerate": 8})
    monkeypatch.setattr("pytest_numgold.live.loaded_pools", tuple)
    with pytest.raises(Exception, match="would compare a width with itself"):
        assert_reproducible(lambda: 1.5)
    assert_reproducible(lambda: 1.5, widths=[1])


def test_a_part_that_is_gone_after_one_with_the_same_bits_fails():
    x = np.arange(5.0)
    with pytest.raises(AssertionError, match=r"\['b'\]"):
        assert_agrees({"a": x}, {"a": x, "b": x + 1}, bitwise=True)
    with pytest.raises(AssertionError, match=r"\[1\]"):
        assert_agrees([x], [x, x[:2]], bitwise=True)
    parts = {"a": x, "b": x + 1}
    with pytest.raises(AssertionError, match=r"\['b'\]"), assert_unchanged(parts):
        del parts["b"]
    items = [x[:size] for size in range(1, 6)]
    with pytest.raises(AssertionError, match=r"\[3\]"):
        assert_reproducible(lambda: items.pop() is None or list(items), widths=(1,))
