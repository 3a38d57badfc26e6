"""What counts as a weaker check between two versions of a golden."""

import numpy as np
import pytest
from msgspec.structs import replace

from one_golden import OneGolden
from pytest_numgold import up_to
from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.values import Comparison
from pytest_numgold.record.changes import describe_change
from pytest_numgold.record.weakening import Version, weakenings
from pytest_numgold.report.changes import change_lines
from pytest_numgold.store.folder import Golden

X = np.linspace(1, 2, 8)
VALUE = {"a": X, "b": X + 1}


@pytest.fixture
def change(tmp_path):
    def change(before=(), after=(), value=VALUE, old_value=VALUE, machine="a"):
        golden = OneGolden(tmp_path)
        old = golden.record("REGEN", old_value, "a", **dict(before)).entry
        new = golden.record("REGEN", value, machine, **dict(after)).entry
        sides = (Golden(entry, golden.folder, "a/test.json") for entry in (old, new))
        return describe_change("test", "x", *sides, Comparison(new.rules))

    return change


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"value": {"a": X}}, "no longer checks x['b']"),
        ({"after": {"ignore": "b"}}, "no longer checks x['b']"),
        ({"after": {"bitwise": False}}, "no longer checked bitwise"),
        ({"after": {"bitwise": False}, "machine": "b"}, "no longer checked bitwise"),
        ({"after": {"tol": 1e-3}}, "x['a'], x['b'] was default tol=1e-11, and is now tol=0.001"),
        ({"after": {"floor": 100}}, "floor=100"),
        ({"before": {"rtol": 1e-6}, "after": {"atol": 1e-9}}, "allowed an error of 0,"),
        ({"after": {"compare": {"b": up_to.sign()}}}, "x['b'] may now differ under the rule"),
        ({"before": {"tol": 1e-9}, "after": {"tol": {"a": 1e-12, "b": 0.1}}}, "of x['b'] was"),
        ({"after": {"tol": 1e-3}, "value": {"a": X + 2**-50, "b": X + 1}}, "is now tol=0.001"),
    ],
)
def test_a_weaker_check_is_a_change_of_its_own(change, arguments, words):
    found = change(**arguments)
    assert found.action == "weakened" and words in found.weakenings[0]
    if "no longer checks" in words:
        assert found.notes == []


@pytest.mark.parametrize(
    ("arguments", "action"),
    [
        ({}, "unchanged"),
        ({"machine": "b"}, "environments only"),
        ({"after": {"tol": 1e-13}}, "tolerance only"),
        ({"before": {"bitwise": False}}, "environments only"),
        ({"value": {"a": X * 1000, "b": X + 1}}, "moved beyond tolerance"),
        ({"old_value": {"a": X}}, "moved beyond tolerance"),
    ],
)
def test_these_weaken_nothing(change, arguments, action):
    found = change(**arguments)
    assert (found.action, found.weakenings) == (action, [])


def test_a_weakening_is_counted_and_listed_before_rounding(change):
    rounded = change(value={"a": X + 2**-50, "b": X + 1})
    both = change(value={"a": X + 1})
    totals, *lines = change_lines([rounded, change(value={"a": X}), both], all_of_them=False)
    assert totals == (
        "1 moved beyond tolerance, 1 weakened, 1 moved within tolerance; "
        "1 of those that moved also weakened"
    )
    assert lines[1] == "    weaker: it no longer checks x['b']"
    heads = [line.split(":")[0].strip() for line in lines if "test  x" in line]
    assert heads == ["moved beyond tolerance", "weakened", "moved within tolerance"]


@pytest.mark.parametrize(("factor", "count"), [(0.5, 0), (1.9, 0), (2.5, 1)])
def test_a_new_measurement_is_weaker_only_if_it_is_clearly_wider(tmp_path, factor, count):
    entry = OneGolden(tmp_path).record("REGEN", X, "a").entry

    def version(atol):
        array = replace(entry.arrays[0], tolerance=Allowance("calibration", atol))
        return Version(replace(entry, arrays=[array]), Defaults())

    assert len(list(weakenings("x", version(1e-9), version(factor * 1e-9)))) == count


@pytest.mark.parametrize(("old", "new", "count"), [(1, 1.9, 0), (1, 2.5, 1), (None, 2.5, 0)])
def test_a_tolerance_for_tf32_is_weaker_if_it_was_clearly_narrower(tmp_path, old, new, count):
    entry = OneGolden(tmp_path).record("REGEN", X, "a").entry

    def version(factor):
        tf32 = {"products": Allowance("TF32", factor * 1e-3)} if factor else {}
        return Version(replace(entry, arrays=[replace(entry.arrays[0], tf32=tf32)]), Defaults())

    assert len(list(weakenings("x", version(old), version(new)))) == count


def test_a_sketch_in_place_of_an_array_is_weaker(change):
    large = np.linspace(1, 2, 400_000)
    [text] = change(after={"store": "sketch"}, value=large, old_value=large).weakenings
    assert text == "only a sketch of x is now stored"
