"""Verdicts from real runs in float64, and under real probes."""

import contextlib
import io
import math
import multiprocessing
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pytest_numgold import assert_agrees
from pytest_numgold.edits.verdict import by_float64, by_probes, measured_tolerance
from pytest_numgold.rerun.children import Inherited
from pytest_numgold.runtime.float64 import Float64
from pytest_numgold.runtime.rounding import DirectedFunctions, can_direct_rounding

X = np.random.default_rng(0).random(200) + 0.5


def under(instrument, function):
    with instrument:
        value = function()
    return {"": value.detach().float().numpy() if is_narrow_tensor(value) else np.asarray(value)}


def is_narrow_tensor(value):
    return torch.is_tensor(value) and value.dtype != torch.float64


def steps(step):
    return X * sum(0.3 for _ in range(int(1 / step)))


def chaos(x):
    for _ in range(200):
        x = 3.9 * x * (1 - x)
    return x


@pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")
@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (lambda: X / 3 + X / 7, lambda: X * (10 / 21), "rounding"),
        (lambda: (X * X).sum() / 3, lambda: np.nextafter((X * X).sum() / 3, 0), "rounding"),
        (lambda: X / 3, lambda: X / 3 * (1 + 1e-12), "changed"),
        (lambda: X / 3, lambda: X / 3 * (1 + 5e-15), "undecided"),
        (lambda: X / 3, lambda: X / 3 + 1e6 - 1e6, "less accurate"),
        (lambda: 2 * np.sin(X / 2e4) ** 2, lambda: 1 - np.cos(X / 1e4), "less accurate"),
        (
            lambda: [math.expm1(x / 1e6) for x in X],
            lambda: [math.exp(x / 1e6) - 1 for x in X],
            "less accurate",
        ),
        # Large elements don't hide a change of the small ones.
        (lambda: np.r_[X * 1e9, X / 1e9], lambda: np.r_[X * 1e9, X / 1.01e9], "changed"),
        (lambda: np.r_[X * 1e25, 1.4], lambda: np.r_[X * 1e25, 1.67], "changed"),
        (lambda: np.r_[X / 3, np.sin(np.pi)], lambda: np.r_[X / 3, 0], "rounding"),
        (lambda: X / 3, lambda: X.astype("f4") / 3, "less accurate"),
        (lambda: 2**60 + 1, lambda: 2**60 + 2, "changed"),
        (lambda: steps(0.1), lambda: steps(np.nextafter(0.1, 1)), "undecided"),
        (lambda: chaos(X / 2), lambda: chaos(X / 2 + 1e-9), "undecided"),
        (lambda: X / 3, lambda: np.where(X > 1, np.nan, X / 3), "changed"),
        (lambda: X / 3, lambda: X[1:] / 3, "changed"),
        (lambda: [1, 2], lambda: [1, 3], "changed"),
        (lambda: 0.51, lambda: 0.52, "changed"),
        (lambda: 0.51, lambda: 0.51 + 1e-15, "undecided"),
    ],
)
def test_by_probes(old, new, verdict, monkeypatch):
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    plain = [under(contextlib.nullcontext(), side) for side in (old, new)]
    probes = [[under(DirectedFunctions(x), side) for x in ("down", "up")] for side in (old, new)]
    assert by_probes(*plain, *probes).verdict.value == verdict


def test_without_a_probe_nothing_is_rounding():
    old, new = {"": X}, {"": np.nextafter(X, 2)}
    assert by_probes(old, new, [], []).verdict.value == "undecided"


def layer(activation=F.gelu, dtype=torch.float32, autocast=False):
    def run():
        torch.manual_seed(0)
        linear = torch.nn.Linear(64, 64, dtype=dtype)
        scale = torch.tensor(0.1) * (torch.arange(64) / 7)
        x = F.dropout(torch.randn(32, 64, dtype=dtype)) * scale.to(dtype)
        with torch.autocast("cpu", enabled=autocast):
            return activation(linear(x)).detach()

    return run


def by_erf(x):
    return (x.float() * (1 + torch.erf(x.float() / 2**0.5)) / 2).to(x.dtype)


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (layer(), layer(by_erf), "rounding"),
        (
            layer(dtype=torch.bfloat16),
            layer(lambda x: by_erf(x * 3 / 3), torch.bfloat16),
            "rounding",
        ),
        (layer(), layer(lambda x: F.gelu(x, approximate="tanh")), "changed"),
        (layer(), layer(lambda x: by_erf(x) * (1 + 1e-9)), "changed"),
        (
            layer(dtype=torch.bfloat16),
            layer(lambda x: F.gelu(x * 1.004), torch.bfloat16),
            "changed",
        ),
        (layer(), layer(lambda x: F.gelu(x + 1000 - 1000)), "less accurate"),
        (layer(), layer(autocast=True), "less accurate"),
    ],
)
def test_by_float64(old, new, verdict):
    runs = [under(how(), side) for how in (contextlib.nullcontext, Float64) for side in (old, new)]
    assert by_float64(*runs).verdict.value == verdict


def test_what_numpy_computed_in_float32_is_left_to_the_probes():
    sides = [lambda n=n: torch.from_numpy(X.astype("f4") / n * n) for n in (3, 7)]
    runs = [under(how(), side) for how in (contextlib.nullcontext, Float64) for side in sides]
    assert by_float64(*runs) is None


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_weights_are_widened_and_trained(assign):
    torch.save(
        torch.nn.BatchNorm1d(8).state_dict() | {"weight": torch.rand(8)}, file := io.BytesIO()
    )

    def step():
        file.seek(0)
        model = torch.nn.BatchNorm1d(8)
        model.load_state_dict(torch.load(file), assign=assign)
        model(torch.from_numpy(X.astype("f4")).view(-1, 8)).pow(4).sum().backward()
        return model.weight.grad, model.running_var

    plain = step()
    with Float64() as digests:
        wide = step()
    assert wide[0].dtype == torch.float64 and digests
    assert_agrees(wide, plain, tol=1e-4)


@pytest.mark.slow
def test_a_spawned_rank_computes_in_float64_too():
    with Inherited(Float64()), multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(eval, ("(__import__('torch').ones(1).float() / 3).item()",)) == 1 / 3


def test_a_measured_tolerance_passes_the_value_and_no_gross_error():
    expected = {"weights": X, "zero": X * 1e-9}
    actual = {"weights": X + 1e-6, "zero": X * 3e-9}
    arguments = eval(f"dict({measured_tolerance(expected, [(expected, actual)])})")
    assert_agrees(actual, expected, **arguments)
    with pytest.raises(AssertionError):
        assert_agrees(actual | {"weights": X + 1e-4}, expected, **arguments)
