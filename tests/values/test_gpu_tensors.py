"""Tensors are read and compared on their device. Without a GPU, the CPU's stand in for those."""

import tracemalloc

import numpy as np
import pytest
import torch

from pytest_numgold import assert_accurate, assert_agrees, assert_unchanged
from pytest_numgold.check.capture import Capture, stage
from pytest_numgold.compare.options import make_options
from pytest_numgold.store.files import Staging
from pytest_numgold.values import gpu
from pytest_numgold.values.encoding import digest, raw_digest
from pytest_numgold.values.leaf import partition
from pytest_numgold.values.walk import flatten, flatten_ignoring
from support import normal

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
X = torch.tensor(normal(700, 500), device=DEVICE)


@pytest.fixture(autouse=True)
def _on_a_device(monkeypatch):
    monkeypatch.setattr(gpu, "is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(gpu, "_SLAB_BYTES", 1 << 19)


@pytest.fixture
def reads(monkeypatch):
    """Give a list that gains an item each time a tensor is read on the host."""
    found, blocks = [], gpu.GpuTensor.blocks
    monkeypatch.setattr(gpu.GpuTensor, "blocks", lambda *x: found.append(1) or blocks(*x))
    return found


def on_host(monkeypatch):
    monkeypatch.setattr(gpu, "is_on_gpu", lambda tensor: False)


@pytest.mark.parametrize(
    "tensor",
    [
        X,
        X.T,
        X.ravel()[::2],
        X.reshape(2, 175_000),
        X[:1].expand(200, 500),
        X.bfloat16(),
        X.to(torch.float8_e4m3fn),
        X.log(),
        X > 0,
        torch.complex(X, X.flip(0)).conj(),
        torch.nn.Parameter(X.double()),
    ],
)
def test_the_blocks_are_those_of_a_copy_on_the_host(tensor, monkeypatch):
    streamed = flatten(tensor)[""]
    on_host(monkeypatch)
    copied = flatten(tensor)[""]
    some = {start for start, _, _ in [*partition(copied.shape)][1::3]}
    for only in (None, some):
        found = ([x.tobytes() for x in leaf.blocks(only)] for leaf in (streamed, copied))
        assert next(found) == next(found)
    assert (streamed.dtype, digest(streamed)) == (copied.dtype, digest(copied))
    assert raw_digest(streamed) == raw_digest(copied) and isinstance(streamed.data, gpu.GpuTensor)
    assert streamed.array.tobytes() == copied.array.tobytes()


@pytest.mark.parametrize("store", ["whole", "sketch"])
def test_a_recording_makes_no_whole_copy(store, tmp_path, monkeypatch):
    def staged():
        value = flatten_ignoring(X.repeat(20, 1), ())
        options = [make_options(store=store)]
        capture = Capture(name="x", value=value, environment={}, options=options)
        return stage(capture, Staging(tmp_path), "a.py::b"), value.leaves[""]

    tracemalloc.start()
    streamed, leaf = staged()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert isinstance(leaf.data, gpu.GpuTensor) and peak < leaf.nbytes / 3
    on_host(monkeypatch)
    assert streamed == staged()[0]


def outcome(*values, **options):
    try:
        assert_agrees(*values, **options)
    except AssertionError as error:
        return str(error)
    return ""


def with_element(tensor, number):
    changed = tensor.clone()
    changed[-1, -1] = number
    return changed


SMALL_ROWS = (X * torch.logspace(0, -4, 700, device=DEVICE)[:, None]).bfloat16()


@pytest.mark.parametrize(
    ("actual", "expected", "options", "passes", "stays"),
    [
        (X * (1 + 2e-7), X, {}, True, True),
        (X.half(), X, {}, True, True),
        (X.log(), X.log(), {"bitwise": True}, True, True),
        (X * 1.001, X, {"rtol": 2e-3}, True, True),
        (X.log() * (1 + 2e-7), X.log(), {}, True, False),
        (X * (1 + 2e-7), X, {"bitwise": True}, False, False),
        (with_element(X, X[-1, -1] + 1e-4), X, {}, False, False),
        (with_element(X, np.nan), X, {}, False, False),
        (with_element(X + 0.01, -1e9), with_element(X, -1e9), {}, False, False),
        (torch.cat([SMALL_ROWS[:400], SMALL_ROWS[400:] / 2]), SMALL_ROWS, {}, False, False),
        (X.int() + 1, X.int(), {}, False, False),
        (X.T, X, {}, False, False),
    ],
)
def test_two_tensors_are_compared_as_on_the_host(
    actual, expected, options, passes, stays, reads, monkeypatch
):
    found = outcome(actual, expected, **options)
    assert (not found, not reads) == (passes, stays)
    on_host(monkeypatch)
    assert found == outcome(actual, expected, **options)


def test_a_snapshot_is_taken_before_the_tensor_changes():
    tensor = X.clone()
    with pytest.raises(AssertionError, match="bits changed"), assert_unchanged(tensor):
        tensor[5, 5] = 7


def by_hand(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda x: x.softmax(-1), True),
        (by_hand, True),
        (lambda x: x.softmax(-1) * 1.02, False),
        (lambda x: with_element(x.softmax(-1), np.inf), False),
        (lambda x: with_element(x.softmax(-1), 0.5), False),
    ],
)
def test_accuracy_is_judged_as_on_the_host(function, passes, dtype, reads, monkeypatch):
    def message():
        try:
            assert_accurate(function, by_hand, X[:150].to(dtype))
        except AssertionError as error:
            return str(error)
        return ""

    found = message()
    assert (not found, not reads) == (passes, passes)
    on_host(monkeypatch)
    assert found == message()
