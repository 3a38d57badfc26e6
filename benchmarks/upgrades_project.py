"""The test file of upgrades.py's scratch project: every rule judges the same value."""

import os
from pathlib import Path

import numpy as np
import pytest
from library_workloads import WORKLOADS

from pytest_numgold import assert_golden

# Each tool's documented default, as (rtol, atol) in float64 and in float32.
PEERS = {
    "exact": ((0, 0), (0, 0)),
    "numpy.assert_allclose": ((1e-7, 0), (1e-7, 0)),
    "pytest-regressions": ((1e-5, 1e-8), (1e-5, 1e-8)),
    "torch.testing": ((1e-7, 1e-7), (1.3e-6, 1e-5)),
}


@pytest.fixture(scope="module", params=os.environ["WORKLOADS"].split())
def result(request):
    function, options = WORKLOADS[request.param]
    return function("BUG" in os.environ), options


@pytest.mark.parametrize("rule", ["default", "unmeasured", *PEERS])
def test(result, rule, request):
    value, options = result
    if rule not in PEERS:
        assert_golden(value, **options)
        return
    file = Path(f"{request.node.name}.npz")
    arrays = {k: np.asarray(x) for k, x in value.items() if k not in options.get("ignore", ())}
    if "RECORDING" in os.environ:
        np.savez(file, **arrays)
    for name, expected in np.load(file).items():
        rtol, atol = PEERS[rule][expected.dtype == np.float32]
        np.testing.assert_allclose(arrays[name], expected, rtol, atol, strict=True)
