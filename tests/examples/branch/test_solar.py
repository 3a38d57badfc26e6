"""Ordinary tests, with no golden. They pass before and after the branch's edits."""

import numpy as np
import pytest
import solar


def test_irradiance():
    light = solar.irradiance(1000, np.linspace(0, 85, 50))
    np.testing.assert_allclose(light[[0, -1]], [1000, 87.16], rtol=1e-4)


@pytest.mark.parametrize(("temperature", "last"), [(280, 2.72), (320, 8.65)], ids=["cold", "hot"])
def test_curve(temperature, last):
    curve = solar.current(np.linspace(0, 0.6, 50), 1000, temperature)
    assert curve[-1] == pytest.approx(last, abs=0.1)
