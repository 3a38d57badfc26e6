"""What a review captures, and what it leaves alone."""

import ast
import asyncio
import sys
import unittest
from collections import UserDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType, ModuleType

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from _pytest.assertion.rewrite import rewrite_asserts
from scipy.optimize import brentq

from pytest_numgold.capture import recorder, sources, watcher
from pytest_numgold.capture.listings import Listings
from pytest_numgold.capture.parts import incidental_parts, named_like, unpaired
from pytest_numgold.capture.passive import MOST_PARTS, read_passively
from pytest_numgold.capture.printed import Printed
from pytest_numgold.capture.sources import Side
from pytest_numgold.noise.verdict import by_names
from pytest_numgold.plugin.operands import report_operands
from pytest_numgold.store.files import Staging
from pytest_numgold.values.encoding import digest

PROJECT = """
def inner(x): return x - 1.5
def outer(x): return inner(x)
def same(x): return x
def fail(x): raise ValueError
def fill(x, *rest, out, **named): out[:] = x
async def later(x):
    await asyncio.sleep(0)
    return x
def items(): yield 1.5
class Fit:
    def __init__(self): self.weights, self._cache = [1.5], 2
space = {"inner": inner}
exec(compile("def wrapper(x): return inner(inner(x))", "<wrapper>", "exec"), space)
wrapper = space["wrapper"]
"""
exec(compile(PROJECT, "project.py", "exec"), project := {"__name__": "project", "asyncio": asyncio})


class Watched:
    def __init__(self, folder, **options):
        self.listings = Listings(Staging(folder))
        self.recorder = recorder.Recorder(self.listings, keep_arrays=True)
        sides = {__file__: Side.TESTS, "project.py": Side.PROJECT}
        self.watcher = watcher.Watcher(
            __file__, lambda x: sides.get(x, Side.OTHER), self.recorder, **options
        )
        self.watching = self.watcher.watching

    @property
    def values(self):
        """Return the numbers of each value that has some, by its name without the line."""
        return [
            (
                name.partition(" at ")[0],
                {x: self.listings.array(y).tolist() for x, y in own.items()},
            )
            for name, own in self.recorder.finish().items()
            if own
        ]

    @property
    def names(self):
        return [name for name, _ in self.values]


@pytest.fixture(params=["alone", "without inner calls", "beside a tracer"])
def watch(tmp_path, request):
    outer = sys.gettrace()
    tracer = (lambda *event: None) if request.param == "beside a tracer" else None
    sys.settrace(tracer)
    yield Watched(tmp_path, needs_functions=request.param != "without inner calls")
    assert sys.gettrace() is tracer
    sys.settrace(outer)


def test_only_what_returns_to_the_test_is_captured(watch):
    with watch.watching():
        project["outer"](1.0)
        with pytest.raises(ValueError):
            project["fail"]([1.0])
        project["Fit"]()
        project["wrapper"](1.0)
    expected = [("outer()", {"": -0.5}), ("Fit()", {".weights[0]": 1.5}), ("wrapper()", {"": -2})]
    assert watch.values == expected


def test_of_a_library_that_calls_the_project_the_first_call_and_the_result_count(watch):
    with watch.watching():
        brentq(project["inner"], 0, 5)
    assert watch.values == [("inner()", {"": -1.5}), ("brentq()", {"": 1.5})]


def test_a_coroutine_gives_only_its_result_and_a_generator_its_items(watch):
    with watch.watching():
        asyncio.run(project["later"](2.5))
        list(project["items"]())
    assert watch.values == [("run()", {"": 2.5}), ("an item of items()", {"": 1.5})]
    assert not any(name.startswith("later") for name in watch.recorder.finish())


def test_the_functions_that_an_older_thread_calls_are_noted(tmp_path):
    first, second = Watched(tmp_path), Watched(tmp_path)
    with ThreadPoolExecutor(1) as pool:
        with first.watching():
            pool.submit(int).result()
        with second.watcher.noting():
            pool.submit(project["inner"], 1).result()
    assert ("project.py", 2) in second.watcher.functions - first.watcher.functions


def test_the_arguments_are_read_after_the_call(watch):
    with watch.watching():
        project["fill"](2.0, [1.0], (3, 4), out=np.zeros(2), other={"a": 5}, text="b")
    assert watch.values == [
        ("argument 2 after the call", {"[0]": 1}),
        ("out after the call", {"": [2, 2]}),
        ("other after the call", {"['a']": 5}),
    ]


@pytest.mark.parametrize("outcome", ["passed", "failed"])
def test_the_variables_of_a_test_that_passes_are_read_with_their_gradients(watch, outcome):
    def helper(hidden):
        return hidden

    def test_it():
        x = torch.ones(1, requires_grad=True)
        (x * helper(3.0)).sum().backward()

    with watch.watching("test_it"):
        test_it()
    watch.recorder.add_outcome(outcome)
    listing = watch.recorder.finish()
    assert listing.pop("its outcome") == {"": outcome}
    expected = [("the variable x", {"": [1], ".requires_grad": True, ".grad": [3]})]
    assert watch.values == expected * (outcome == "passed")


def test_a_dataclass_is_captured_once_it_is_complete(watch, monkeypatch):
    monkeypatch.setitem(sys.modules, "project", module := ModuleType("project"))
    source = "@dataclass\nclass Box:\n  x: float\n  def __post_init__(self): self.area = self.x**2"
    vars(module).update(__file__="project.py", dataclass=dataclass)
    exec(compile(source, "project.py", "exec"), vars(module))
    with watch.watching():
        module.Box(1.5)
    assert watch.values == [("Box()", {".area": 2.25, ".x": 1.5})]


def test_both_sides_of_each_librarys_assertion(watch):
    x = np.arange(3.0)
    with watch.watching():
        np.testing.assert_allclose(x, x, 0.1)
        torch.testing.assert_close(torch.tensor(x), torch.tensor(x))
        pd.testing.assert_series_equal(pd.Series(x), pd.Series(x))
        xr.testing.assert_identical(xr.DataArray(x), xr.DataArray(x))
        unittest.TestCase().assertAlmostEqual(1.5, 1.5)
    names = "assert_allclose assert_close assert_series_equal assert_identical assertAlmostEqual"
    assert watch.names == [f"side {n} of {name}()" for name in names.split() for n in (1, 2)]


@pytest.mark.parametrize(
    ("statement", "sides"),
    [
        ("assert abs(-2.5) > 1", [2.5, 1]),
        ("assert 1.5 == pytest.approx(1.6, abs=1)", [1.5, 1.6]),
        ("assert np.allclose(2, next(once), atol=9)", [2, 7]),
        ("assert 0x7F139D156200 == 0x7F139D156200", []),
        ("assert 0 < abs(3) < 4", [0, 3, 3, 4]),
        ("for x in (1, 2):\n if x > 1: assert x or x == 5", []),
        ("try: pass\nfinally: assert not abs(3) == 4", [3, 4]),
    ],
)
def test_both_sides_of_a_plain_assertion_are_seen_and_evaluated_once(watch, statement, sides):
    module = ast.parse(statement)
    rewrite_asserts(module, statement.encode())
    report_operands(module)
    with watch.watching():
        exec(compile(module, __file__, "exec"), {"np": np, "pytest": pytest, "once": iter([7])})
    assert sorted(parts[""] for _, parts in watch.values) == sorted(sides)


@pytest.mark.parametrize("make", [float, np.atleast_1d])
def test_the_late_calls_of_a_line_are_joined_into_one_value(watch, make):
    with watch.watching():
        for x in range(recorder.MOST_ARGUMENTS + 2):
            project["same"](make(x))
    results = [parts for name, parts in watch.values if name == "same()"]
    assert len(results) == recorder.MOST_APART + 1
    assert results[-1] == {"": list(range(recorder.MOST_APART, recorder.MOST_ARGUMENTS + 2))}
    assert len(watch.recorder.left_out) == (make is not float)


def test_a_table_that_changes_in_place_is_read_again(watch):
    series = pd.Series([1.0, 2.0])
    with watch.watching():
        for last in (2.0, 2.0, 3.0):
            series[1] = last
            project["same"](series)
    assert [x["['data']"][1] for name, x in watch.values if name == "same()"] == [2, 2, 3]


def compiled(function, x):
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda f: jax.jit(f)(np.ones(2)),
        lambda f: jax.grad(f)(1.0),
        lambda f: torch.vmap(f)(torch.ones(2)),
        lambda f: torch.fx.symbolic_trace(f),
        lambda f: torch.jit.trace(f, torch.ones(2), check_trace=False),
        pytest.param(lambda f: compiled(f, torch.ones(2)), marks=pytest.mark.thorough),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_nothing_is_read_while_a_graph_is_built(watch, build):
    with watch.watching():
        build(project["outer"])
    assert not watch.values and not watch.recorder.unreadable


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("loss 1.5\nloss -2e-3", {"loss #": [1.5, -0.002]}),
        ("x = [[ 1.  -2.5]\n [nan inf]]\n", {"x = #": [1, -2.5], "#": [np.nan, np.inf]}),
        ("layer2 at 0x7f12 in /tmp/a-3/7.txt, v1.2.3 of information", {}),
    ],
)
def test_the_printed_numbers_go_by_the_words_of_their_line(capsys, text, numbers):
    with (printed := Printed()).listening():
        print(text[:6], end="")
        print(text[6:], end="")
    np.testing.assert_equal({x: list(y) for x, y in printed.numbers.items()}, numbers)
    assert capsys.readouterr().out == text


class Tank:
    def __init__(self, level=1.5, spare=1.5, error=(1.5,)):
        self._level, self._spare, self.error = level, spare, error

    level = property(lambda self: pytest.fail("computed"))


def parts(value):
    return {path: digest(leaf) for path, leaf in read_passively(value).leaves.items()}


def has_moved(old, new):
    old, new = parts(old), parts(new)
    compared = (old.keys() | new.keys()) - incidental_parts(new, old)
    return any(old.get(path) != new.get(path) for path in compared)


@pytest.mark.parametrize(
    "make",
    [
        Decimal,
        Fraction,
        lambda x: 10**30 + x,
        lambda x: deque([x]),
        range,
        lambda x: UserDict(a=x),
        lambda x: MappingProxyType({"a": x}),
        lambda x: torch.nn.Sequential(torch.nn.Dropout(x / 10)),
        lambda x: {"a": x}.values(),
        lambda x: dict.fromkeys(range(2 * MOST_PARTS), 1.0) | {"last": x},
        lambda x: {n + x: 1.0 for n in range(60)},
        lambda x: nx.path_graph([*range(MOST_PARTS), -x]),
        lambda x: nx.Graph([(0, 1, {"weight": x})]),
        lambda x: nx.Graph([(0, x + 1)]),
        lambda x: torch.ones(1, requires_grad=x == 1),
        lambda x: Tank(level=x),
        lambda x: Tank(error=(1.5,) if x == 1 else None),
        lambda x: Tank(error={"a": 1.5} | ({"b": 1.5} if x == 1 else {})),
    ],
)
def test_what_a_test_can_see_counts(make):
    assert has_moved(make(1), make(2)) and not has_moved(make(1), make(1))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Tank(spare=x),
        lambda x: Tank(error=None if x == 1 else (1.5,)),
        lambda x: Tank(error={"a": 1.5} | ({"b": 1.5} if x == 2 else {})),
        lambda x: [1.5, f"text {x}"],
    ],
)
def test_a_private_attribute_an_addition_and_text_do_not_count(make):
    assert parts(make(1)) and not has_moved(make(1), make(2))


def test_a_view_that_a_graph_has_cached_does_not_count():
    graph = nx.path_graph(3)
    assert graph.edges and graph.adj and not has_moved(nx.path_graph(3), graph)


def test_nothing_is_consumed_computed_or_frozen():
    class Lazy:
        @property
        def values(self):
            pytest.fail("computed")

        def __array__(self, *arguments, **options):
            pytest.fail("computed")

    items, tensor = iter([1.0, 2.0]), torch.ones(2, requires_grad=True) * 2
    reading = read_passively({"items": items, "lazy": Lazy(), "tensor": tensor})
    assert next(iter(reading.leaves)) == "['tensor']" and len(reading.unreadable) == 2
    assert list(items) == [1.0, 2.0] and tensor.requires_grad
    read_passively(buffer := torch.ones(2))
    assert buffer.resize_(1000).shape == (1000,)


def test_a_cyclic_or_huge_value_is_read_in_part():
    cyclic = {"x": 1.5}
    cyclic["self"] = cyclic
    assert list(read_passively(cyclic).leaves) == ["['x']"]
    assert read_passively(dict.fromkeys(range(2 * MOST_PARTS), (1.5,))).is_cut


def test_calls_are_not_paired_once_their_numbers_may_have_shifted():
    def calls(*names, results="abcd"):
        return {name: {"": result} for name, result in zip(names, results, strict=False)}

    new, old = calls("f", "f, call 2", "f, call 3", "g"), calls("f", "f, call 2", "g")
    assert unpaired(new, old, has_failed=False) == {"f, call 3"}
    assert unpaired(new, old, has_failed=True) == {"f, call 3", "g"}
    shifted = unpaired(calls("g", "f", "f, call 2"), calls("f"), has_failed=False)
    assert shifted == {"g", "f", "f, call 2"}
    cached = calls("f", "f, call 2", results="ac")
    assert unpaired(cached, new, has_failed=False) == {"f, call 2"}
    assert not unpaired(calls("f", "f, call 2", results="ax"), new, has_failed=False)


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


def test_the_calls_of_a_test_that_stopped_early_are_paired_with_the_first():
    original = {"f() at line 1": {}, "f() at line 1, call 2": {}, "its outcome": {"": "passed"}}
    for outcome, name in (("failed", "f() at line 1"), ("passed", "g() at line 1")):
        assert name in named_like({"g() at line 1": {}, "its outcome": {"": outcome}}, original)


def test_arguments_are_paired_by_their_names_first_and_then_by_their_order():
    own, original = (
        {f"{x} after the call at line 1": {"": x} for x in names}
        for names in (["argument 1", "c", "b"], ["a", "b", "c"])
    )
    renamed = {name[0]: own[""] for name, own in named_like(own, original).items()}
    assert renamed == {"a": "argument 1", "b": "b", "c": "c"}


@pytest.mark.parametrize(
    ("file", "is_test"),
    [
        ("pkg/a.py", False),
        ("pkg/tests/data.csv", True),
        ("pkg/test/welch.py", False),
        ("conftest.py", True),
        ("check_a.py", True),
        ("check_mesh.py", False),
        ("t_test.py", False),
    ],
)
def test_which_files_are_tests(tmp_path, file, is_test):
    (root := tmp_path / "tests" / "project").mkdir(parents=True)
    (root / "pkg/tests").mkdir(parents=True)
    for name in ("check_a.py", "pkg/tests/check_b.py"):
        (root / name).write_text("def test_a(): pass")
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
