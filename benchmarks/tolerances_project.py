"""The test file of tolerances.py's scratch project: every rule judges the same value."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from workloads import WORKLOADS

from pytest_numgold import assert_golden

BUG = int(os.environ.get("BUG", -1))
RECORDING = "RECORDING" in os.environ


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


@pytest.fixture(scope="module", params=WORKLOADS)
def value(request):
    function, bugs = WORKLOADS[request.param]
    if len(bugs) <= BUG:
        pytest.skip("no such bug")
    result = function(bugs[BUG] if BUG >= 0 else None)
    return {
        name: array.detach() if torch.is_tensor(array) else torch.from_numpy(np.array(array))
        for name, array in result.items()
    }


@pytest.mark.parametrize("rule", ["default", "calibrated", "regressions", *BY_HAND])
def test(value, rule, request):
    file = Path(f"{request.node.name}.pt")
    if rule in ("default", "calibrated"):
        assert_golden(value)
    elif rule == "regressions":
        arrays = {name: widened(tensor) for name, tensor in value.items()}
        request.getfixturevalue("ndarrays_regression").check(arrays)
    elif RECORDING:
        torch.save(value, file)
    else:
        for name, expected in torch.load(file).items():
            BY_HAND[rule](value[name], expected)
