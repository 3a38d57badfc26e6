"""The tests that recorded the goldens beside this file. Neither may ever change.

They hold the fields that calibration and --accept-goldens write.
"""

import numpy as np
import pytest

from pytest_numgold import assert_golden

SEVENTHS = np.arange(1, 81).reshape(10, 8) / 7


def test_region():
    large = np.array([1e9] + [0] * 9)[:, None]
    assert_golden(sum((SEVENTHS / n for n in range(1, 20)), large) - large)


def test_near_zero():
    assert_golden(SEVENTHS + 100 - 100 - SEVENTHS)


@pytest.mark.golden(across="dtype")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_cases(dtype):
    assert_golden(SEVENTHS.astype(dtype) + 1000 - 1000)


def test_outdated():
    assert_golden(np.nextafter(SEVENTHS, 0))
