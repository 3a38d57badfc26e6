"""Widths that a pool of pytest's own process can't follow."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from pytest_numgold.runtime.variables import usable_cores

pytestmark = pytest.mark.slow


BOTH = ("--widths", "1,3")
POLARS = """
import polars

@pytest.fixture(scope="module")
def pool():
    with open("built", "a") as file:
        file.write("x")
    return polars.thread_pool_size()

def test_array(pool):
    assert pool == width()
    assert_golden(nudged(np.ones(50), pool + knob("ULPS") * (pool == 3)))

def test_other(pool, record_property, tmp_path):
    (tmp_path / "debug.txt").write_text(str(pool))
    record_property("pool", pool)
    print("printed at", pool)
    if pool == 3:
        import warnings
        warnings.warn("only at three", DeprecationWarning)
        knob("CRASH") and os._exit(7)
        assert not knob("BUG")

def test_skipped(pool):
    pytest.skip("on purpose")
"""


def run(project, *flags, **variables):
    return project.run(*BOTH, *flags, fresh=True, **variables)


@pytest.mark.parametrize("flags", [[], ["-p", "xdist", "-n", "2"]], ids=["serial", "xdist"])
def test_every_width_is_real_and_recorded_in_one_commit(project, flags):
    project.write(POLARS)
    run(project, "--regen-goldens", *flags).expect("only at three", passed=4, skipped=2)
    assert project.widths() == [1, 3]
    if not flags:
        assert (project.root / "built").read_text() == "xx"
    run(project, *flags).expect("2 checks: 2 bitwise", passed=4, skipped=2)
    run(project, *flags, ULPS=1).expect("test_array[width=3]", failed=1, passed=3, skipped=2)


def test_a_failure_is_reported_like_any_other(project):
    project.write(POLARS).record(*BOTH, fresh=True)
    failed = run(project, "-x", "--junitxml=junit.xml", "--basetemp=kept", BUG=1)
    assert {x.read_text() for x in (project.root / "kept").rglob("debug.txt")} == {"1", "3"}
    failed.expect('assert not knob("BUG")', "printed at 3", failed=1, passed=3, skipped=1)
    cases = {
        x.get("name"): x for x in ElementTree.parse(project.root / "junit.xml").iter("testcase")
    }
    assert cases["test_other[width=3]"].find("failure") is not None
    assert cases["test_other[width=3]"].find(".//property").get("value") == "3"
    run(project, "--lf", "-s").expect("printed at 3", passed=1)


def test_a_crash_costs_only_its_own_test(project):
    project.write(POLARS + "def test_last(): assert_golden(1)")
    run(project, "--regen-goldens", CRASH=1).expect("status 7", failed=1, passed=5, skipped=2)
    assert project.widths("test_last") == [1, 3]


def test_coverage_counts_every_width(project):
    project.write("import polars\ndef test_a():\n    if width() == 3:\n        print(3)\n")
    run(project, "-p", "pytest_cov", "--cov=.", "--cov-report=json").expect(passed=2)
    measured = json.loads((project.root / "coverage.json").read_text())["files"]["test_it.py"]
    last = len((project.root / "test_it.py").read_text().splitlines())
    assert last in measured["executed_lines"]


@pytest.mark.thorough
def test_a_remote_worker_and_the_base_have_every_width_too(project):
    project.write(POLARS).file(".gitignore", "built")
    run(project, "--regen-goldens", "-p", "xdist", "-d", "--tx", f"popen//chdir={project.root}")
    assert project.widths() == [1, 3]
    for copied in ("pytest", "_pytest"):  # by xdist, and no source of the project
        shutil.rmtree(project.root / copied, ignore_errors=True)
    run(project.commit(), "--golden-against=main").expect("2 bitwise against", passed=4, skipped=2)


@pytest.mark.thorough
def test_jax_that_is_first_imported_in_a_test(project):
    project.write("""
        import glob
        @pytest.mark.widths(3, 1, 5)
        def test_array():
            import jax.numpy as jnp
            assert_golden(jnp.ones(2**20).sum())
            names = [open(x).read() for x in glob.glob("/proc/self/task/*/comm")]
            assert not names or sum("XLAEigen" in name for name in names) in (width(), width() - 1)
    """).record(fresh=True)
    assert project.widths() == [1, 3, 5]


def test_numba_and_suites_without_such_a_pool_need_no_other_process(project):
    project.write("""
        import numba
        def test_a():
            assert numba.get_num_threads() == width()
            print("process", os.getpid(), "end")
    """)
    text = run(project, "-s").expect(passed=2).text
    assert len({part.split()[0] for part in text.split("process ")[1:]}) == 1


def test_a_pool_that_cant_follow_is_named_and_recorded_as_it_was(project):
    project.write("import jax.numpy as jnp\ndef test_array(): assert_golden(jnp.ones(3).sum())")
    run(project, "--regen-goldens", JAX_NUM_CPU_DEVICES=2).expect(
        "at width 1, these pools couldn't follow: xla (at 2)", passed=2
    )
    assert project.widths() == ["1 (xla 2)", 3]


def test_a_subprocess_gets_the_width_and_is_named_above_the_core_count(project):
    project.write("""
        import subprocess, sys
        def test_array():
            code = "import polars, numpy; print(polars.thread_pool_size())"
            assert int(subprocess.check_output([sys.executable, "-c", code])) == width()
            assert_golden(1.0)
    """)
    cores = usable_cores()
    project.record(f"--widths=1,{cores + 1}", fresh=True).expect(f"subprocesses (at {cores})")
    assert project.widths() == [1, f"{cores + 1} (subprocesses {cores})"]
