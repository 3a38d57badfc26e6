"""Values that could pass wrongly, through a recording and a check on another machine."""

from collections.abc import Mapping

import awkward
import dask.array
import dask.dataframe
import ml_dtypes
import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline, UnivariateSpline
from scipy.spatial.transform import Rotation
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from one_golden import OneGolden
from pytest_numgold import up_to
from support import normal


@pytest.fixture
def passes(tmp_path):
    def check(recorded, value, **options):
        golden = OneGolden(tmp_path)
        check.notes = " ".join(
            x.text for x in golden.record("REGEN", recorded, "a", **options).notes
        )
        return golden.check(value, "b", **options).passed

    return check


@pytest.mark.parametrize(
    "make",
    [
        lambda x: pd.DataFrame({"b": [1.5, x]}),
        lambda x: scipy.sparse.eye_array(3) * x,
        lambda x: np.ma.array([1.5, x], mask=[1, 0]),
        lambda x: xr.DataArray([x]),
    ],
)
@pytest.mark.parametrize("options", [{"ignore": "data"}, {"ignore": "d*"}, {"atol": {"data": 99}}])
def test_a_key_keeps_to_the_users_own_names(passes, make, options):
    recorded = {"data": 1.5, "fit": make(2.5)}
    assert passes(recorded, {"data": 7.5, "fit": make(2.5)}, **options)
    assert not passes(recorded, {"data": 1.5, "fit": make(9.5)}, **options)


def test_a_converters_part_can_still_be_named(passes):
    first, second = (pd.Series([1.5], [x]) for x in "ab")
    assert passes(first, second, ignore="index")
    assert passes({"index": 1, "s": first}, {"index": 1, "s": second}, ignore="s.index")
    assert not passes({"index": 1, "s": first}, {"index": 1, "s": second}, ignore="index")


TABLES = {
    "frame": lambda ids, x: pd.DataFrame({"id": ids, "x": x, "kind": pd.Categorical(ids % 3)}),
    "index": lambda ids, x: pd.Series(x, [f"id{n}" for n in ids]),
    "levels": lambda ids, x: pd.Series(x, pd.MultiIndex.from_arrays([ids // 7, ids % 7])),
    "dataset": lambda ids, x: xr.Dataset({"x": ("n", x), "c": 1.5}, {"n": ids / 3}),
    "grid": lambda ids, x: xr.DataArray(np.outer(x, [1, 2]), {"n": ids, "m": [5, 6]}),
    "polars": lambda ids, x: polars.DataFrame({"id": ids, "x": x}),
    "arrow": lambda ids, x: pyarrow.table({"id": ids, "x": pyarrow.array(x, mask=ids == 3)}),
    "records": lambda ids, x: np.rec.fromarrays([ids, x]),
    "masked": lambda ids, x: np.ma.array(np.c_[ids, x], mask=np.c_[ids == 3, ids == 4]),
    "sparse": lambda ids, x: scipy.sparse.coo_array((x, (np.arange(50), ids)), (60, 50)),
}


@pytest.mark.parametrize("kind", TABLES)
def test_rows_move_whole(passes, kind):
    ids, x, order = np.arange(50), normal(50, dtype=float), np.random.default_rng(1).permutation(50)
    make, options = TABLES[kind], {"compare": up_to.order(axis=0)}
    assert passes(make(ids, x), make(ids[order], np.nextafter(x, 9)[order]), **options)
    assert not passes(make(ids, x), make(ids, x[order]), **options)


def test_rows_that_cannot_move_whole_are_refused(passes):
    table = pd.DataFrame({"id": [1, "a"], "x": [1.5, 2.5]})
    with pytest.raises(ValueError, match="Sort the rows"):
        passes(table, table, compare=up_to.order(axis=0))


def test_a_sketch_sees_counts_beside_fractions(passes):
    counts = np.random.default_rng(0).integers(40_000, 300_000, (5000, 2))
    table = np.c_[counts, normal(5000, dtype=float)]
    assert passes(table, np.nextafter(table, 0), store="sketch")
    assert not passes(table, table[:, [1, 0, 2]], store="sketch")
    assert not passes(table, table + [0, 0, 1e-7], store="sketch")  # noqa: RUF005


@given(
    st.sampled_from([np.float64, np.float32, ml_dtypes.bfloat16, np.complex64, np.int32]),
    st.sampled_from(
        [{}, {"tol": 0.02}, {"rtol": 1e-5}, {"rtol": 0.02}, {"atol": 1e-3}, {"atol": 2}]
    ),
    st.sampled_from(["plain", "spread", "counts", "masks"]),
    st.sampled_from([(900,), (200, 200), (5000, 3)]),
    st.sampled_from([0, 1]),
    st.integers(0, 99),
)
def test_a_sketch_never_fails_what_the_whole_array_passes(
    tmp_path_factory, dtype, rule, kind, shape, lean, seed
):
    """Every element is as far off as the tolerance lets it be, all one way or at random."""
    random = np.random.default_rng(seed)
    x = random.standard_normal(shape) * (
        10 ** random.uniform(-6, 3, shape) if kind == "spread" else 1
    )
    few = random.random(shape) < 0.1
    x = {
        "counts": np.where(few, random.integers(1e4, 3e4, shape), x),
        "masks": np.where(few, -1e9, x),
    }.get(kind, x)
    x = (x * (1 + 2j) if dtype is np.complex64 else x).astype(dtype)
    whole, sketched = (OneGolden(tmp_path_factory.mktemp("golden")) for _ in range(2))
    whole.record("REGEN", x, "a", **rule)
    sketched.record("REGEN", x, "a", store="sketch", **rule)
    allowance = whole.check(x, "b", **rule).differences[0].allowance
    wide = x.astype(complex if dtype is np.complex64 else float)
    limits = np.maximum(
        allowance.atol + allowance.rtol * abs(wide), allowance.outlier_rtol * abs(wide)
    )
    moved = (wide + 0.98 * limits * (lean or random.choice([-1, 1], shape))).astype(dtype)
    moved = np.where(abs(moved.astype(wide.dtype) - wide) <= 0.99 * limits, moved, x)
    assert whole.check(moved, "b", **rule).passed
    assert sketched.check(moved, "b", store="sketch", **rule).passed


class Wrapper:
    """As SciPy's splines are from 1.18."""

    def __init__(self, x):
        self._inner = [x]

    @property
    def knots(self):
        return np.array(self._inner, float)


class Factors(Mapping):
    """It iterates over its values."""

    def __init__(self, x):
        self.parts = np.array([x]), [np.eye(2)]

    def __iter__(self):
        return iter(self.parts)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.parts[index]


class Mesh:
    def __init__(self, x):
        self.points, self.owner, self.log, self._cache = [x], self, print, object()


CHANGES = {
    "dask's mask": lambda n: dask.array.ma.masked_greater(dask.array.arange(6.0, chunks=2), n),
    "dask's columns": lambda n: dask.dataframe.from_pandas(pd.DataFrame({f"x{n}": [1.5]}), 1),
    "an attribute": lambda n: xr.Dataset({"w": ("z", [1.5])}, attrs={"rmse": n / 4}),
    "a variable's attribute": lambda n: xr.DataArray([1.5], attrs={"range": [0, n]}),
    "a coordinate": lambda n: xr.DataArray([1.5], {"x": [1 + n * 1e-9]}),
    "jagged": lambda n: awkward.Array([[1.5, 2.5, 3.5][: n + 1], None, [1.5, 2.5, 3.5][n + 1 :]]),
    "jagged records": lambda n: awkward.Array(
        [{"a": [1.5] * n, "b": "x"}, {"a": [1.5] * 3, "b": "y"}]
    ),
    "a wrapper": Wrapper,
    "a spline": lambda n: CubicSpline([0, 1, 2], [0, 1, 4 + n]),
    "an estimator": lambda n: Ridge().fit(np.eye(3), [0, 1, n]),
    "a rotation": lambda n: Rotation.from_rotvec([0, 0, 1 + n]),
    "a private spline": lambda n: UnivariateSpline(range(5), [0, 1, 2, 3, 4 + n]),
    "neighbours": lambda n: KNeighborsRegressor(1).fit([[0.5]], [1.5 + n]),
    "a private tree": lambda n: KNeighborsClassifier(1).fit([[0.5], [1.5 + n]], [0, 1]),
    "a generator": np.random.default_rng,
    "a tree": lambda n: DecisionTreeRegressor(random_state=0).fit([[0], [1]], [0, 2 + n]),
    "a mapping of values": lambda n: Factors(n + 0.5),
    "a mesh": lambda n: Mesh(n + 0.5),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_it_records_and_its_change_fails(passes, kind):
    assert passes(CHANGES[kind](0), CHANGES[kind](0))
    assert not passes(CHANGES[kind](0), CHANGES[kind](1))


def test_labelled_error_bars_must_have_the_values_dimensions(passes):
    x = xr.DataArray(np.eye(2), dims=["a", "b"])
    assert passes(x, x + 0.1, atol=xr.DataArray([0.2, 0.3], dims="b"))
    with pytest.raises(ValueError, match="broadcast_like"):
        passes(x, x, atol=xr.DataArray([0.2, 0.3], dims="a"))


def test_floating_labels_take_the_tolerance_but_no_rule(passes):
    grid = np.logspace(0.1, 2, 4)
    for make in (lambda x: pd.Series(grid, x), lambda x: xr.DataArray(grid, {"f": x})):
        assert passes(make(grid), make(np.nextafter(grid, 0)))
        assert not passes(make(grid), make(-grid), compare=up_to.sign())


def test_error_bars(passes):
    x, bars = np.array([10.0, 1.0, 0.1]), np.array([1, 0.1, 0.01])
    assert passes(x, x + 0.9 * bars, atol=bars)
    assert not passes(x, x + [0, 0, 0.02], atol=bars)  # noqa: RUF005
    assert passes(
        {"a": x, "b": x}, {"a": x + 0.9 * bars, "b": x}, atol={"a": bars, "b": bars[::-1]}
    )
    assert not passes(
        {"a": x, "b": x}, {"a": x, "b": x + 0.9 * bars}, atol={"a": bars, "b": bars[::-1]}
    )
    assert not passes(pd.Series(x), pd.Series(x, [1, 1, 2]), atol=9 * bars)
    for wrong, message in ((bars[:2], "doesn't fit"), (bars * np.nan, "must be finite")):
        with pytest.raises(ValueError, match=message):
            passes(x, x, atol=wrong)
