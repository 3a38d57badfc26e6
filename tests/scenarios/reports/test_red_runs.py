"""A red run never looks green, and a reviewer sees what was loosened."""

import json
import os
import subprocess
import sys

import pytest

SUITE = """
from pytest_numgold import assert_agrees
BUG = knob("BUG")

def test_passes(): assert_golden(1.5)
def test_raises(): assert_golden(1 / (1 - int(BUG)))
def test_live(): assert_agrees(1.5 + BUG, 1.5)
def test_after():
    assert_golden(1.5)
    assert not BUG, "<b>late</b>"
def test_gap():
    if not BUG: assert_golden(1.5)
@pytest.mark.xfail(BUG > 0, reason="known")
def test_known(): assert_golden(1.5 + BUG)
"""


def page(project, *flags, name="r.html", **variables):
    run = project.run(f"--golden-report={name}", *flags, **variables)
    assert run.code in (1, 2), run
    return (project.root / name).read_text()


def test_every_failed_test_is_listed(project):
    project.write(SUITE).record()
    for name in ("r.html", "r.md"):
        text = page(project, "--golden-strict", name=name, BUG=1)
        assert text.index("4 of 6 tests failed") < text.index("2 checks")
        for words in ("ZeroDivisionError", "values disagree", "checked in full", "late"):
            assert words in text
    html = (project.root / "r.html").read_text()
    assert "<b>late" not in html and html.count("test_known") == 2  # only in the grid


@pytest.mark.parametrize(
    ("source", "flags", "words"),
    [
        ("import missing", (), "couldn&#39;t be collected: ModuleNotFoundError"),
        ("def test_stop(): raise KeyboardInterrupt", (), "was interrupted"),
        ("def test_stop(): assert 0\ndef test_more(): pass", ("-x",), "stopped early"),
        ("def test_crash(): os._exit(1)", ("-pxdist", "-n1"), "1 of 2 tests failed"),
    ],
)
@pytest.mark.slow
def test_a_run_that_ends_badly_says_so(project, source, flags, words):
    project.write("def test_a(): assert_golden(1.5)").record()
    assert words in page(project.write(source, "test_z.py"), *flags, fresh=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="line tables have another form")
def test_an_interrupt_at_an_instruction_without_a_line(project):
    source = """
        def stop(): raise KeyboardInterrupt
        no_line = bytes([0b1_1111_000]) * (len(stop.__code__.co_code) // 2)
        stop.__code__ = stop.__code__.replace(co_linetable=no_line)
        def test_stop(): stop()
    """
    assert project.write(source).run(fresh=True).expect("KeyboardInterrupt").code == 2


def test_the_json_report_has_the_outcome(project):
    project.write("def test_a(): assert_golden(1.5)").record()
    project.write("import missing", "test_z.py")
    outcome = json.loads(page(project, "--continue-on-collection-errors", name="r.json"))["outcome"]
    assert outcome["has_failed"] and list(outcome["collection_errors"]) == ["test_z.py"]


def test_the_worst_of_one_cause_comes_first(project):
    project.write("""
        @pytest.mark.parametrize("n", [1, 3, 2])
        def test_a(n): assert_golden(np.linspace(1, 2, 50) * (1 + knob("BUG") * n))
    """).record()
    text = page(project, name="r.md", BUG=0.3).replace("\\", "")
    assert text.index("test_a[3]") < text.index("test_a[2]") < text.index("test_a[1]")


def test_a_card_has_each_widths_error_and_its_input(project):
    project.write("""
        from hypothesis import strategies as st
        from pytest_numgold import golden_given
        @golden_given(1, x=st.just(0.125))
        def test_a(x): return x + knob("BUG") * width()
    """).record("--widths=1")
    text = page(project, "--widths=1,2", BUG=1)
    assert text.index("got 2.125") < text.index("got 1.125") and "example 1: x=0.125" in text


def test_a_diff_judges_by_the_old_tolerance(project):
    source = "def test_a(): assert_golden(np.linspace(1, 2, 50){})"
    project.write(source.format("")).record()
    project.commit().write(source.format(" * 1.05, tol=0.1")).record().expect("moved beyond")
    said = project.numgold("diff")[1]
    assert "1 moved beyond" in said and "was default tol=1e-11, and is now tol=0.1" in said
    assert "old 2.0, new 2.1" in said and "an error of 2e-11, and allows 0.2" in said


def test_a_diff_without_the_arrays_in_git_or_a_reader(project):
    source = "def test_a(): assert_golden(np.linspace(1, {}, 50))"
    project.file(".gitignore", "*.npy").write(source.format(2)).record()
    project.commit().write(source.format(3)).record()
    code, said = project.numgold("diff")
    assert code == 0 and "old from 1 to 2 with mean 1.5, new from 1 to 3" in said
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-c", "from pytest_numgold.cli import main; exit(main(['diff']))"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_diff_judges_by_the_old_settings(project):
    project.write("def test_a(): assert_golden(np.full(3, 1.5 + knob('BUG')))").record()
    project.commit().ini("golden_tolerances = float64=1e-2")
    assert "1 weakened" in project.numgold("diff")[1]
    comment = project.numgold("diff", "--markdown")[1]
    assert "1 weakened" in comment and "weaker: the tolerance of" in comment
    project.record(BUG=1e-3)
    totals = project.numgold("diff")[1].splitlines()[0]
    assert totals == "1 moved beyond tolerance; 1 of those that moved also weakened"


def test_errors_are_grouped_and_placed_and_one_in_teardown_shows(project):
    source = """
        @pytest.fixture
        def handle():
            yield
            assert not knob("BUG"), "can't close"
        def test_closed(handle): assert_golden(1.5 + knob("BUG"))
        @pytest.mark.parametrize("n", [9, 10, 11])
        def test_many(n):
            if knob("BUG"): np.ones(n).reshape(2, n)
        """
    project.write(source).record()
    line = (
        (project.root / "test_it.py")
        .read_text()
        .splitlines()
        .index('    if knob("BUG"): np.ones(n).reshape(2, n)')
    )
    text = page(project, name="r.md", BUG=1)
    assert f"| `3 tests, such as test_it.py::test_many[9]` | `test_it.py:{line + 1}` |" in text
    assert "`test_it.py::test_closed` | `#1`" in text
    assert "in teardown, AssertionError: can't close" in text
