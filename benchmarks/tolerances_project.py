"""The test file of tolerances.py's scratch project: every rule judges the same value."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from workloads import WORKLOADS

from pytest_numgold import assert_golden

BUG = int(Path(__file__).with_name("bug.txt").read_text())
RECORDING = "RECORDING" in os.environ
TORCH_ONLY = "TORCH_ONLY" in os.environ
DEVICE = os.environ.get("DEVICE", "cpu")


def widened(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def assert_isclose(actual, expected):
    assert np.isclose(widened(actual), widened(expected)).all()


BY_HAND = {
    "exact": lambda a, b: np.testing.assert_array_equal(widened(a), widened(b)),
    "numpy.isclose": assert_isclose,
    "numpy.assert_allclose": lambda a, b: np.testing.assert_allclose(widened(a), widened(b)),
    "torch.testing": torch.testing.assert_close,
}
# "unmeasured" is recorded with golden_calibrate = false.
RULES = ["default", "unmeasured", *([] if TORCH_ONLY else ["regressions"]), *BY_HAND]


def on_device(function, bug):
    """The workloads make their tensors with torch's factories, or from NumPy's arrays."""
    with torch.device(DEVICE), mock.patch("torch.from_numpy", torch.tensor):
        return function(bug)


@pytest.fixture(scope="module", params=WORKLOADS)
def value(request):
    function, bugs = WORKLOADS[request.param]
    if len(bugs) <= BUG:
        pytest.skip("no such bug")
    if TORCH_ONLY and request.param.startswith("pretrained"):
        pytest.skip("needs the network")
    bug = bugs[BUG] if BUG >= 0 else None
    result = on_device(function, bug) if TORCH_ONLY else function(bug)
    if TORCH_ONLY and not any(map(torch.is_tensor, result.values())):
        pytest.skip("runs on the CPU only")
    return {
        name: array.detach().cpu() if torch.is_tensor(array) else torch.from_numpy(np.array(array))
        for name, array in result.items()
    }


@pytest.mark.parametrize("rule", RULES)
def test(value, rule, request):
    file = Path(f"{request.node.name}.pt")
    if rule in ("default", "unmeasured"):
        assert_golden(value)
    elif rule == "regressions":
        arrays = {name: widened(tensor) for name, tensor in value.items()}
        request.getfixturevalue("ndarrays_regression").check(arrays)
    elif RECORDING:
        torch.save(value, file)
    else:
        for name, expected in torch.load(file).items():
            BY_HAND[rule](value[name], expected)
