"""How the search for edits uses the evidence on each definition, which is scripted here."""

import itertools

import numpy as np
import pytest

from fake_runs import BASE, BranchRuns, FakeRuns
from pytest_numgold.moved import Example
from pytest_numgold.moves import find
from pytest_numgold.moves.find import Depth, find_moves
from pytest_numgold.moves.history import Kind
from pytest_numgold.rerun.versions import Mix
from pytest_numgold.runtime.rounding import can_direct_rounding

pytestmark = pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")

OLD = """import numpy as np
X = np.linspace(1, 2, 20)
def a(x):
    return x * 2
def b(x):
    return x * 3
def c(x):
    return x * 5
"""
A, B, C = ("x * 2", "x * 2.1"), ("x * 3", "x * 3.1"), ("x * 5", "5 * x")


@pytest.fixture
def search(project, monkeypatch):
    """Each test comes with the names of its suspects, or None if it wasn't watched."""

    def search(edits, tests, old=OLD):
        new = old
        for before, after in edits:
            new = new.replace(before, after)
        runs = BranchRuns(project, old, new, *tests)
        suspects = list(tests.values())

        class Scripted:
            def __init__(self, runs, base):
                runs.gathered = set()

            def gather(self, tests):
                runs.gathered.update(tests)

            def suspects(self, test):
                if suspects[test] is None:
                    return None
                return [x for x in runs.base.diff.edits if x.definition in suspects[test]]

            def may_bear_on(self, edit, test):
                return f"{edit.definition}(" in list(tests)[test]

        monkeypatch.setattr(find, "Evidence", Scripted)
        runs.found = find_moves(runs, runs.base, range(len(tests)), Depth.CAUSES)
        runs.blames = {
            "".join(sorted({x.definition for x in blame.places})): sorted(
                (value.test, found.verdict.value) for value, found in blame.judgements.items()
            )
            for blame in runs.found.findings.blames
        }
        runs.mixes = {
            ("".join(sorted(x.definition for x in version.edits)), test)
            for version, test, *_ in runs._known
            if isinstance(version, Mix)
        }
        return runs

    return search


def test_a_lone_suspect_is_confirmed_by_one_run(search):
    runs = search([A, B, C], {"a(c(X))": "a", "b(c(X))": "b"})
    assert runs.blames == {"a": [(0, "changed")], "b": [(1, "changed")]}
    assert (runs.mixes, runs.gathered) == ({("a", 0), ("b", 1)}, {0, 1})
    assert not runs.found.findings.unexplained


def test_where_each_test_calls_one_edit_nothing_is_watched(search):
    runs = search([A, B], {"a(X)": None, "b(X)": None})
    assert runs.blames == {"a": [(0, "changed")], "b": [(1, "changed")]}
    assert not runs.gathered
    assert ("a", 1) not in runs.mixes or ("b", 0) not in runs.mixes


@pytest.mark.parametrize("suspects", ["c", "a", "ac", "", None])
def test_suspects_that_do_not_give_the_move_are_not_trusted(search, suspects):
    runs = search([A, B, C], {"a(b(c(X)))": suspects})
    assert runs.blames == {"a": [(0, "changed")], "b": [(0, "changed")]}
    assert not runs.found.findings.unexplained


def test_the_search_stays_among_the_suspects_and_out_of_tests_that_do_not_run_an_edit(search):
    runs = search([A, B, C], {"a(b(c(X)))": "ab", "a(X)": "ac", "b(X) + 1": "bc"})
    changed = [(test, "changed") for test in range(3)]
    assert runs.blames == {"a": changed[:2], "b": changed[::2]}
    assert runs.mixes.isdisjoint({("c", 0), ("a", 2), ("b", 1)})


def test_a_culprit_clears_its_callers_in_other_tests_without_a_search(search):
    runs = search([A, C], {"c(a(X))": "ac", "c(a(X)) + 1": "ac", "c(a(X)) + 2": "ac"})
    assert runs.blames == {"a": [(test, "changed") for test in range(3)]}
    assert sum(line.startswith("trying") for line in runs.said) == 1


def test_suspects_may_need_an_edit_that_moves_nothing(search):
    edits = [("def c(x):", "def c(x, k=1):"), ("x * 5", "x * 5 * k"), ("x * 2", "c(x, 2)")]
    runs = search([*edits, ("x * 3", "c(x, 3)")], {"a(X) + b(X) + c(X)": "ab"})
    assert runs.blames == {"a": [(0, "changed")], "b": [(0, "changed")]}


def test_the_edit_that_makes_a_value_vary_is_named(search):
    unseeded = "x * 2", "x * np.random.default_rng().random(20)"
    runs = search([unseeded, C], {"a(c(X))": "ac"})
    assert [move.kind for move in runs.found.moves] == [Kind.STOPPED_REPEATING]
    assert (runs.blames, runs.gathered) == ({"a": [(0, "undecided")]}, {0})


def test_hunks_that_look_worse_alone_leave_their_definition_whole(search):
    old = OLD + "def d(x):\n    x = x / 1e6\n    x = np.expm1(x)\n    return x\n"
    edits = [("x / 1e6", "x / 1e6 + 1"), ("np.expm1(x)", "np.exp(x - 1) - 1")]
    runs = search(edits, {"d(X)": "d"}, old)
    assert runs.blames == {"d": [(0, "less accurate")]}


def test_a_docstring_is_no_culprit(search):
    old = (
        OLD + 'def d(x):\n    """Halve.\n\n    Fast.\n    """\n    return x / 2 + len(d.__doc__)\n'
    )
    runs = search([("Fast", "Slower"), ("x / 2", "x / 2.1")], {"d(X)": "d"}, old)
    [blame] = runs.found.findings.blames
    assert [place.lines for place in blame.places] == [(14, 14)]


@pytest.mark.parametrize("varies_on_base", [True, False])
def test_elements_that_vary_in_either_version_are_left_out(varies_on_base):
    clock = itertools.count()

    def compute(version, test):
        is_old = version is BASE
        tick = next(clock) / 7 if is_old == varies_on_base else 99.0
        return {"x": np.array([tick, 1.5 if is_old else 2.5, np.nan])}

    [move] = find_moves(FakeRuns(compute), BASE, [0], Depth.VERDICTS).moves
    assert (move.kind, move.judgement.example) == (Kind.MOVED, Example("", (1,), 1.5, 2.5))
