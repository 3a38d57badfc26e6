"""`--golden-review` calls the edited functions on other inputs, in children."""

import json
import sys

import pytest

pytestmark = pytest.mark.slow

MODEL = """import os, time
import numpy as np

def peak(x):
    return np.nanmax(x)

def report(x):
    return peak(x) / 2

def square(x):
    return max(x, 0.0) ** 2

def steps(x):
    if 4.2 < x < 4.3:
        return x + x
    return x

def locked(x, rows):
    return x + x

def save(x):
    open(os.path.join(os.environ["KEPT"], "last"), "w").write(str(x))
    return x + x + x

def slow(x):
    while x == 0:
        time.sleep(1)
    return x / 4

def large(x):
    if x < 0:
        os.abort()
    return len(bytearray(10**11 if x > 99 else 8)) * x / 8
"""
TESTS = """
import model

def test_all():
    x = np.linspace(1, 2, 9)
    model.report(x), model.square(1.5), model.steps(1.0), model.steps(9.0)
    model.locked(1.5, (row for row in x)), model.save(2.5), model.slow(2.5), model.large(2.5)
"""


@pytest.fixture
def review(project, tmp_path_factory, monkeypatch):
    project.kept = tmp_path_factory.mktemp("kept")
    monkeypatch.setenv("KEPT", str(project.kept))
    project.file("model.py", MODEL).write(TESTS).commit().git("checkout", "-b", "work")

    def review(edits, *flags):
        source = MODEL
        for old, new in edits.items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        project.file("model.py", source)
        flags = flags or ("--golden-report=.git/r.json",)
        run = project.run("--golden-review=main", *flags, fresh=True).expect(passed=1)
        run.review = json.loads((project.root / ".git/r.json").read_text())["review"]
        return run

    return review


def test_a_near_difference_fails_until_it_is_accepted_and_its_caller_is_not_blamed(project, review):
    edits = {
        "nanmax": "max",
        "peak(x) / 2": "peak(x) * 0.5",
        "max(x, 0.0)": "x",
        "        return x + x": "        return 2 * x",
        "rows):\n    return x + x": "rows):\n    return 2 * x",
        "x + x + x": "x + (x + x)",
    }
    run = review(edits)
    assert run.code == 1
    found = [(x["definition"], x["is_near"]) for x in run.review["other_inputs"]]
    assert found == [("peak", True), ("square", False)]
    assert run.review["trailers"] == ["model.py::peak"]
    run.expect(
        "with a NaN in x, result was 1.0 and is nan\n  def test_peak_as_before():",
        "in steps; other inputs reach the change, and show no difference",
        "locked in model.py: its argument rows can't be copied",
    )
    assert (project.kept / "last").read_text() == "2.5"
    project.git("commit", "--allow-empty", "-m", "Meant\n\nChanges-results: model.py::peak")
    accepted = review({"nanmax": "max"}, "--golden-report=.git/r.md")
    assert accepted.code == 0
    assert "```python\ndef test_peak_as_before():" in (project.root / ".git/r.md").read_text()


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory of a call")
def test_a_call_that_hangs_crashes_or_fills_memory_is_stopped_and_counted(review):
    run = review({"x / 4": "x * 0.25", "x / 8": "x * 0.125"})
    assert run.code == 0
    assert run.review["other_inputs"] == []
    assert run.review["stopped_calls"].keys() == {"model.py::slow", "model.py::large"}


@pytest.mark.thorough
def test_a_gradient_that_no_test_asks_for_fails_the_review(project):
    pytest.importorskip("torch")
    project.file("model.py", "def f(x, g): return x * g * g\n").write("""
        import model, torch
        def test_it(): model.f(torch.rand(3), torch.ones(3, requires_grad=True))
    """)
    project.commit().file("model.py", "def f(x, g): return x * g\n")
    run = project.run("--golden-review=main", fresh=True)
    assert run.expect("with a test's own inputs, g.grad", passed=1).code == 1
