import enum

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from pytest_numgold import trace
from pytest_numgold.compare.options import make_options
from pytest_numgold.values.keys import by_specificity, key_of, keys_for, match, require_matches
from pytest_numgold.values.walk import flatten_ignoring


def flatten(value, **given):
    options = make_options(**given)
    flat = flatten_ignoring(value, options.ignore)
    options.require_matches(flat.paths)
    return flat.leaves


X = np.ones(2)
NESTED, FLAT = "['layers'][0]['bias']", "['layers.0.bias']"


@pytest.mark.parametrize("path", [NESTED, FLAT, "['net']" + FLAT + "['data']"])
@pytest.mark.parametrize(
    ("key", "matches"),
    [
        *((key, True) for key in ("bias", "layers", 0, "0", "layers.0", "layers.0.bias", "*")),
        *((key, True) for key in ("layers.*.bias", "b*s", "bia?", "layers.**.bias", "layers[0]")),
        (NESTED, True),
        *((key, False) for key in ("bia", "Bias", "layers.bias", "layers.1", "bias.layers", 1)),
        *((key, False) for key in ("", "layers.*.*.bias", "layers.0.bias.x", "l[a]yers", "[")),
    ],
)
def test_matching(key, matches, path):
    assert (match(key, path) is not None) == matches


def test_a_float_is_one_name():
    assert match("0.5", "[0.5]")
    assert match(5, "[0.5]") is None


def test_no_key_matches_a_single_array():
    with pytest.raises(ValueError, match="single array, which has no keys"):
        require_matches(["*"], [""], "tol")


@given(st.lists(st.text() | st.integers() | st.floats(), min_size=1, max_size=3))
def test_any_name_matches_itself_and_so_does_the_whole_key(names):
    value = X
    for name in reversed(names):
        value = {name: value}
    [path] = flatten(value)
    assert all(match(str(name), path) is not None for name in names)
    assert match(key_of(path), path) is not None


@pytest.mark.parametrize("path", [NESTED, FLAT])
def test_the_most_specific_key_wins(path):
    rising = ["*", "layers", "layers.0", "b*", "bias", "layers.*.bias", "layers.0.bias"]
    for count in range(1, len(rising) + 1):
        keys = ["other", *rising[:count]]
        assert by_specificity(keys, path) == by_specificity(keys[::-1], path) == keys[1:]
    assert by_specificity(["other"], path) == []


@pytest.mark.parametrize(
    "table",
    [pd.DataFrame, pl.DataFrame, lambda x: xr.Dataset({k: ("n", v) for k, v in x.items()})],
)
@pytest.mark.parametrize("key", ["speed [m/s]", "run.speed [m/s]"])
def test_a_column_goes_by_its_name(table, key):
    def paths(**options):
        return flatten({"run": table({"speed [m/s]": X, "mass": X})}, **options).keys()

    assert paths(ignore=[key]) == {path for path in paths() if "speed" not in path} != paths()


def test_ignored_parts_are_not_converted():
    side = enum.Enum("Side", "left")
    value = {"x": X, "log": {object(): 1}, "steps": [{"x": X, "f": len}], side.left: len}
    assert list(flatten(value, ignore=["log", "steps.*.f", side.left])) == [
        "['steps'][0]['x']",
        "['x']",
    ]


def test_an_item_of_a_record_can_be_ignored():
    assert list(flatten((0.5, 12.5), ignore=[1])) == ["[0]"]


def test_one_key_needs_no_list_and_keys_may_overlap():
    value = {"time": 1.0, "t": 2.0}
    assert list(flatten(value, ignore="time")) == list(flatten(value, ignore=["time", "ti*"]))
    assert list(flatten(value, ignore="time")) == ["['t']"]


def test_points_of_a_trace_can_be_ignored():
    with trace() as points:
        points.add("blocks.0.norm", X)
        points.add("blocks.0.mlp", X)
    assert list(flatten(points, ignore=["norm"])) == ["['blocks.0.mlp']"]


@pytest.mark.parametrize(
    ("ignore", "error", "words"),
    [
        (["x", "nfevs"], ValueError, "'nfevs' of ignore matches no part.* are 'fit.nfev', 'x'"),
        (["x", "fit"], ValueError, "leaves nothing"),
        ([None], TypeError, "a string or an index"),
    ],
)
def test_bad_keys(ignore, error, words):
    with pytest.raises(error, match=words):
        flatten({"x": X, "fit": {"nfev": 3}}, ignore=ignore)


def test_of_many_keys_the_nearest_are_listed():
    value = {f"layer{n}.weight": X for n in range(99)} | {"zeta": X}
    with pytest.raises(ValueError, match="Of its 100 keys, the nearest are 'zeta', "):
        flatten(value, ignore=["zetta"])


@pytest.mark.parametrize(
    ("unwanted", "kept", "keys"),
    [
        (["['_t0']", "['log']['at']"], ["['x']", "['log']['loss']"], ["_t0", "log.at"]),
        (["['times'][0]", "['times'][1]"], ["['x']"], ["times"]),
        (["['attrs']['history']"], ["['attrs']['unit']", "['data']"], ["attrs.history"]),
        (["[1]"], ["[0]"], ["1"]),
        (["['a']"], ["['b']['a']"], []),
        (["['data']['x']"], ["['index']"], []),
        (["['a']", "['b']"], [], []),
        ([""], [], []),
    ],
)
def test_the_keys_that_leave_out_some_parts_and_no_others(unwanted, kept, keys):
    assert keys_for(unwanted, [*unwanted, *kept]) == keys
