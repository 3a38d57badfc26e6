"""Checks that didn't happen fail their tests, and are said aloud even if they may pass."""

import sys

import pytest

FORK = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
LENIENT = ("-o", "golden_strict=false")
IMPORTS = """
import contextlib, multiprocessing, threading
from concurrent.futures import ThreadPoolExecutor

GAP = knob("GAP")
go, done = threading.Event(), threading.Event()

def late():
    go.wait()
    with contextlib.suppress(Exception):
        assert_golden(1, "late")
    done.set()

def test_fine(): assert_golden(1)
"""
RELEASE = "\ndef test_later():\n    go.set()\n    GAP and done.wait()"
GAPS = {
    "empty loop": ("for n in range(0 if GAP else 3): assert_golden(n)", "'#1', '#2', '#3'"),
    "early return": ("assert_golden(1); GAP or assert_golden(2, 'b')", "its recorded 'b'"),
    "swallowed": ("with contextlib.suppress(Exception): assert_golden(GAP)", "was swallowed"),
    "swallowed misuse": (
        "with contextlib.suppress(Exception): GAP and assert_golden(object())",
        "TypeError was swallowed",
    ),
    "fork": pytest.param(
        "child = multiprocessing.get_context('fork').Process(target=assert_golden, args=[1])\n"
        "    GAP and (child.start(), child.join())",
        "in a child process",
        marks=FORK,
    ),
    "spawn": (
        "child = multiprocessing.get_context('spawn').Process(target=assert_golden, args=[1])\n"
        "    GAP and (child.start(), child.join())",
        "in a child process",
    ),
    "late thread": ("GAP and threading.Thread(target=late).start()" + RELEASE, "outlived the test"),
    "wide": ("assert_golden([1.0, 2.0], bitwise=not GAP, atol=5)", "zeros or unrelated values"),
    "hidden": (
        "assert_golden(np.r_[np.pi * 1e14, np.linspace(1, 2, 99)], bitwise=not GAP)",
        "the largest elements hide the rest",
    ),
}


def summary_of(run):
    return run.text.partition("= goldens =")[2].partition("short test summary")[0]


@pytest.mark.parametrize(("body", "words"), GAPS.values(), ids=GAPS)
def test_each_gap_fails_and_is_named_even_if_it_may_pass(project, body, words):
    project.write(f"{IMPORTS}\ndef test_gap():\n    {body}").record("-W", "ignore")
    assert "not checked" not in project.run().expect("passed")
    run = project.run("-q", "-W", "ignore", *LENIENT, GAP=1)
    assert run.code == 0, run
    assert "not checked in full, in 1 test" in run
    assert "test_it.py::test_gap: " in summary_of(run)
    assert words in summary_of(run)
    strict = project.run("-rfE", "-W", "ignore", GAP=1)
    assert strict.code == 1
    assert "golden_strict: this test wasn't checked in full" in strict
    assert "FAILED test_it.py::test_gap" in strict or "ERROR test_it.py::test_gap" in strict


@pytest.mark.parametrize(
    "arguments",
    [["-k", "gap"], ["-x"], ["test_it.py::test_gap"], ["--widths", "1,2"], ["-p", "xdist", "-n1"]],
    ids=" ".join,
)
def test_under_any_selection(project, arguments):
    project.write(f"{IMPORTS}\ndef test_gap(): GAP or assert_golden(1)").record()
    run = project.run("-q", *LENIENT, *arguments, GAP=1)
    assert (run.code, run.text.count("test_gap: the test passed without reaching")) == (0, 1)


def test_a_late_thread_under_xdist_and_the_flag(project):
    project.ini("golden_strict = False  # unless the flag is given")
    project.write(f"{IMPORTS}\ndef test_gap(): {GAPS['late thread'][0]}").record()
    run = project.run("-p", "xdist", "-n1", "--golden-strict", GAP=1)
    run.expect("outlived the test", passed=3, errors=1)


def test_a_thread_that_is_still_waiting_at_the_end_is_named(project):
    project.write(f"{IMPORTS}\ndef test_gap(): threading.Thread(target=late, daemon=True).start()")
    run = project.run("--regen-goldens")
    run.expect("test_gap: a thread that calls assert_golden outlived", passed=2, errors=1)


def test_a_pool_that_serves_many_tests_is_no_gap(project):
    project.write(f"""{IMPORTS}
pool = ThreadPoolExecutor(1)

@pytest.mark.parametrize("n", range(3))
def test_pooled(n): pool.submit(lambda: assert_golden(n, "a")).result()
""").record()
    project.run().expect("4 bitwise", passed=4)


@pytest.mark.parametrize(
    "source",
    [
        "def test_a(): GAP and pytest.skip(); assert_golden(1)",
        "@pytest.mark.xfail(GAP, reason='known')\ndef test_a(): assert_golden(GAP)",
        "@pytest.fixture\ndef f(): yield; assert_golden(1)\ndef test_a(f): pass",
    ],
    ids=["skipped", "expected to fail", "asserted in teardown"],
)
def test_what_pytest_already_shows_is_no_gap(project, source):
    project.write(IMPORTS + source).record()
    run = project.run(GAP=1)
    assert (run.code, "not checked" in run) == (0, False)


def test_an_entry_of_another_width_is_missed_only_at_that_width(project):
    project.write("def test_a(): assert_golden(1); width() > 1 + knob('GAP') and assert_golden(2)")
    project.record("--widths", "1,2")
    project.run("--widths", "1,2").expect(passed=2)
    project.run("--widths", "1,2", GAP=1).expect("'#2'", passed=2, errors=1)


def test_an_entry_of_another_device_is_not_missed(project):
    project.write("def test_array(): knob('GAP') or assert_golden(1)").record()
    project.run(GAP=1).expect(passed=1, errors=1)
    project.edit(lambda data: data["entries"]["#1"]["records"][0].update(device="cuda"))
    project.run(GAP=1).expect(passed=1)


def test_a_recording_does_not_write_a_test_with_a_gap(project):
    project.write(f"""{IMPORTS}
def test_gap():
    assert_golden(1)
    with contextlib.suppress(Exception): assert_golden(object())
""").run("--regen-goldens").expect(passed=1, failed=1)
    assert list(project.stored_values()) == ["test_it/test_fine.json"]


def test_add_never_turns_an_empty_check_into_a_record(project):
    project.ini("golden_strict = false").write("""
        def test_array(): assert_golden(np.array([1.0, 2.0]) * (not knob("BUG")), atol=5)
        def test_hidden(): assert_golden(np.r_[np.pi * 1e14, np.ones(99) * (not knob("BUG"))])
    """).record("--widths", "1").expect("zeros or unrelated values", "hide the rest")
    before = project.stored()
    project.run("--add-goldens", "--widths", "2", BUG=1).expect(
        "weren't recorded", "nothing shows that its new bits", passed=2, errors=1
    )
    assert project.stored() == before
    project.run("--add-goldens", "--widths", "2").expect("2 environments only", passed=2)
