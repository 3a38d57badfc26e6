import os
import random
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from faked_cuda import start_cuda

from pytest_numgold import deterministic
from pytest_numgold.runtime.rounding import Rounding, can_direct_rounding


def draws():
    return random.random(), np.random.normal(), torch.rand(()).item()


def switches():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.benchmark,
    )


def seeded(seed):
    with deterministic(seed):
        return draws()


def test_every_generator_follows_the_seed():
    assert seeded(1) == seeded(1)
    assert set(seeded(1)).isdisjoint(seeded(2))


def test_generators_go_on_as_if_nothing_had_happened():
    with deterministic(5):
        expected = draws(), draws()
    with deterministic(5):
        first = draws()
        seeded(1)
        assert (first, draws()) == expected


def test_switches_are_set_then_restored_after_an_error(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr("pytest_numgold.runtime.determinism.cuda_started", lambda: False)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    torch.use_deterministic_algorithms(False)  # its first call sets a variable of torch's own
    variables = dict(os.environ)
    with pytest.raises(KeyError), deterministic():
        assert switches() == (True, True, False)
        assert dict(os.environ) == variables | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        raise KeyError
    assert (switches(), dict(os.environ)) == ((False, False, True), variables)


@pytest.mark.parametrize(("version", "late"), [("2.9.1+cu128", True), ("2.10.0+cu128", False)])
def test_it_is_too_late_for_cublas_only_where_torch_minds(monkeypatch, recwarn, version, late):
    start_cuda(monkeypatch)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    with deterministic():
        assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ
    assert any("too late to set CUBLAS_WORKSPACE" in str(x.message) for x in recwarn) == late


@pytest.mark.skipif(torch.__version__ < "2.10", reason="inductor has no such switch")
def test_inductors_own_switch_is_restored(monkeypatch):
    inductor = import_module("torch._inductor.config")
    monkeypatch.setattr(inductor, "deterministic", True)
    seeded(0)
    assert (inductor.deterministic, torch.are_deterministic_algorithms_enabled()) == (True, False)


@pytest.mark.slow
def test_torch_imported_inside_is_seeded_outside_pytest_too():
    source = """
import sys
from pytest_numgold import deterministic
with deterministic(7):
    assert not {"torch", "pytest"} & set(sys.modules)
    import torch
    assert torch.initial_seed() == 7 and torch.are_deterministic_algorithms_enabled()
assert not torch.are_deterministic_algorithms_enabled()
"""
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


@pytest.mark.parametrize("seed", [-1, 2**32, 0.5, None])
def test_bad_seeds(seed):
    with pytest.raises(ValueError, match="seed"), deterministic(seed):
        pass


@pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")
def test_the_rounding_mode_acts_and_is_restored():
    one, three = np.ones(9), np.full(9, 3.0)
    nearest = one / three
    with pytest.raises(KeyError), Rounding("up"):
        assert (one / three > nearest).all()
        raise KeyError
    assert (one / three == nearest).all()
