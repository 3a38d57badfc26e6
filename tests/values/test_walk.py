import collections
import dataclasses
import datetime
import enum

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pytest_numgold.values.encoding import digest, identity, raw_digest
from pytest_numgold.values.leaf import gather
from pytest_numgold.values.walk import MAX_DEPTH, flatten

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
COMPLEX = np.array([1 + 2j, 3 - 4j])
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Pair:
    x: object
    y: object


class OnlyDlpack:
    def __dlpack__(self, **options):
        return MATRIX.__dlpack__(**options)

    def __dlpack_device__(self):
        return MATRIX.__dlpack_device__()


def bits(value):
    return {path: identity(leaf) for path, leaf in flatten(value).items()}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (MATRIX, np.asfortranarray(MATRIX)),
        (MATRIX, MATRIX.astype(">f4")),
        (MATRIX, torch.tensor(MATRIX, requires_grad=True)),
        (MATRIX.T, torch.tensor(MATRIX).T),
        (MATRIX, OnlyDlpack()),
        (COMPLEX.conj(), torch.tensor(COMPLEX).conj()),
        (MATRIX.astype(ml_dtypes.bfloat16).T, torch.tensor(MATRIX).bfloat16().T),
        (MATRIX.astype(ml_dtypes.float8_e5m2), torch.tensor(MATRIX).to(torch.float8_e5m2)),
        (scipy.sparse.csc_array(MATRIX), torch.tensor(MATRIX).to_sparse()),
        (scipy.sparse.coo_matrix(MATRIX), scipy.sparse.lil_array(MATRIX)),
        (scipy.sparse.dok_array(MATRIX), scipy.sparse.csr_array(MATRIX)),
        (MATRIX, memoryview(MATRIX)),
        (np.float32([0, *[2] * 20]), [0, *[np.float32(2)] * 20]),
        (np.ma.array([1.5, 0] * 20, mask=[0, 1] * 20), [1.5, None] * 20),
        (np.array(["2020-01-02"], "M8[D]"), [datetime.date(2020, 1, 2)]),
        (np.array(["a", np.nan], np.dtypes.StringDType(na_object=np.nan)), ["a", None]),
        (MATRIX.astype(float), MATRIX.tolist()),
        (np.float64(1.5), 1.5),
        (np.array([1, 2], np.float32), [torch.tensor(1.0), torch.tensor(2.0)]),
        (np.array(["a", "b"], "U9"), ["a", "b"]),
        (np.array(["a", "b"], np.dtypes.StringDType()), ("a", "b")),
        ({"x": 1, "y": MATRIX}, {"y": MATRIX, "x": 1}),
        ({"x": 1, "y": MATRIX}, Point(1, MATRIX)),
        ({"x": 1, "y": MATRIX}, Pair(1, MATRIX)),
        (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 9], mask=[0, 1])),
        (np.array([np.nan]), np.array([0xFFF8000000000123], np.uint64).view(float)),
        (np.array([True]), np.array([2], np.uint8).view(bool)),
        (np.ones(3, np.longdouble), np.full(3, 7, np.longdouble) / 7),
    ],
)
def test_same_value(first, second):
    assert bits(first) == bits(second)


def test_a_jax_array_is_its_numbers():
    assert bits(jnp.asarray(MATRIX, jnp.bfloat16)) == bits(torch.tensor(MATRIX).bfloat16())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (0.0, -0.0),
        (1, 1.0),
        (1, True),
        ("a", "a\0"),
        ("a", b"a"),
        (None, "None"),
        (2**70, 2**70 + 1),
        ([2**53 + 1, *[0.5] * 20], [2**53, *[0.5] * 20]),
        (MATRIX, MATRIX.reshape(3, 2)),
        (np.zeros(2, np.uint16), np.zeros(2, ml_dtypes.bfloat16)),
        ({1: 0}, {"1": 0}),
        ({"a": {}}, {"b": {}}),
        ([[1], [2, 3]], [[1, 2], [3]]),
        (np.ma.array([0, 0], mask=[0, 1]), np.ma.array([0, 0], mask=[1, 0])),
        (np.datetime64(1, "s"), np.datetime64(1, "ms")),
        (pd.Series([1.0], index=["a"]), pd.Series([1.0], index=["b"])),
        (pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]})),
        (pd.Series([1, None], dtype="Int64"), pd.Series([1, 0], dtype="Int64")),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), pd.DataFrame([[3, 2]], columns=["a", "a"])),
    ],
)
def test_other_value(first, second):
    assert bits(first) != bits(second)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: pd.Series(["a", None, str(x)]),
        lambda x: pd.Series(pd.Categorical(["a", str(x)])),
        lambda x: pd.Series([True, None, x == 1], dtype="boolean"),
        lambda x: pd.Series(1.0, pd.date_range(f"2020-01-0{x}", periods=2, tz="UTC")),
        lambda x: pd.Series(1.0, pd.period_range(f"2020-0{x}", periods=2, freq="M")),
        lambda x: pd.Series(1.0, pd.interval_range(x, periods=2)),
        lambda x: pd.DataFrame({"v": [1.0]}, pd.MultiIndex.from_tuples([("a", x)])),
        lambda x: np.array([(1, [2.0, x])], [("n", int), ("v", float, 2)]),
        lambda x: np.array([MATRIX, MATRIX[0] * x], object),
        lambda x: scipy.optimize.minimize(lambda v: (v[0] - x) ** 2, [0.0]),
        lambda x: scipy.stats.linregress([1, 2, 3], [1, 5, x]),
        lambda x: scipy.optimize.minimize(lambda v: (v[0] - x) ** 2, [0.0], method="L-BFGS-B"),
        lambda x: pd.DataFrame({"v": 1.0}, pd.date_range(f"2020-01-0{x}", periods=2)).iloc[0],
        lambda x: scipy.stats.binomtest(x, 10),
        lambda x: torch.linalg.svd(torch.tensor(MATRIX) * x),
        lambda x: {enum.Enum("Side", "LEFT").LEFT: x, (1, "a"): None},
    ],
)
def test_containers_show_a_change_and_nothing_else(make):
    assert bits(make(1)) == bits(make(1)) != bits(make(2))


def test_paths():
    value = {"grads": [MATRIX, MATRIX], "fit": scipy.stats.linregress([1, 2, 3], [1, 5, 2])}
    assert {"['grads'][0]", "['grads'][1]", "['fit']['intercept_stderr']"} <= flatten(value).keys()


def test_a_long_list_is_one_array_but_a_record_stays_apart():
    assert flatten([0, *np.linspace(0, 1, 10**5).tolist()])[""].shape == (10**5 + 1,)
    assert [leaf.dtype for leaf in flatten((1000, 0.5)).values()] == ["int64", "float64"]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": [1, len]}, r"value\['a'\]\[1\] has the unsupported type builtin_function"),
        (object(), "unsupported type object"),
        (np.float32, "unsupported type type"),
        (torch.nn.Linear(1, 1), "state_dict"),
        (torch.empty(1, device="meta"), "holds no data"),
        ({object(): 1}, "key of the unsupported type object"),
    ],
)
def test_refusals(value, words):
    with pytest.raises(TypeError, match=words):
        flatten(value)


@pytest.mark.parametrize("width", [1, 2])
def test_a_cycle_is_refused(width):
    loop = []
    loop += [loop] * width
    with pytest.raises(ValueError, match=r"value\[0\] contains itself"):
        flatten(loop)


def test_deep_nesting_is_refused():
    value = 1.0
    for _ in range(MAX_DEPTH):
        value = {"a": value}
    assert len(flatten(value)) == 1
    with pytest.raises(ValueError, match="nested more than 64"):
        flatten([value])


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
nests = st.recursive(scalars, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=12)


def scalars_of(nest):
    if isinstance(nest, dict):
        nest = list(nest.values())
    return [x for item in nest for x in scalars_of(item)] if isinstance(nest, list) else [nest]


@given(nests)
def test_the_walk_loses_no_scalar(nest):
    found = [x for leaf in flatten(nest).values() for x in gather(leaf).ravel().tolist()]
    assert sorted(map(repr, found)) == sorted(map(repr, scalars_of(nest)))


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_digests_ignore_layout(array):
    leaf = flatten(array)[""]
    other = flatten(np.array(array, array.dtype.newbyteorder(), order="F"))[""]
    assert digest(other) == digest(leaf)
    assert raw_digest(other) == raw_digest(leaf)
