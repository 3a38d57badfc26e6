"""The recorder's short cuts give what reading each value in full does."""

import datetime as dt
import struct

import numpy as np
import pandas as pd
import pytest

from pytest_numgold.capture.listings import PICKLED, Listings, is_literal
from pytest_numgold.capture.recorder import Recorder, whole_listing
from pytest_numgold.store.files import Staging


@pytest.fixture
def listings(tmp_path):
    return Listings(Staging(tmp_path))


def recorded(listings, value, **options):
    """Return the parts of a value as they are stored, and as they are read back."""
    recorder = Recorder(listings, **options)
    recorder.add("x", value)
    name = listings.put_listing(recorder.finish(), recorder.pickles)
    return listings.listing(name)["x"], whole_listing(listings, name)["x"]


NUMBERS = [0.0, -0.0, 0, 1, 1.0, np.float32(1), 5e-324, np.inf, -(2**63), np.array(2.5, ">f8")]


def test_a_single_number_is_its_own_digest(listings):
    digests = [recorded(listings, number)[0][""] for number in NUMBERS]
    assert all(map(is_literal, digests)) and len(set(digests)) == len(NUMBERS)
    for number, digest in zip(NUMBERS, digests, strict=True):
        array, original = listings.array(digest), np.asarray(number)
        assert (array.dtype.name, repr(array.item())) == (
            original.dtype.name,
            repr(original.item()),
        )


def test_one_number_has_one_digest_however_it_is_held(listings):
    [other_nan] = struct.unpack("<d", struct.pack("<Q", 0xFFF8000000000001))
    for alike in ([2.5, np.float64(2.5), np.array(2.5, ">f8")], [np.nan, other_nan]):
        assert len({recorded(listings, number)[0][""] for number in alike}) == 1


def test_two_keys_with_one_name_hide_no_number(listings):
    recorder = Recorder(listings)
    recorder.add_result("x", {float("nan"): 1.5, float("nan"): 2.5})
    assert recorder.unreadable == {"float": 1}


HOURS = pd.date_range("2020-01-01", periods=3, freq="h", tz="Europe/Oslo")
TABLES = {
    "a series in time": pd.Series([1.0, -0.0, np.nan], HOURS, name="power"),
    "mixed columns": pd.DataFrame({"a": [1.0, 2.0], "b": [1, 2], "c": [True, False]}),
    "gaps": pd.Series([1, None], dtype="Int64"),
    "categories": pd.Series(pd.Categorical(["low", "high"], ordered=True)),
    "levels": pd.DataFrame({"a": [1.0, 2.0]}, pd.MultiIndex.from_tuples([(1, "x"), (2, "y")])),
    "a transposed view": pd.DataFrame(np.arange(6.0).reshape(2, 3)).T,
    "dates as labels": pd.Series([1.0], [dt.date(2020, 1, 1)]),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_pickled_table_is_read_later_as_it_would_have_been_at_once(listings, table):
    stored, later = recorded(listings, table)
    at_once, _ = recorded(listings, table, keep_arrays=True)
    assert list(stored) == [PICKLED] and later == at_once
    assert all(listings.array(digest) is not None for digest in later.values())


class Label:
    def __reduce__(self):
        raise SystemExit("the project's code ran")


def with_attribute(table):
    table.rate = 1.5
    return table


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_attribute(pd.DataFrame({"a": [1.0]})),
        lambda: pd.Series([1.0], [Label()]),
        lambda: pd.Series([1.0, 2.0], [Label, with_attribute]),
        lambda: pd.Series([Label(), 1.0]),
        lambda: pd.Series(np.zeros(5000)),
        lambda: pd.Series(np.arange(50_000), dtype="category")[:2],
    ],
    ids=[
        "a user's attribute",
        "a label of the project's",
        "its names",
        "objects",
        "a large one",
        "a slice",
    ],
)
def test_what_a_pickle_would_not_hold_is_read_at_once(listings, make):
    stored, _ = recorded(listings, make())
    assert stored and PICKLED not in stored


def test_what_is_left_out_of_a_table_is_noted(listings):
    recorder = Recorder(listings)
    recorder.add_result("labels", pd.Series([1.0], [frozenset({(1, 2), 3})]))
    recorder.add_result("wide", pd.DataFrame(np.zeros((1, 300))))
    assert recorder.unreadable == {"frozenset": 1} and not recorder.pickles


def test_a_rerun_pickles_only_what_the_session_did(listings):
    table = pd.DataFrame({"a": [1.0, 2.0]})
    stored, read = recorded(listings, table)
    assert recorded(listings, table, original={"x": stored}) == (stored, read)
    assert recorded(listings, table, original={}) == (read, read)
    table.loc[1, "a"] = 3
    changed, _ = recorded(listings, table, original={"x": stored})
    assert PICKLED not in changed and changed.keys() == read.keys() and changed != read
