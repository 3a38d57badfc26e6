"""The tests that recorded the goldens beside this file. Neither may ever change."""

import numpy as np
import pytest
from hypothesis import strategies as st

from pytest_numgold import assert_golden, golden_given, trace, up_to

RAMP = np.arange(40) / 8
VALUES = {
    "plain": {"inline": RAMP[:6].astype("f4"), "file": RAMP, "text": "é"},
    "masked": np.ma.masked_less(RAMP, 1),
    "filled": np.r_[1e30, RAMP],
}


def test_values():
    for name, value in VALUES.items():
        assert_golden(value, name)


def test_rules():
    assert_golden(1.5, tol=1e-9, floor=1)
    assert_golden(2.5, bitwise=False)


@pytest.mark.widths(1, 2)
def test_some_widths(request):
    assert_golden(1)
    if request.node.nodeid.endswith("[width=2]"):
        assert_golden(2)


def test_trace():
    with trace() as points:
        points.add("floats", np.where(np.tri(32), np.arange(32) / 8, -np.inf))
        points.add("bools", np.tri(200, dtype=bool))
    assert_golden(points)


@golden_given(examples=2, x=st.lists(st.integers(0, 9), max_size=2))
def test_given(x):
    return len(x)


def test_options():
    value = {"vectors": np.eye(3), "loose": 0.5, "time": 1.0}
    assert_golden(value, ignore="time", tol={"loose": 1e-3}, compare={"vectors": up_to.sign(0)})
    assert_golden(np.arange(2000) / 8, store="sketch")


@pytest.mark.golden(across="dtype")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_cases(dtype):
    assert_golden(RAMP.astype(dtype))


def test_calibrated():
    assert_golden(np.float64(1) / np.arange(3, 9))
