"""What a value means is stored with its numbers."""

import argparse
import collections.abc
import dataclasses
import datetime as dt
import enum
import io
import itertools
import json
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import astropy.table
import astropy.time
import astropy.units as u
import attrs
import cftime
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import PIL.Image
import pint
import polars as pl
import pyarrow as pa
import pydantic
import pytest
import torch
import xarray as xr
from astropy.utils.masked import Masked
from hypothesis import given
from hypothesis import strategies as st

from pytest_numgold import register_type, trace
from pytest_numgold.check import current
from pytest_numgold.legacy.walks import flatten_as
from pytest_numgold.values import converters
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.inputs import rebuild, take_apart
from pytest_numgold.values.walk import flatten, flatten_ignoring
from support import failures

X = np.array([1.0, 2.0])
NOON = dt.datetime(2020, 1, 2, 12)
ZONES = ("UTC", "Asia/Tokyo")
Status = enum.Enum("Status", "done failed")
Level = enum.IntEnum("Level", "low high")
Access = enum.Flag("Access", "read write run")
Attrs = attrs.make_class("Attrs", ["x"])


class Model(pydantic.BaseModel, extra="allow"):
    x: float


@jax.tree_util.register_pytree_node_class
class Tree:
    def __init__(self, x, static):
        self.x, self.static = x, static

    def tree_flatten(self):
        return [self.x], self.static

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*children, static)


@dataclasses.dataclass
class Layer:
    x: object
    activation: object


jax.tree_util.register_dataclass(Layer, ["x"], ["activation"])


def bits(value, **options):
    return {path: identity(leaf) for path, leaf in flatten(value, **options).items()}


def paletted(colour=0, pixel=0, **info):
    image = PIL.Image.new("P", (2, 2), pixel)
    image.putpalette([colour, 0, 0, 9, 9, 9])
    image.info |= info
    return image


def animation(last):
    file, frames = io.BytesIO(), [PIL.Image.new("L", (2, 2), shade) for shade in (0, last)]
    frames[0].save(file, "TIFF", save_all=True, append_images=frames[1:])
    return PIL.Image.open(file)


def with_attributes(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def in_zone(name):
    return NOON.replace(tzinfo=dt.timezone.utc).astimezone(ZoneInfo(name))


# Each means something else for n = 1 than for n = 0, and no tolerance may hide that.
MEANINGS = {
    "coordinates": lambda n: xr.DataArray(X, {"lat": [10, 11 + n]}),
    "dimensions": lambda n: xr.DataArray(np.eye(2), dims=list("yx" if n else "xy")),
    "name": lambda n: xr.DataArray(X, name=n),
    "units": lambda n: xr.DataArray(X, attrs={"units": "mK"[n]}),
    "coordinate units": lambda n: xr.Dataset(coords={"x": ("x", X, {"units": "mK"[n]})}),
    "scalar coordinate": lambda n: xr.Dataset({"t": ("x", X)}, {"level": 500 + n}),
    "prose": lambda n: xr.Dataset({"t": ("x", X)}, attrs={"history": f"step {n}.5\n"}),
    "pandas attrs": lambda n: with_attributes(pd.Series(X), attrs={"unit": "mK"[n]}),
    "pandas attribute": lambda n: with_attributes(pd.DataFrame({"a": X}), crs="ab"[n]),
    "arrow metadata": lambda n: pa.table({"a": X}, metadata={"unit": "mK"[n]}),
    "arrow's pandas attrs": lambda n: pa.table(
        with_attributes(pd.DataFrame({"a": X}), attrs={"unit": "mK"[n]})
    ),
    "arrow's pandas index": lambda n: pa.table(pd.DataFrame({"a": X}, pd.RangeIndex(n, n + 2))),
    "arrow field": lambda n: pa.table(
        [[{"b": 1}]], pa.schema({"a": pa.struct([pa.field("b", "i8", metadata={"u": "mK"[n]})])})
    ),
    "astropy meta": lambda n: astropy.table.Table({"a": X}, meta={"frame": "ab"[n]}),
    "astropy column meta": lambda n: astropy.table.Table(
        [astropy.table.Column(X, meta={"a": "ab"[n]})]
    ),
    "variable": lambda n: xr.Variable("xy"[n], X),
    "stacked": lambda n: xr.DataArray(np.eye(2), {"x": [1, 2 + n], "y": X}).stack(z=("x", "y")),
    "bins": lambda n: xr.DataArray(X, {"x": pd.interval_range(n, periods=2)}),
    "calendar": lambda n: xr.DataArray(
        [1.0], {"t": [cftime.datetime(2000, 1, 1, calendar=("noleap", "360_day")[n])]}
    ),
    "zoned coordinate": lambda n: xr.DataArray([1.0], {"t": pd.Index([in_zone(ZONES[n])])}),
    "tree": lambda n: xr.DataTree.from_dict({"a/b": xr.Dataset(coords={"x": [1, 2 + n]})}),
    "wrapped quantity": lambda n: xr.DataArray(pint.Quantity(X, "ms"[n])),
    "astropy": lambda n: X * (u.m, u.km)[n],
    "astropy scalars": lambda n: [1 * u.m, 2 * (u.m, u.km)[n]],
    "astropy gaps": lambda n: [1 * (u.m, u.km)[n], None] * 10,
    "astropy mask": lambda n: Masked(X * u.m, [n, 0]),
    "astropy column": lambda n: astropy.table.MaskedColumn(X, unit="ms"[n]),
    "astropy table unit": lambda n: astropy.table.Table({"a": X * (u.m, u.km)[n]}),
    "astropy table order": lambda n: astropy.table.QTable([X, X], names=list(("ab", "ba")[n])),
    "astropy table mask": lambda n: astropy.table.Table({"a": np.ma.array(X, mask=[n, 0])}),
    "astropy row": lambda n: astropy.table.Table({"a": X * (u.m, u.km)[n]})[1],
    "astropy time": lambda n: astropy.time.Time("2020-01-01", scale=("tt", "tai")[n]),
    "pint": lambda n: pint.Quantity(X, ("m/s", "m/s**2")[n]),
    "pint scalars": lambda n: [pint.Quantity(np.float64(1), ("degC", "K")[n])] * 2,
    "pint unit": lambda n: pint.Unit(("degC", "K")[n]),
    "polars order": lambda n: pl.DataFrame(dict.fromkeys(("ab", "ba")[n], X)),
    "polars name": lambda n: pl.Series("ab"[n], X),
    "polars null": lambda n: pl.Series([1.0, (None, np.nan)[n]]),
    "polars zone": lambda n: pl.Series([NOON]).dt.convert_time_zone(ZONES[n]),
    "polars enum": lambda n: pl.Series(["a"], dtype=pl.Enum(["a", "bz"[n]])),
    "polars category": lambda n: pl.Series(["ab"[n], None], dtype=pl.Categorical),
    "polars lists": lambda n: pl.Series([[1.0], [], None] if n else [[], [1.0], None]),
    "polars array": lambda n: pl.Series(np.ones((2, 3) if n else (3, 2))),
    "polars struct": lambda n: pl.Series([{"ab"[n]: 1.0}, None]),
    "polars decimal": lambda n: pl.Series([Decimal(n) / 10, None]),
    "polars time": lambda n: pl.Series([dt.time(1, 0, 0, n), None]),
    "polars bytes": lambda n: pl.Series([bytes([n]), None]),
    "polars 128 bits": lambda n: pl.Series([2**100 + n], dtype=pl.Int128),
    "arrow order": lambda n: pa.record_batch(dict.fromkeys(("ab", "ba")[n], X)),
    "arrow twin columns": lambda n: pa.table([["ab"[n]], ["c"]], ["x", "x"]),
    "arrow null": lambda n: pa.chunked_array([[1.0], [(None, 0.0)[n]]]),
    "arrow bool": lambda n: pa.array([True, None, bool(n)]),
    "arrow zone": lambda n: pa.array([0, None], pa.timestamp("s", ZONES[n])),
    "arrow dictionary": lambda n: pa.DictionaryArray.from_arrays([n, None], ["a", "b"]),
    "arrow ordered": lambda n: pa.DictionaryArray.from_arrays([0], ["a"], ordered=bool(n)),
    "arrow lists": lambda n: pa.array([[1.0], [], None] if n else [[], [1.0], None]),
    "arrow slice": lambda n: pa.array([["a"], ["b"]]).slice(n, 1),
    "arrow struct": lambda n: pa.array([{"ab"[n]: 1.0}, None]),
    "arrow map": lambda n: pa.array([[("ab"[n], 1.0)]], pa.map_(pa.string(), pa.float64())),
    "arrow tensor": lambda n: pa.FixedShapeTensorArray.from_numpy_ndarray(
        np.ones((1, 2, 3) if n else (1, 3, 2))
    ),
    "arrow time": lambda n: pa.array([n], pa.time64("ns")),
    "arrow scalar": lambda n: pa.scalar(Decimal(n)),
    "mode": lambda n: PIL.Image.new(("RGB", "HSV")[n], (2, 2), (1, 2, 3)),
    "palette": lambda n: paletted(colour=n),
    "palette index": lambda n: paletted(pixel=n),
    "transparency": lambda n: paletted(transparency=n),
    "categories": lambda n: pd.Categorical(["a"], ["a", "bz"[n]]),
    "ordered": lambda n: pd.Series(pd.Categorical(["a"], ordered=bool(n))),
    "pandas missing": lambda n: pd.array([1, (None, 0)[n]], "Int64"),
    "pandas strings": lambda n: pd.array(["a", (None, "")[n]]),
    "pandas zone": lambda n: pd.array([in_zone(ZONES[n])]),
    "timestamp": lambda n: pd.Timestamp(0, tz=ZONES[n]),
    "nanosecond": lambda n: [pd.Timestamp(n), NOON],
    "period": lambda n: pd.Period("2020-01", "MD"[n]),
    "interval": lambda n: pd.Interval(0, 1, ("left", "right")[n]),
    "not available": lambda n: [1, (pd.NA, 0)[n]],
    "aware": lambda n: in_zone("UTC") if n else NOON,
    "zones": lambda n: [in_zone("UTC"), in_zone(ZONES[n])],
    "time of day": lambda n: dt.time(1, tzinfo=ZoneInfo(ZONES[n])),
    "long duration": lambda n: (
        dt.timedelta(days=999_999_999) - n * dt.timedelta(microseconds=2**64)
    ),
    "enum": lambda n: Status(1 + n),
    "int enums": lambda n: [Level(1 + n)] * 20,
    "flag": lambda n: Access.read | (Access.write, Access.run)[n],
    "decimal": lambda n: Decimal("0.1") + n * Decimal("1e-25"),
    "decimal or text": lambda n: (Decimal("0.1"), "0.1")[n],
    "fraction": lambda n: Fraction(10**5000 + n, 3),
    "set": lambda n: {"a", "bc"[n]},
    "set of numbers": lambda n: frozenset({1000, 2000 + n}),
    "set of pairs": lambda n: {("a", "bc"[n]), ("d", None), Status.done},
    "extra field": lambda n: Model(x=1.0, note="ab"[n]),
    "key": lambda n: jax.random.key(n),
    "generator": lambda n: jax.random.key(0, impl=("rbg", "unsafe_rbg")[n]),
    "static data": lambda n: Tree(X, {"size": 1000 + n}),
    "static function": lambda n: Layer(X, (jnp.tanh, jnp.sin)[n]),
}
# Each holds the numbers that it is given, which keep their tolerance.
NUMBERS = {
    "data array": lambda x: xr.DataArray(x, {"lat": X}),
    "dataset": lambda x: xr.Dataset({"t": ("lat", x), "big": ("lat", X * 1e30)}),
    "astropy": lambda x: x * u.m,
    "astropy scalars": lambda x: list(x * u.m),
    "astropy masked": lambda x: Masked(x * u.m, [1, 0]),
    "astropy table": lambda x: astropy.table.QTable({"a": x * u.m, "big": X * 1e30}),
    "pint": lambda x: pint.Quantity(x, "m"),
    "polars": lambda x: pl.DataFrame({"t": [NOON] * 2, "v": x, "big": X * 1e30}),
    "polars nested": lambda x: pl.Series([{"a": list(x)}, None]),
    "arrow": lambda x: pa.table({"id": [2**60] * 2, "v": x}),
    "arrow nested": lambda x: pa.array([{"a": list(x)}, None]),
    "pandas array": lambda x: pd.array(x, "Float64"),
    "pandas wrapper": lambda x: pd.Series(x).array,
    "set": lambda x: set(x.tolist()),
    "namespace": lambda x: SimpleNamespace(x=x),
    "arguments": lambda x: argparse.Namespace(x=x),
    "attrs": Attrs,
    "pydantic": lambda x: Model(x=x[0]),
    "pytree": lambda x: Tree(x, None),
    "dataclass pytree": lambda x: Layer(x, jnp.tanh),
}


@pytest.mark.parametrize("kind", MEANINGS)
def test_a_change_of_meaning_fails_under_any_tolerance(kind):
    make = MEANINGS[kind]
    assert bits(make(0)) == bits(make(0))
    assert failures(make(1), make(0), rule={"atol": 1e30})
    assert not flatten_ignoring(make(0)).remarks


@pytest.mark.parametrize("kind", NUMBERS)
def test_the_numbers_keep_their_own_tolerance(kind):
    make = NUMBERS[kind]
    assert bits(make(X + 1e-13)) != bits(make(X))
    assert not failures(make(X + 1e-13), make(X))
    assert failures(make(X + 1e-9), make(X))


@pytest.mark.parametrize("make", [pa.array, pl.Series])
def test_a_large_integer_beside_a_null_keeps_its_last_digit(make):
    assert failures(make([2**60 + 1, None]), make([2**60, None]))


def test_pixels_take_a_tolerance_and_every_frame_counts():
    assert not failures(animation(8), animation(9), rule={"atol": 1})
    image = animation(8)
    assert failures(image, animation(9))
    assert image.tell() == 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            pa.table({"a": [1, None], "s": ["x", None]}),
            pl.DataFrame({"a": [1, None], "s": ["x", None]}),
        ),
        (pa.chunked_array([[1], [2]]), pa.array([1, 2])),
        (pint.Quantity(X, "m*s"), pint.Quantity(X, "s*m")),
        (list(X * u.m), X * u.m),
        ([in_zone("UTC")], pd.array([in_zone("UTC")])),
        (pd.Timestamp(NOON, tz="dateutil/Asia/Tokyo"), pd.Timestamp(NOON, tz="Asia/Tokyo")),
        (pd.Timestamp(NOON).as_unit("ns"), NOON),
        ([pd.Timestamp(NOON).as_unit("s"), NOON], [NOON, NOON]),
        (pd.Timedelta(1, "s").as_unit("ns"), dt.timedelta(seconds=1)),
        (pd.Series(1.0, pd.Index([NOON]).as_unit("ns")), pd.Series(1.0, pd.Index([NOON]))),
        (np.array(["2020-02", "NaT"], "M8[M]"), np.array(["2020-02-01", "NaT"], ">M8[ns]")),
        (np.array([3], "m8[10s]"), np.array([30], "m8[s]")),
        (np.datetime64("NaT", "ns"), np.datetime64("NaT", "D")),
        (np.timedelta64(1, "Y"), np.timedelta64(12, "M")),
        (Attrs(X), {"x": X}),
    ],
)
def test_same_value(first, second):
    assert bits(first) == bits(second)


TICKS = {"D": 86400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


@given(
    st.lists(st.integers(1 - 2**63, 2**63 - 1), min_size=1, max_size=3), st.sampled_from([*TICKS])
)
def test_instants_are_stored_exactly_and_alike_in_every_unit_that_holds_them(ticks, unit):
    nanoseconds = [tick * TICKS[unit] for tick in ticks]
    leaf = flatten(np.array(ticks).view(f"M8[{unit}]"))[""]
    lengths = TICKS | {"m": 60 * 10**9, "h": 3600 * 10**9}
    length = lengths[np.datetime_data(leaf.array.dtype)[0]]
    assert [tick * length for tick in leaf.array.view("i8").tolist()] == nanoseconds
    for other, length in TICKS.items():
        if all(x % length == 0 and abs(x // length) < 2**63 for x in nanoseconds):
            same = np.array([x // length for x in nanoseconds]).view(f"M8[{other}]")
            assert bits(same) == {"": identity(leaf)}


def test_times_that_no_one_unit_holds_stay_apart():
    leaves = flatten([np.datetime64(1, "ns"), np.datetime64("9000-01-01")])
    assert [str(leaf.array)[:10] for leaf in leaves.values()] == ["1970-01-01", "9000-01-01"]


def test_a_set_is_stored_alike_in_any_order():
    members = [(1, "a"), 2.5, np.nan, "b", frozenset({3, 4})]
    stored = [bits(dict.fromkeys(order).keys()) for order in itertools.permutations(members)]
    assert all(each == stored[0] for each in stored)


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: pl.DataFrame({"t": [NOON, None] * rows, "s": ["a", None] * rows}),
        lambda rows: pa.table({"l": [[1], None] * rows, "d": [Decimal(1), None] * rows}),
        lambda rows: [Status.done, None] * rows,
        lambda rows: [in_zone("UTC"), None] * rows,
        lambda rows: [1 * u.m] * rows,
        lambda rows: set(range(rows)),
    ],
)
def test_more_rows_make_no_more_arrays(make):
    assert flatten(make(200)).keys() == flatten(make(20)).keys()


class Wrapper:
    shape = ()

    def __array__(self, dtype=None, copy=None):
        return np.array(0.5)


class Exporter:
    __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_arrays_that_are_only_numbers_give_one_array_each(tmp_path):
    mapped = np.memmap(tmp_path / "file", mode="w+", shape=2)
    arrays = [np.matrix(X), mapped, np.float32(1), torch.nn.Parameter(torch.ones(1)), jnp.ones(1)]
    arrays += [Wrapper(), Exporter(), [Wrapper()] * 2, [np.array(1.0)] * 2, [jnp.ones(())] * 2]
    flat = flatten_ignoring(arrays)
    assert list(flat.leaves) == [f"[{index}]" for index in range(len(arrays))]
    assert not flat.remarks


def test_a_compiled_type_that_gives_only_its_numbers_is_named():
    class Compiled(itertools.count, Wrapper):
        pass

    [remark] = flatten_ignoring(Compiled()).remarks
    assert "only the numbers of" in remark and "Compiled" in remark


class Box:
    def __init__(self, x):
        self.x = x


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(converters, "_registered", {})
    yield register_type
    converters.find.cache_clear()


def test_a_registered_type_is_the_nest_that_stands_for_it(register):
    register(Box, lambda box: {"y": box.x})
    assert bits([Box(Box(X))]) == bits([{"y": {"y": X}}])


def test_the_nearest_registered_base_wins(register):
    small = type("Small", (Box,), {})
    register(small, lambda box: -box.x)
    register(Box, lambda box: box.x)
    register(collections.abc.Iterator, list)
    assert bits([type("Tiny", (small,), {})(1), Box(2)]) == bits([-1, 2])
    assert bits(iter([1, 2])) == bits([1, 2])


def test_registering_replaces_a_built_in_conversion_but_not_format_1(register):
    register(Decimal, float)
    register(Wrapper, lambda _: "wrapped")
    assert bits([Decimal("0.5")] * 2) == bits([0.5, 0.5])
    assert bits(Wrapper()) == bits("wrapped")
    assert bits([Wrapper()] * 2) == bits(["wrapped"] * 2)
    assert flatten_as(1, [Wrapper()] * 2).leaves[""].array.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda box: None, "returned None"),
        (lambda box: box, "returned the same type"),
        (lambda box: [box], "contains itself"),
        (lambda box: [Box(1)], "nested more than"),
    ],
)
def test_a_registered_function_must_return_a_nest(register, function, words):
    register(Box, function)
    with pytest.raises((TypeError, ValueError), match=words):
        flatten(Box(1))


@pytest.mark.parametrize(
    ("cls", "function", "words"),
    [(Box(1), vars, "a class first"), (Box, {}, "a function"), (dict, list, "dict can't be")],
)
def test_bad_registrations(register, cls, function, words):
    with pytest.raises((TypeError, ValueError), match=words):
        register(cls, function)


def test_a_trace_shares_the_table_and_keeps_format_1(register, monkeypatch):
    monkeypatch.setattr(current, "running", None)  # so that any golden may ask for it

    class Boxing(torch.nn.Module):
        def forward(self, x):
            return x + 1, Box(x * 2), SimpleNamespace(y=x * 3, note=object())

    register(Box, vars)
    layer = Boxing()
    with trace(layer, gradients=True) as points:
        first, box, _ = layer(torch.ones(1, requires_grad=True))
        (first + box.x).backward()
        points.add("length", X * u.m)
    old = {"['(output)'][0]", "['(output)[0].grad']"}
    new = {"['(output)'][1]['x']", "['(output)'][2]['y']", "[\"(output)[1]['x'].grad\"]"}
    assert flatten_as(1, points).leaves.keys() == old | {"['length']"}
    assert flatten(points).keys() == old | new | {"['length']['data']", "['length']['unit']"}


def test_a_trace_holds_one_copy_for_both_formats(monkeypatch):
    monkeypatch.setattr(current, "running", None)
    with trace() as points:
        points.add("x", {"a": X, "b": torch.ones(2)})
    older = flatten_as(1, points).leaves
    assert all(leaf.array is older[path].array for path, leaf in flatten(points).items())


@given(
    st.decimals()
    | st.fractions()
    | st.dates()
    | st.timedeltas()
    | st.just(NOON)
    | st.just(dt.time(1))
)
def test_drawn_inputs_are_rebuilt(value):
    layout, leaves = take_apart({"x": [value, np.array([1], "M8[s]")]})
    rebuilt = rebuild(json.loads(json.dumps(layout)), leaves)["x"]
    assert repr(rebuilt) == repr([value, np.array([1], "M8[s]")])


@pytest.mark.parametrize("value", [X * u.m, in_zone("UTC"), Status.done])
def test_an_input_that_would_lose_its_meaning_is_refused(value):
    with pytest.raises(TypeError, match="build the object in the test"):
        take_apart({"x": value})


def test_the_table_imports_no_library():
    code = (
        "import sys, types, pytest_numgold.values.walk as w;"
        "w.flatten(types.SimpleNamespace(x={1}));"
        "print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    libraries = "torch jax scipy pandas xarray astropy pint polars pyarrow PIL attr pydantic"
    assert not {*libraries.split(), "transformers", "cftime"} & set(loaded.stdout.split())


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no gloo")
def test_a_distributed_tensor_is_its_own_part_with_its_placement():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh, values = init_device_mesh("cpu", (1,)), torch.arange(6.0)
        sharded, whole = (distribute_tensor(values, mesh, [x]) for x in (Shard(0), Replicate()))
        assert flatten(sharded)["['data']"].array.tolist() == values.tolist()
        assert [x.path for x in failures(sharded, whole)] == ["['placements']"]
    finally:
        torch.distributed.destroy_process_group()
