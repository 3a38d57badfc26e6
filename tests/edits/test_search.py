"""The search on real diffs, whose variants are run here with `exec`."""

import shutil
import textwrap

import pytest

from pytest_numgold.edits.diff import Diff, changed_lines, diff_lines
from pytest_numgold.edits.search import MixOutcome, MixSearch


class Program:
    """Two versions of a module that sets `result`."""

    def __init__(self, project, base, old, new):
        self.old = textwrap.dedent(old)
        project.file("m.py", self.old).commit().file("m.py", textwrap.dedent(new))
        (base / "m.py").write_text(self.old)
        shutil.copy(project.root / "pytest.ini", base)
        self.diff, self.runs = Diff(project.root, "HEAD", base, []), {}

    def result(self, mix):
        if (files := self.diff.variant(mix)) is None:
            return None
        if (source := files.get("m.py", self.old)) not in self.runs:
            try:
                exec(source, names := {})
                self.runs[source] = names["result"]
            except (NameError, TypeError, AttributeError, KeyError):
                self.runs[source] = None
        return self.runs[source]

    def compare(self, before, mixes):
        results = [(self.result(before), self.result(mix)) for mix in mixes]
        return [
            MixOutcome.BROKEN if None in (a, b) else MixOutcome.SAME if a == b else MixOutcome.MOVED
            for a, b in results
        ]

    def culprits(self, edits=None):
        return MixSearch(self.diff, self.compare).run(edits or self.diff.edits)


@pytest.fixture
def program(project, tmp_path_factory):
    return lambda old, new: Program(project, tmp_path_factory.mktemp("base"), old, new)


CASES = {
    "a constant": ("K = 1\nL = 2\nresult = K", "K = 2\nL = 3\nresult = K", ["K"]),
    "statements on one line": (
        "K = 1; L = 2\nresult = L",
        "K = 1; L = 3\nresult = L",
        ["<module>"],
    ),
    "a new statement": ("x = 1\nresult = x", "x = 1\nx = x * 2\nresult = x", ["x"]),
    "a statement that is gone": (
        "x = [1]\nx.pop()\nresult = x",
        "x = [1]\nresult = x",
        ["<module>"],
    ),
    "another import": (
        "from math import pi, sin as f\nresult = f(1)",
        "from math import e, cos as f\nresult = f(1)",
        ["f"],
    ),
    "a new helper and its import": (
        "def f(): return 1\nresult = f()",
        "import math\ndef g(): return math.pi\ndef f(): return g()\nresult = f()",
        ["f g math"],
    ),
    "a new name that only its docstring and a comment mention": (
        "class A:\n    def f(self): return 1\nresult = A().f()",
        "order = 0\nrank = 0\nclass A:\n    def f(self):\n        'In order.'\n"
        "        return 2  # the rank\nresult = A().f()",
        ["A.f"],
    ),
    "a new helper that a string names": (
        "def f(): return 1\nresult = f()",
        "def g(): return 2\ndef f(): return globals()['g']()\nresult = f()",
        ["f g"],
    ),
    "a helper that is gone": (
        "def g(): return 1\ndef f(): return g()\nresult = f()",
        "def f(): return 2\nresult = f()",
        ["f"],
    ),
    "a signature and its caller": (
        "def g(a): return a\ndef f(): return g(1)\nH = 1\nresult = f() + 0 * H",
        "def g(a, b): return a + b\ndef f(): return g(1, 1)\nH = 2\nresult = f() + 0 * H",
        ["f g"],
    ),
    "two that do nothing alone": (
        "A = 0\nB = 0\nresult = A * B",
        "A = 1\nB = 1\nresult = A * B",
        ["A B"],
    ),
    "one behind a switch": (
        "ON = 0\ndef f(): return 2\nresult = f() if ON else 1",
        "ON = 1\ndef f(): return 3\nresult = f() if ON else 1",
        ["ON", "f"],
    ),
    "a new override": (
        "class A:\n    k = 1\nclass B(A):\n    other = 1\nresult = B.k",
        "class A:\n    k = 1\nclass B(A):\n    k = 2\nresult = B.k",
        ["B.k"],
    ),
    "an override that is gone": (
        "class A:\n    k = 1\nclass B(A):\n    k = 2\nresult = B.k",
        "class A:\n    k = 1\nclass B(A):\n    other = 1\nresult = B.k",
        ["B.k"],
    ),
    "another base class": (
        "class B(int):\n    k = 2\nresult = str(B(1))",
        "class B(float):\n    k = 3\nresult = str(B(1))",
        ["B"],
    ),
}


@pytest.mark.parametrize(("old", "new", "named"), CASES.values(), ids=CASES)
def test_it_names(program, old, new, named):
    culprits = program(old, new).culprits()
    assert [" ".join(sorted(x.definition for x in each.edits)) for each in culprits] == named


def test_comments_docstrings_layout_and_order_are_no_edits(program):
    old = "def f():\n    'Old.'\n    return (1 + 1)\ndef g(): pass\nresult = f()"
    new = "'Text.'\ndef g(): pass\ndef f():\n    'New.'\n    return 1+1  # two\nresult = f()"
    assert program(old, new).diff.edits == []


@pytest.mark.filterwarnings("error")
def test_a_warning_of_the_parser_is_not_repeated(program):
    diff = program("A = '\\e'\nB = 1", "A = '\\e'\nB = 2").diff
    assert [edit.definition for edit in diff.edits] == ["B"]
    assert "B = 2" in diff.variant(diff.edits)["m.py"]


def test_a_definition_is_narrowed_to_its_line(program):
    old = "def f():\n    a = 1 + 1\n    b = 3\n    c = 4\n    return a + b + c\nresult = f()"
    found = program(old, "\n\n" + old.replace("1 + 1", "2").replace("3", "5").replace("4", "2 * 2"))
    [[hunk]] = (culprit.edits for culprit in found.culprits(found.diff.edits[0].hunks))
    assert (changed_lines(hunk), list(diff_lines(hunk))) == ((5, 5), ["- b = 3", "+ b = 5"])
    assert found.diff.commit_of(hunk) is None


def test_an_edit_has_its_own_commit(program, project):
    found = program("A = 1\nB = 1\nC = 1\nresult = A", "A = 2\nB = 2\nresult = A")
    for source in ("A = 2\nB = 1\nC = 1", "A = 2\nB = 1", "A = 2\nB = 2"):
        project.file("m.py", f"{source}\nresult = A").git(
            "commit", "-am", source.replace("\n", " ")
        )
    found.diff.commit = project.git("rev-parse", "HEAD~3").stdout.strip()
    assert {x.definition: found.diff.commit_of(x).partition(" ")[2] for x in found.diff.edits} == {
        "A": "A = 2 B = 1 C = 1",
        "B": "A = 2 B = 2",
        "C": "A = 2 B = 1",
    }


@pytest.mark.parametrize(
    "versions",
    [
        ["a = max(1, 2)", "a = max(1, 3)", "a = max(\n        1,\n        3,  # why\n    )"],
        ["b\n    a = 1\n    a = a + 1", "b\n    a = 1", "b  # why\n    a = 1"],
        ["b\n    a = 1 - 2 + 3", "b\n    a = 1 - (2 + 3)", "b  # why\n    a = 1 - (2 + 3)"],
    ],
)
def test_a_later_change_of_layout_takes_no_blame(program, project, versions):
    old, *later = (f"def f():\n    {body}\n    return a\nresult = f()" for body in versions)
    diff = program(old, later[-1]).diff
    diff.commit = project.git("rev-parse", "HEAD").stdout.strip()
    for source, subject in zip(later, ("guilty", "innocent"), strict=True):
        project.file("m.py", source).git("commit", "-am", subject)
    assert diff.commit_of(diff.edits[0].hunks[-1]).endswith(" guilty")


@pytest.mark.parametrize(("count", "most"), [(15, 10), (150, 18), (1200, 24)])
def test_the_runs_grow_with_the_logarithm_of_the_idle_edits(program, count, most):
    sides = ("".join(f"K{n} = {value}\n" for n in range(count)) + "result = K7" for value in (0, 1))
    found = program(*sides)
    [culprit] = found.culprits()
    assert [edit.definition for edit in culprit.edits] == ["K7"]
    assert len(found.runs) <= most
