"""What a review captures, and what it leaves alone."""

import sys
import unittest
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy.optimize import brentq

from pytest_numgold.capture import sources, watcher
from pytest_numgold.capture.listings import Listings
from pytest_numgold.capture.parts import named_like, new_attributes, unpaired
from pytest_numgold.capture.passive import MOST_PARTS, read_passively
from pytest_numgold.capture.sources import Side
from pytest_numgold.noise.verdict import by_names
from pytest_numgold.store.files import Staging

PROJECT = """
def inner(x): return x - 1.5
def outer(x): return inner(x)
def same(x): return x
def fail(): raise ValueError
class Fit:
    def __init__(self): self.weights, self._cache = [1.5], 2
"""
exec(compile(PROJECT, "project.py", "exec"), project := {"__name__": "project"})


@pytest.fixture(params=[None, lambda *event: None], ids=["alone", "beside a tracer"])
def watch(tmp_path, request):
    def side_of(file):
        return {__file__: Side.TESTS, "project.py": Side.PROJECT}.get(file, Side.OTHER)

    outer = sys.gettrace()
    sys.settrace(request.param)
    yield watcher.Watcher(__file__, side_of, Listings(Staging(tmp_path)))
    assert sys.gettrace() is request.param
    sys.settrace(outer)


def called(watch):
    return [name.partition("(")[0] for name in watch.listing]


def test_only_what_returns_to_the_test_is_captured(watch):
    with watch.watching():
        project["outer"](1.0)
        with pytest.raises(ValueError):
            project["fail"]()
        project["Fit"]()
        brentq(project["inner"], 0, 5)
    assert called(watch) == ["outer", "Fit", "inner"]
    assert list(list(watch.listing.values())[1]) == [".weights[0]"]


def test_a_dataclass_is_captured_once_it_is_complete(watch, monkeypatch):
    monkeypatch.setitem(sys.modules, "project", module := ModuleType("project"))
    source = "@dataclass\nclass Box:\n  x: float\n  def __post_init__(self): self.area = self.x**2"
    vars(module).update(__file__="project.py", dataclass=dataclass)
    exec(compile(source, "project.py", "exec"), vars(module))
    with watch.watching():
        module.Box(1.5)
    assert [list(parts) for parts in watch.listing.values()] == [[".area", ".x"]]


def test_the_actual_argument_of_each_librarys_assertion(watch):
    x = np.arange(3.0)
    with watch.watching():
        np.testing.assert_allclose(x, x)
        torch.testing.assert_close(torch.tensor(x), torch.tensor(x))
        pd.testing.assert_series_equal(pd.Series(x), pd.Series(x))
        xr.testing.assert_identical(xr.DataArray(x), xr.DataArray(x))
        unittest.TestCase().assertAlmostEqual(1.5, 1.5)
        assert x == pytest.approx(x)
    names = "assert_allclose assert_close assert_series_equal assert_identical assertAlmostEqual"
    assert called(watch) == [*names.split(), "approx"]


def test_past_the_limit_of_a_line_it_says_so_and_goes_on(watch, monkeypatch):
    monkeypatch.setattr(watcher, "MOST_FOR_A_LINE", 3)
    with watch.watching():
        for x in range(10):
            project["same"](x)
        project["outer"](1.0)
    assert called(watch) == ["same"] * 3 + ["outer"]
    assert next(iter(watch.left_out)).endswith("after the first 3")


def test_nothing_is_consumed_computed_or_frozen():
    class Lazy:
        @property
        def values(self):
            pytest.fail("computed")

        def __array__(self, *arguments, **options):
            pytest.fail("computed")

    items, tensor = iter([1.0, 2.0]), torch.ones(2, requires_grad=True) * 2
    reading = read_passively({"items": items, "lazy": Lazy(), "tensor": tensor})
    assert list(reading.leaves) == ["['tensor']"] and len(reading.unreadable) == 2
    assert list(items) == [1.0, 2.0] and tensor.requires_grad
    read_passively(buffer := torch.ones(2))
    assert buffer.resize_(1000).shape == (1000,)


def test_a_cyclic_or_huge_value_is_read_in_part():
    cyclic = {"x": 1.5}
    cyclic["self"] = cyclic
    assert list(read_passively(cyclic).leaves) == ["['x']"]
    assert read_passively(dict.fromkeys(range(2 * MOST_PARTS), 1.5)).is_cut


def test_calls_are_not_paired_once_their_numbers_may_have_shifted():
    new, old = ["f", "f, call 2", "f, call 3", "g"], ["f", "f, call 2", "g"]
    assert unpaired(new, old, has_failed=False) == {"f, call 3"}
    assert unpaired(new, old, has_failed=True) == {"f, call 3", "g"}
    assert unpaired(["g", "f", "f, call 2"], ["f"], has_failed=False) == {"g", "f", "f, call 2"}


@pytest.mark.parametrize(
    ("own", "original", "paired"),
    [
        (["g() at line 1", "f() at line 1"], ["f() at line 1", "f() at line 1, call 2"], True),
        (["g() at line 1", "f() at line 1"], ["f() at line 1", "g() at line 1"], False),
        (["g() at line 1"], ["f() at line 2"], False),
        (["g() at line 1"], ["f() at line 1", "h() at line 1"], False),
        (["the golden 'a'"], ["the golden 'b'"], False),
    ],
)
def test_a_call_under_another_name_is_paired_by_its_place(own, original, paired):
    renamed = named_like({x: {"": x} for x in own}, {x: {} for x in original})
    assert renamed == {x: {"": y} for x, y in zip(original if paired else own, own, strict=True)}


def test_the_parts_that_are_left_out():
    assert new_attributes({".a": "1"}, {".a": "1", ".b[0]": "2"}) == {".b[0]"}
    assert not new_attributes({".a[0]": "1"}, {".a[0]": "1", ".a[1]": "2", "['k']": "3"})


@pytest.mark.parametrize(
    ("file", "is_test"),
    [
        ("pkg/a.py", False),
        ("pkg/tests/data.csv", True),
        ("conftest.py", True),
        ("check_a.py", True),
        ("check_mesh.py", False),
        ("t_test.py", False),
    ],
)
def test_which_files_are_tests(tmp_path, file, is_test):
    (root := tmp_path / "tests" / "project").mkdir(parents=True)
    (root / "check_a.py").write_text("def test_a(): pass")
    (root / "check_mesh.py").write_text("def check_mesh(): pass")
    assert (root / file in sources.TestFiles(root, ["check_*.py"])) is is_test


@pytest.mark.parametrize(
    ("new", "is_renamed"),
    [
        ({"['c']": 1.5, "['b']": 2.5}, True),
        ({"['a']": 1.5}, True),
        ({"[0]": 1.5, "[1]": 2.5}, True),
        ({"": [1.5, 2.5]}, True),
        ({"": [1.5, 3.5]}, False),
        ({"['a']": 2.5, "['b']": 1.5}, False),
        ({"['c']": 3.5, "['b']": 2.5}, False),
        ({"['a']": 1.5, "['b']": 2.5, "['c'][0]": 1.5}, False),
    ],
)
def test_other_keys_with_the_same_numbers_are_no_change_of_mathematics(new, is_renamed):
    sides = (
        {k: np.array(x) for k, x in side.items()} for side in ({"['a']": 1.5, "['b']": 2.5}, new)
    )
    assert bool(by_names(*sides)) is is_renamed
