"""One review of a branch that has an edit of every kind that a test can see, and of each state."""

import json
import signal
import sys

import pytest

from pytest_numgold.runtime.rounding import can_direct_rounding

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround"),
]

# Each definition, and the body of its test. The branch turns 1.5 into 2.5.
SEEN = {
    "in_place": ("def in_place(x): x *= 1.5", "lib.in_place(np.ones(5))"),
    "Filter.step": (
        "class Filter:\n    x = 1.0\n    def step(self): self.x *= 1.5",
        "state = lib.Filter(); state.step()",
    ),
    "TABLE": ("TABLE = [0.5, 1.5]", "pass"),
    "show": ("def show(x): print(f'{1.5 * x:.3f}')", "lib.show(1.0)"),
    "_times": (
        "_times = functools.partial(np.multiply, 1.5)",
        "assert abs(lib._times(1.0) - 1.9) < 1",
    ),
    "element": ("def element(x): return x * 1.5", "np.vectorize(lib.element)([0.0, 1.0])"),
    "late": ("def late(i): return 1.5 if i == 170 else 1.0", "for i in range(200): lib.late(i)"),
    "timed": ("def timed(): return np.array([1.5, time.time()])", "lib.timed()"),
    "speed": ("def speed(): return f'{1.5}'", "if lib.speed() > '2': pytest.skip()"),
}
OTHERS = """
def same(x): return x * 1.5 * 0
def _inner(x): return x + 1.5
def outer(x): return float(_inner(x) > 0)
def drag(x, is_soft=False):
    if is_soft:
        return x * 1.5
    return x
def renewed(x): return x
"""


def test_every_edit_is_named_and_trailers_accept_the_changes(project):
    library = "import functools, time\nimport numpy as np\n"
    library += "\n".join(source for source, _ in SEEN.values()) + OTHERS
    tests = "import lib\nfrom stats.test import welch\n"
    tests += "".join(f"def test_{n}():\n    {x}\n" for n, (_, x) in enumerate(SEEN.values()))
    tests += "def test_others(): lib.same(1.0), lib.outer(1.0), lib.drag(1.0), welch.t()\n"
    project.file("lib.py", library).file("stats/test/welch.py", "def t(): return 1.5")
    project.write(tests).commit().git("checkout", "-b", "work")
    library = library.replace("1.5", "2.5").replace("renewed(x)", "renewed(x, y)")
    project.file("lib.py", library).file("stats/test/welch.py", "def t(): return 2.5")
    project.write(tests + "def test_new(): lib.renewed(1, 2)").commit()
    flags = ("--golden-review=main", "--golden-report=.git/r.json")
    run = project.run(*flags, fresh=True)
    report = json.loads((project.root / ".git/r.json").read_text())
    verdicts = {x["definition"]: x["verdict"] for x in report["edits"]}
    assert verdicts == dict.fromkeys([*SEEN, "t"], "changed") | {"renewed": "undecided"}, run
    assert run.text.index("  changed: lib.py:13 in speed") < run.text.index("on other inputs")
    states = {x["definition"]: x["state"] for x in report["review"]["other_edits"]}
    assert states == {"same": "same", "_inner": "internal", "drag": "not run"}
    [move] = (x for x in report["moves"] if x["name"].startswith("timed"))
    assert (move["index"], move["old"], move["new"]) == ([0], 1.5, 2.5) and run.code == 1

    trailers = [line for line in run.text.splitlines() if line.startswith("Changes-results: ")]
    project.git("commit", "--allow-empty", "-m", "Accept", "-m", "\n".join(trailers))
    run = project.run(flags[0], "--golden-report=.git/r.html", "-k", "test_0 or new", fresh=True)
    assert run.expect("changed, and accepted: lib.py:3 in in_place").code == 0
    assert "error by index" in (project.root / ".git/r.html").read_text()


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_during_the_search_keeps_what_has_moved(project):
    conftest = f"""
import os
from pytest_numgold.moves import edits
edits.EditSearch._find_culprits = lambda *_: os.kill(os.getpid(), {signal.SIGINT.value})
"""
    project.file("lib.py", "def f(): return 1.5").file("conftest.py", conftest)
    project.write("import lib\ndef test_a(): lib.f()").commit().file(
        "lib.py", "def f(): return 2.5"
    )
    run = project.run("--golden-review=main", fresh=True)
    run.expect("1 changed", "it was 1.5 and is 2.5", "The review was interrupted")
    assert run.code == pytest.ExitCode.INTERRUPTED


@pytest.mark.thorough
def test_a_helper_of_the_tests_is_no_edit_unless_the_project_imports_it(project):
    tests = "import lib\nfrom tests import cases\ndef test_a(): lib.f(cases.X)"
    project.ini("pythonpath = .").write(tests, "tests/test_it.py").file("tests/cases.py", "X = 1.5")
    project.file("lib.py", "def f(x): return x").commit().file("tests/cases.py", "X = 2.5")
    assert project.run("--golden-review=main", fresh=True).expect("1 same bits").code == 0
    project.file("other.py", "from tests.cases import X")
    assert project.run("--golden-review=main", fresh=True).expect("changed: tests/cases").code == 1


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [(), ("-p", "xdist", "-n", "2")], ids=["serial", "xdist"])
def test_tables_are_compared_by_their_contents_and_attributes(project, flags):
    library = """import pandas as pd
def same(): return pd.DataFrame({"a": [1.0], "b": [2.0]})
def moved(): return pd.Series([1.0, 1.5])
def labelled():
    table = pd.DataFrame({"a": [1.0]})
    table.rate = 1.5
    return table
"""
    tests = "".join(f"def test_{x}(): lib.{x}()\n" for x in ("same", "moved", "labelled"))
    project.file("lib.py", library).write("import lib\n" + tests).commit()
    # Its columns then lie in two blocks, so that it has another pickle.
    library = library.replace(', "b": [2.0]})', "}).assign(b=2.0)").replace("1.5", "2.5")
    run = project.file("lib.py", library).run("--golden-review=main", *flags, fresh=True)
    run.expect("comparing 2 tests again", "changed: lib.py:3 in moved", "in labelled", passed=3)
    assert run.expect("1 same bits, 2 changed").code == 1
