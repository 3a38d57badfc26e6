import platform

import pytest

from pytest_numgold.runtime.rounding import can_direct_rounding
from support import ARRAY_TEST, thorough

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround"),
]

CALIBRATE = ("--calibrate-goldens", "--widths", "1")
# Adds in an order that depends on the width, as another machine would.
ARITHMETIC = """
rng = np.random.default_rng(0)
A, B = rng.standard_normal((2, 60, 60))
TERMS = rng.random(100_003)

def product(a, b):
    terms = a[:, :, None] * b
    return np.cumsum(np.roll(terms, 7 * (width() - 1), axis=1), axis=1)[:, -1]

def directed():
    return 1 + 1e-30 * TERMS[0] > 1 or 1 - 1e-30 * TERMS[0] < 1
"""
RESIDUAL = """
@pytest.fixture(scope="session")
def residual():
    return product(A, np.linalg.solve(A, B)) - B

def test_array(residual):
    with open(os.environ.get("LOGS", ".") + "/runs", "a") as file:
        file.write("x")
    assert_golden(residual + knob("BUG") * 1e-9)
"""


def test_an_all_noise_result(project, logs):
    project.write(ARITHMETIC + RESIDUAL).record("--widths", "1", fresh=True)
    project.run("--widths", "3").expect("--golden-explain", failed=1)
    refused = project.run("--regen-goldens", "--widths", "3,1")
    refused.expect("calibration can tell rounding noise from a bug", passed=2, errors=1)
    before = project.entries()["#1"]

    (logs / "runs").unlink()
    project.run(*CALIBRATE, fresh=True).expect("is zero but for rounding, so zeros pass", passed=1)
    assert (logs / "runs").read_text() in ("xxxx", "xxxxx")  # the repeat may be spared
    assert project.tolerance()["source"] == "calibration"
    assert project.entries()["#1"]["records"] == before["records"]
    project.run("--widths", "3", "--golden-strict").expect("only their size", passed=1)
    project.run("--widths", "3", BUG=1).expect("(calibration)", failed=1)

    stored = project.stored()
    project.record("--widths", "1", fresh=True)
    project.record(*CALIBRATE, fresh=True)
    assert project.stored() == stored
    project.record("--widths", "1", BUG=1).expect("dropped the tolerance from calibration")
    assert project.tolerance() is None


def test_bad_probes_are_discarded_and_harm_nothing(project):
    project.file(
        "conftest.py",
        "from pytest_numgold.rerun import runs; runs._GRACE_SECONDS, runs._PROBE_SLOWDOWN = 3, 1",
    )
    project.write(
        ARITHMETIC
        + """
import time

def test_raises():
    assert_golden(product(A, B))
    1 / (not directed())

def test_picky():
    assert not directed()
    assert_golden(product(A, B))

def test_hangs():
    assert_golden(product(A, B))
    directed() and time.sleep(1000)

def test_crashes():
    assert_golden(product(A, B))
    directed() and os._exit(1)

def test_array():
    assert_golden(product(A, B))
"""
    )
    project.record(*CALIBRATE).expect(
        "discarded the probe 'down' of test_it.py::test_raises: ZeroDivisionError",
        "discarded the probe 'up' of test_it.py::test_hangs: it ran for more than",
        "discarded the probe 'up' of test_it.py::test_crashes",
        passed=5,
    )
    for test in ("raises", "hangs", "crashes"):
        assert project.tolerance(f"test_{test}") is None
    for test in ("array", "picky"):
        assert project.tolerance(f"test_{test}")["source"] == "calibration"


@pytest.mark.parametrize("widths", ["1,2", *thorough("1", "2")])
def test_probes_see_the_earlier_tests(project, widths):
    source = """
@pytest.fixture(scope="module")
def shared():
    return np.random.default_rng(0)

def test_first(shared):
    shared.random(5)

def test_array(shared):
    assert_golden(product(A, shared.random((60, 60))))
"""
    project.write(ARITHMETIC + source).record("--calibrate-goldens", "--widths", widths)
    assert project.tolerance()["source"] == "calibration"
    assert project.tolerance().get("cap", project.tolerance()["atol"]) < 1e-9


def test_the_setting_calibrates_only_what_is_new(project, logs):
    project.write(ARITHMETIC + RESIDUAL).ini("golden_calibrate = true\ngolden_widths = 1")
    project.record(fresh=True)
    assert project.tolerance()["source"] == "calibration"
    (logs / "runs").unlink()
    for arguments in ([], ["--regen-goldens"], ["--add-goldens", "--widths", "2"]):
        project.run(*arguments, fresh=True).expect(passed=1)
    assert (logs / "runs").read_text() == "xxxx"  # the fourth shows that the new bits repeat
    project.record(BUG=1e9, fresh=True)
    assert not project.tolerance().get("near_zero")


def test_adding_a_machine_can_calibrate_an_older_golden(project):
    source = """
def test_array():
    assert_golden(product(A, B)[:, :3] * [1e9, 1e3, 1 + knob("BUG") / 1000])
"""
    project.write(ARITHMETIC + source).record("--widths", "1")
    assert project.tolerance() is None
    project.run("--add-goldens", *CALIBRATE).expect("tightened", passed=1)
    project.run("--widths", "2,3,5").expect(passed=3)
    project.run("--widths", "3", BUG=1).expect("(calibration)", failed=1)


@pytest.mark.thorough
def test_a_measurement_replaces_a_wider_one_where_bits_vary(project):
    source = """
def test_array():
    assert_golden(product(A, B) + 1e9 * knob("BY") - 1e9 * knob("BY"), bitwise=False)
"""
    project.write(ARITHMETIC + source).record(*CALIBRATE, BY=1)
    project.record(*CALIBRATE)
    assert project.tolerance().get("cap", project.tolerance()["atol"]) < 1e-9


@pytest.mark.thorough
def test_16_bits_and_later_cases_have_their_own_noise(project):
    source = """
import torch

@pytest.mark.golden(across="dtype")
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_array(dtype):
    x = torch.tensor(A).to(getattr(torch, dtype))
    assert_golden((x + 100) - 100 + knob("BUG"))
"""
    project.write(ARITHMETIC + source)
    project.run("--regen-goldens").expect("disagrees", passed=2, errors=1)
    project.record(*CALIBRATE)
    [array] = project.entries()["#1"]["arrays"]
    assert 0.25 < array["case_tolerances"]["bfloat16"]["atol"] < 4
    project.run("--widths", "2", "-k", "float64", BUG=1e-9).expect(failed=1, deselected=1)


@pytest.mark.thorough
def test_a_probe_moves_jax_or_says_that_none_did(project):
    pytest.importorskip("jax")
    project.write("""
        import jax.numpy as jnp

        def test_array():
            x = jnp.asarray(np.random.default_rng(0).standard_normal((64, 999), "f4"))
            assert_golden({"moved": jnp.tanh(x @ x.T / 30).sum(0), "copied": jnp.arange(5.0)})
    """).record(*CALIBRATE, fresh=True).expect("#1['copied']", "no probe moved it")
    if platform.machine() == "x86_64":
        assert project.entries()["#1"]["arrays"][1]["tolerance"]["source"] == "calibration"


def test_a_rank_is_refused_at_once(project):
    run = project.write(ARRAY_TEST).run("--regen-goldens", *CALIBRATE, RANK=0, WORLD_SIZE=2)
    assert run.expect("can't take a rank's place").code == pytest.ExitCode.USAGE_ERROR


def test_under_xdist_with_options_of_the_project(project):
    project.file("conftest.py", "def pytest_addoption(parser): parser.addoption('--scale')")
    source = "def test_array(request): assert_golden(A / int(request.config.option.scale))"
    project.write(ARITHMETIC + source)
    project.record(*CALIBRATE, "--scale=3", "-p", "xdist", "-n", "1", "--junitxml=junit.xml")
    assert project.tolerance()["source"] == "calibration"
    assert (project.root / "junit.xml").read_text().count("<testcase") == 1


def test_each_probe_undoes_what_the_conftest_set_up(project):
    project.file(
        "conftest.py",
        """
import shutil, tempfile
def pytest_configure(config): config.work = tempfile.mkdtemp(prefix="work", dir=".")
def pytest_unconfigure(config): shutil.rmtree(config.work)
def pytest_sessionstart(session): session.work = tempfile.mkdtemp(prefix="work", dir=".")
def pytest_sessionfinish(session): shutil.rmtree(session.work)
""",
    )
    project.write("def test_array(): assert_golden(np.arange(9.0) / 7)").record(*CALIBRATE)
    assert project.tolerance()["source"] == "calibration"
    assert not list(project.root.glob("work*"))
