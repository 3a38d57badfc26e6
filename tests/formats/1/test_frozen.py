"""The tests that recorded the goldens beside this file. Neither may ever change."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from pytest_numgold import assert_golden, golden_given, trace

DTYPES = [
    *("bool", "int8", "uint64", "float16", "float32", "float64", "complex64", "datetime64[s]"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e5m2),
]
VALUES = {
    "inline": {np.dtype(x).name: np.arange(6).reshape(2, 3).astype(x) for x in DTYPES},
    "files": {np.dtype(x).name: np.arange(40).reshape(5, 8).astype(x) for x in DTYPES},
    "awkward": [np.array([np.nan, -np.inf, -0.0, 0.1]), np.array([5e-324]), np.int64(2**62 + 1)],
    "objects": {"text": "é\0", "bytes": b"\xff", "none": None, "big": 2**70, "empty": {}},
    "labels": [f"label {n}" for n in range(40)],
}


def test_values():
    for name, value in VALUES.items():
        assert_golden(value, name)


class TestNames:
    def test_unnamed(self):
        assert_golden(1.5, tol=1e-9, floor=1)
        assert_golden(2.5, bitwise=False)


def test_calibrated():
    assert_golden(np.array([1e9, 1.0, 1e-9]) / 3)


def test_trace():
    with trace() as points:
        points.add("floats", np.arange(1024) % 17 / 8)
        points.add("integers", np.arange(50_000) % 17)
    assert_golden(points)


@golden_given(examples=3, x=st.lists(st.tuples(st.integers(0, 9), st.text("ab")), max_size=2))
def test_given(x):
    return len(x)
