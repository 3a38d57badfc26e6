"""The tests that recorded the goldens beside this file. Neither may ever change.

They hold the values that a later format sees in another way.
"""

import dask.array
import numpy as np
import pandas as pd
import xarray as xr

from pytest_numgold import assert_golden

SEVENTHS = np.arange(1, 41) / 7


def test_attributes_and_coordinates():
    assert_golden(xr.DataArray(SEVENTHS, {"x": SEVENTHS / 3}, attrs={"units": "K", "rate": 0.5}))


def test_float_index():
    assert_golden(pd.Series(SEVENTHS, SEVENTHS / 3))


def test_string_with_a_tolerance():
    assert_golden({"log": "energy 1.25 eV", "values": SEVENTHS}, tol=1e-6)


def test_ignored_data():
    assert_golden({"data": 1.5, "frame": pd.DataFrame({"a": SEVENTHS})}, ignore="data")


def test_dask():
    assert_golden(dask.array.ma.masked_greater(dask.array.from_array(SEVENTHS), 9))


def test_sketch():
    assert_golden(np.r_[np.arange(2000) / 7000, np.arange(8) * 10**6], store="sketch")
