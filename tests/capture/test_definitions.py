"""What becomes of each edit, with both versions watched in this process."""

import importlib
import sys
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pytest_numgold import results
from pytest_numgold.capture import definitions
from pytest_numgold.capture.value import ValueId
from pytest_numgold.edits.diff import Diff
from pytest_numgold.moves.accounting import account_for_edits
from pytest_numgold.moves.definitions import Evidence
from pytest_numgold.moves.find import Moves
from pytest_numgold.moves.history import Kind, Move
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.runs import Run
from pytest_numgold.rerun.versions import WORKING_TREE, Commit

LIB = """import numpy as np
_RATE = 0.5
_SEEN = []
def double(x):
    return x * 2
def sign(x):
    return double(x) > 0
def drag(x, is_soft=False):
    '''Slow it down.'''
    if is_soft:
        x = x * 0.44
    return x * _RATE
def scale(x):
    x *= 3
def note(x):
    _SEEN.append(x + 1)
def make(a):
    return lambda x: x + a
def late(n):
    return 7 if n == 500 else 0
def _table():
    return np.ones(2)
_TABLE = _table()
class Fit:
    def __init__(self):
        self._weights = [0.75]
def jit(function):
    return lambda x: x
@jit
def kernel(x):
    return x * 6
def check(x):
    raise TypeError(x * 11)
class Config:
    @classmethod
    def put(cls, x):
        cls.scale = x * 12
        return True
def save(x):
    y = x * 13
    np.isfinite(y)
def show(x):
    str(x * 14)
    return x
def choose(x):
    return (
        x * 15
        if x > 9
        else x
    )
"""


class Watching:
    """This stands for `Runs`. Each test is an expression over the names of lib.py."""

    def __init__(self, project, edits, tests, stopped=()):
        new = LIB
        for old, text in edits:
            assert new.count(old) == 1
            new = new.replace(old, text)
        project.file("lib.py", LIB).commit().file(".git/base/lib.py", LIB).file("lib.py", new)
        self.root, self.expressions, self.say = project.root, tests, print
        self.staging = project.root / ".git"
        base = Commit.__new__(Commit)
        base.diff = self.diff = Diff(self.root, "main", self.root / ".git/base", [])
        self.tests = [self.session(test) for test in tests]
        self.evidence = Evidence(self, base)
        broken = replace(Run(), status=None)
        histories = {x: SimpleNamespace(olds=[broken], session=Run()) for x in stopped}
        self.found = Moves(histories=histories, evidence=self.evidence)

    def load(self, folder):
        sys.modules.pop("lib", None)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            return vars(importlib.import_module("lib"))

    def session(self, test):
        names, called = self.load(self.root), set()
        sys.setprofile(lambda frame, *_: called.add(frame.f_code))
        with suppress(TypeError):
            eval(test, names)
        sys.setprofile(None)
        watched = results.Watched(
            listings={},
            generators={},
            functions=[(code.co_filename, code.co_firstlineno) for code in called],
            modules=[("lib", str(self.root / "lib.py"))],
        )
        return results.TestRun(test=test, nodeid=test, width=None, watched=watched)

    def observe_processes(self, instruments, tests, in_test):
        found, outer = [], sys.gettrace()
        for version, instrument in instruments.items():
            found.append({})
            with instrument:
                names = self.load(self.root / ("" if version is WORKING_TREE else ".git/base"))
                for test in tests:
                    with in_test as found[-1][test], suppress(TypeError, NameError):
                        eval(self.expressions[test], names)
        sys.settrace(outer)
        return found

    def states(self):
        return {
            x.definition: x.state.value
            for x in account_for_edits(self.diff, self.tests, self.found)
        }


@pytest.mark.parametrize(
    ("old", "new", "test", "states"),
    [
        ("x * 2", "x + x", "sign(1.5)", {"double": "same"}),
        ("x * 2", "x * 3", "sign(1.5)", {"double": "internal"}),
        ("x * 2", "x * 3", "drag(1.5)", {"double": "not run"}),
        (
            "x * 2",
            "x + x",
            "double(np.ones(2).flat[0]), double([iter(())])",
            {"double": "unobserved"},
        ),
        ("0.44", "44.0", "drag(1.5)", {"drag": "not run"}),
        ("0.44", "44.0", "drag(1.5, True)", {"drag": "internal"}),
        ("def drag(x,", "def drag(x: float,", "drag(1.5)", {"drag": "same"}),
        ("    if is_soft:\n        x = x * 0.44\n", "", "drag(1.5)", {"drag": "same"}),
        ("x *= 3", "x *= 4", "scale(np.ones(2))", {"scale": "internal"}),
        ("x + 1", "x + 2", "note(1)", {"note": "internal"}),
        ("x + a", "x - a", "make(1)(2)", {"make": "internal"}),
        ("7 if", "8 if", "[late(n) for n in range(600)]", {"late": "internal"}),
        ("ones(2)", "zeros(2)", "1", {"_table": "internal"}),
        ("0.75", "0.25", "Fit()", {"Fit.__init__": "internal"}),
        ("x * 11", "x", "check(1)", {"check": "internal"}),
        ("x * 12", "x", "Config.put(1)", {"Config.put": "internal"}),
        ("x * 13", "x", "save(1)", {"save": "unobserved"}),
        ("x * 14", "x", "show(1)", {"show": "unobserved"}),
        ("x * 15", "-x", "choose(1)", {"choose": "not run"}),
        ("x * 15", "-x", "choose(10)", {"choose": "internal"}),
        ("is_soft=False", "is_soft=True", "drag(1.5, False)", {"drag": "unobserved"}),
        ("def make(a):\n", "def make(a):\n    a *= 2\n", "make(1)", {"make": "internal"}),
        ("x * 6", "x * 7", "kernel(1)", {"kernel": "unobserved"}),
        ("_RATE = 0.5", "_RATE = 1 / 2", "1", {"_RATE": "same"}),
        ("_RATE = 0.5", "_RATE = 0.6", "1", {"_RATE": "internal"}),
        (
            "x * 2\n",
            "twice(x)\ndef twice(x):\n    return x + x\ndef idle(): pass\ndef fresh(): pass\n",
            "sign(1), fresh()",
            {"double": "same", "twice": "same", "idle": "not run", "fresh": "unobserved"},
        ),
    ],
)
def test_the_state_of_an_edit(project, old, new, test, states):
    assert Watching(project, [(old, new)], [test]).states() == states


def test_a_changed_line_that_never_runs_is_named_beside_one_that_does(project):
    runs = Watching(project, [("0.44", "44.0"), ("x * _RATE", "_RATE * x")], ["drag(1.5)"])
    [edit] = account_for_edits(runs.diff, runs.tests, runs.found)
    assert (edit.state.value, edit.lines_not_run) == ("same", [11])


@pytest.mark.parametrize(("new", "state"), [("1 + 6 if", "unobserved"), ("7 if n == 3 or", None)])
def test_an_edit_that_was_not_read_in_every_call_is_never_the_same(
    project, monkeypatch, new, state
):
    monkeypatch.setattr(definitions, "_MOST_WORK", 10)
    runs = Watching(project, [("7 if", new)], ["[late(n) for n in range(600)]"])
    assert runs.states() == {"late": state or "internal"}


@pytest.mark.parametrize(
    ("tests", "is_compared"),
    [(["double(1, 2)"], False), (["double(1, 2)", "double(1)"], True), (["double(1)"], True)],
)
def test_an_edit_that_only_stopped_tests_reach_is_undecided(project, tests, is_compared):
    edit = ("double(x):\n    return x * 2", "double(x, n=2):\n    return x * n")
    runs = Watching(project, [edit], tests, stopped=[0])
    assert runs.states() == ({"double": "same"} if is_compared else {})
    assert [x.places[0].definition for x in runs.found.findings.blames] == ["double"][is_compared:]


@pytest.mark.parametrize(
    ("old", "new", "test", "states"),
    [
        ("x * 11", "x", "check(1)", {"check": "unobserved"}),
        ("x * 2", "x + x", "double(1), double(2), fresh(), double(3)", {"double": "unobserved"}),
        ("x * 2", "x * 3", "double(1), double(2), fresh(), double(3)", {}),
        ("0.44", "0.5", "drag(1), fresh(), drag(1, True)", {}),
    ],
)
def test_an_edit_that_only_raises_or_was_compared_before_the_base_stopped_passes(
    project, old, new, test, states
):
    runs = Watching(project, [(old, new), ("_SEEN = []", "_SEEN = []\nfresh = int")], [test], [0])
    assert runs.states() == states | {"fresh": "unobserved"}


def test_a_function_that_gives_the_ids_of_tests_which_the_base_lacks_is_undecided(project):
    runs = Watching(project, [("ones(2)", "zeros(2)")], ["1"], stopped=[0])
    runs.found.histories[0].olds = [Run(status=Status.ABSENT)]
    assert not runs.states() and len(runs.found.findings.blames) == 1


def test_an_edit_is_not_internal_where_its_test_has_a_value_that_was_left_out(project):
    runs = Watching(project, [("x * 2", "x * 3")], ["sign(1.5)"])
    runs.found.moves = [Move(ValueId(0, "x"), Kind.VARIES, Run(), Run())]
    assert runs.states() == {"double": "unobserved"}


def test_the_suspects_are_the_edits_whose_own_results_moved_in_that_test(project):
    edits = [("x * 2", "x + x"), ("x *= 3", "x *= 4"), ("_RATE = 0.5", "_RATE = 0.6")]
    runs = Watching(project, edits, ["double(1), scale(np.ones(1))", "drag(1)", "late(1)"])
    runs.evidence.gather([0, 1])
    names = [[x.definition for x in runs.evidence.suspects(test)] for test in (0, 1)]
    assert names == [["scale"], ["_RATE"]] and runs.evidence.suspects(2) is None
    bearing = [x.definition for x in runs.diff.edits if runs.evidence.may_bear_on(x, 1)]
    assert bearing == ["_RATE"]
