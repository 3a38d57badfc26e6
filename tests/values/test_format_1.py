"""`format_1.json` holds what release 0.1.0 made of these values. Never write it again."""

import collections
import dataclasses
import datetime as dt
import enum
import json
from pathlib import Path
from zoneinfo import ZoneInfo

import astropy.table
import astropy.units as u
import jax.numpy as jnp
import numpy as np
import pandas as pd
import PIL.Image
import pint
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import xarray as xr
from astropy.utils.masked import Masked

from pytest_numgold.legacy.walks import flatten_as
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.walk import flatten

X = np.arange(6.0).reshape(2, 3)
TOKYO = dt.datetime(2020, 1, 2, 3, tzinfo=ZoneInfo("Asia/Tokyo"))
Level = enum.IntEnum("Level", "low high")
Pair = dataclasses.make_dataclass("Pair", ["x", "y"])


class Wrapper:
    def __array__(self, dtype=None, copy=None):
        return X


def times(unit, **zone):
    return pd.date_range("2020-01-01", periods=2, unit=unit, **zone)


# The release stored all of these values' meaning, so they are stored alike today.
WHOLE = {
    "nest": lambda: {"a": [X, (1, 0.5)], 2: None, Level.low: ["x", None], "e": {}, "b": b"\xff"},
    "records": lambda: [Pair(1, X), collections.namedtuple("P", "a b")(2**70, 1j)],
    "gaps": lambda: [1.5, None] * 10,
    "masked": lambda: np.ma.masked_array(X, X > 2),
    "structured": lambda: np.array([(1, 2.0)], "i4,f4").view(np.recarray),
    "torch": lambda: [torch.tensor(X).bfloat16(), torch.Size([2]), [torch.tensor(0.5)] * 2],
    "jax": lambda: [jnp.asarray(X), [jnp.asarray(0.5)] * 2],
    "sparse": lambda: [scipy.sparse.dok_array(X), torch.tensor(X).to_sparse()],
    "frame": lambda: pd.DataFrame(
        {
            "x": X[:, 0],
            "s": ["a", None],
            "n": pd.array([1, None], "Int64"),
            "c": pd.Categorical(["a", "b"]),
            "t": times("us", tz="Asia/Tokyo"),
            "p": pd.period_range("2020-01", periods=2, freq="M"),
            "i": pd.interval_range(0, 2),
        }
    ),
    "levels": lambda: pd.DataFrame(X, pd.MultiIndex.from_tuples([("a", 1), ("b", 2)])),
    "naive times": lambda: [[dt.datetime(2020, 1, 2)] * 2, dt.timedelta(1)],
}
PARTIAL = {
    "units of time": lambda: [times("ns"), np.array(["2020"], "M8[Y]"), dt.date(2020, 1, 2)],
    "mixed units": lambda: [pd.Timestamp(1), dt.datetime(2020, 1, 2)],
    "zones": lambda: {"one": TOKYO, "list": [TOKYO] * 2, "gaps": [TOKYO, None] * 10},
    "dateutil": lambda: pd.Series(times("s", tz="dateutil/UTC")),
    "ordered": lambda: pd.Series(pd.Categorical(["a", "b"], ordered=True)),
    "pandas arrays": lambda: [pd.Categorical(["a"]), pd.array([1.5], "Float64")],
    "int enums": lambda: {"one": Level.high, "list": list(Level)},
    "data array": lambda: xr.DataArray(X, {"x": [1, 2]}, ("x", "y")),
    "dataset": lambda: xr.Dataset({"t": ("x", X[0])}, {"x": [3, 4, 5]}),
    "scalar arrays": lambda: [xr.DataArray(0.5)] * 2,
    "astropy": lambda: [X * u.m, [1 * u.m, 2 * u.s], Masked(X, X > 2)],
    "table": lambda: astropy.table.Table({"a": X[0] * u.m, "b": [1, 2, 3]}),
    "column": lambda: astropy.table.MaskedColumn([1.0, 2.0], mask=[0, 1], unit="m"),
    "pint": lambda: pint.Quantity(X, "m"),
    "polars": lambda: [pl.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}), pl.Series("a", [1])],
    "arrow": lambda: [pa.table({"a": [1, 2], "b": [0.5, 1.5]}), pa.array([1, None])],
    "image": lambda: PIL.Image.new("HSV", (2, 2), (1, 2, 3)),
    "bare": Wrapper,
}
VALUES = WHOLE | PARTIAL


def described(leaves):
    return [f"{path} {x.dtype} {list(x.shape)} {digest(x)}" for path, x in leaves.items()]


@pytest.fixture(scope="module")
def released():
    return json.loads(Path(__file__).with_name("format_1.json").read_text())


@pytest.mark.filterwarnings("ignore:The unit of the quantity is stripped")
@pytest.mark.parametrize("name", VALUES)
def test_format_1_is_what_the_release_stored(name, released):
    if name == "dateutil" and "'/usr/share/zoneinfo" not in str(VALUES[name]().dtype):
        pytest.skip("format 1 stored the path of the zone's file")
    assert described(flatten_as(1, VALUES[name]()).leaves) == released[name]


@pytest.mark.parametrize("name", WHOLE)
def test_what_was_stored_whole_is_stored_alike(name, released):
    assert described(flatten(WHOLE[name]())) == released[name]
