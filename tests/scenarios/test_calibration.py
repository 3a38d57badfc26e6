import pytest

from pytest_numgold.runtime.rounding import can_direct_rounding
from support import ARRAY_TEST

pytestmark = pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")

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
    with open("runs", "a") as file:
        file.write("x")
    assert_golden(residual + knob("BUG") * 1e-9)
"""


def test_an_all_noise_result(project):
    project.write(ARITHMETIC + RESIDUAL).record("--widths", "1", fresh=True)
    project.run("--widths", "3").expect("--calibrate-goldens", "floor=", failed=1)
    before = project.entries()["#1"]

    (project.root / "runs").unlink()
    project.run(*CALIBRATE, fresh=True).expect("check elsewhere is empty", passed=1)
    assert (project.root / "runs").read_text() == "xxxx"
    assert project.tolerance()["source"] == "calibration"
    assert project.entries()["#1"]["records"] == before["records"]
    project.run("--widths", "3").expect("closest to their limit", passed=1)
    project.run("--widths", "3", BUG=1).expect("(calibration)", failed=1)

    stored = project.stored()
    project.record("--widths", "1", fresh=True)
    project.record(*CALIBRATE, fresh=True)
    assert project.stored() == stored
    project.record("--widths", "1", BUG=1).expect("dropped the tolerance from calibration")
    assert project.tolerance() is None


def test_small_elements_beside_large_ones_become_visible(project):
    project.write(
        ARITHMETIC
        + """
def test_probabilities():
    weights = np.exp(product(A, B))
    assert_golden(np.maximum(weights / weights.sum(), knob("BUG") * 1e-15))

def test_units():
    assert_golden(product(A, B)[:, :3] * [1e9, 1, 1e-9 * (1 + knob("BUG") / 1000)])

def test_mask():
    logits = product(A, B).astype("f4") + np.float32(knob("BUG") / 100)
    assert_golden(logits + np.where(np.tri(60), 0, -1e9).astype("f4"))
"""
    ).record("--widths", "1")
    project.run("--widths", "3", "-rp", BUG=1).expect(
        "PASSED test_it.py::test_units", passed=2, failed=1
    )
    project.run("--add-goldens", *CALIBRATE).expect("tightened", passed=3)
    project.run("--widths", "2,3,5").expect(passed=9)
    project.run("--widths", "3", BUG=1).expect(failed=3)


def test_rounding_is_told_from_a_threading_bug(project):
    project.write(
        ARITHMETIC
        + RESIDUAL
        + """
def test_dropped_tail():
    # The tail is too light for the rule that applies without a probe.
    terms = TERMS * np.geomspace(1, 1e-5, len(TERMS))
    assert_golden(terms[: len(terms) // width() * width()].sum())

def test_chaos():
    x = np.float64(0.1) + 0.2
    for _ in range(300):
        x = 3.9 * x * (1 - x) if width() == 1 else 3.9 * (x - x * x)
    assert_golden(x)
"""
    )
    run = project.run("--regen-goldens", "--calibrate-goldens", "--widths", "1,8")
    run.expect(
        "teardown of test_dropped_tail", "likely threading bug", "chaotic", passed=6, errors=1
    )
    assert project.widths() == project.widths("test_chaos") == [1, 8]
    assert not list(project.goldens.rglob("test_dropped_tail*"))


def test_bad_probes_are_discarded_and_harm_nothing(project, monkeypatch):
    monkeypatch.setattr("pytest_numgold.plugin.probing._GRACE_SECONDS", 2)
    project.write(
        ARITHMETIC
        + """
import ctypes

def test_raises():
    assert_golden(product(A, B))
    assert not directed(), "picky"

def test_hangs():
    assert_golden(product(A, B))
    directed() and ctypes.PyDLL(None).sleep(100)

def test_crashes():
    assert_golden(product(A, B))
    directed() and os._exit(1)

def test_reshapes():
    assert_golden(product(A, B)[int(directed()):])

def test_unmoved():
    assert_golden([1e9, 1e-9])

def test_array():
    assert_golden(product(A, B))
"""
    )
    project.record(*CALIBRATE).expect(
        "discarded the probe 'down' of test_it.py::test_raises: AssertionError: picky",
        "discarded the probe 'up' of test_it.py::test_hangs: it crashed, or ran for more than",
        "discarded the probe 'up' of test_it.py::test_crashes",
        "discarded the probe 'down': it changed a shape",
        "not calibrated: no probe moved it",
        passed=6,
    )
    for test in ("raises", "hangs", "crashes", "reshapes", "unmoved"):
        assert project.tolerance(f"test_{test}") is None
    assert project.tolerance()["source"] == "calibration"


def test_a_value_that_depends_on_an_earlier_test_is_not_taken_for_noise(project):
    source = "def test_first(): A[:] *= 2\ndef test_array(): assert_golden(product(A, B))"
    project.write(ARITHMETIC + source).record(*CALIBRATE).expect("not calibrated")
    assert project.tolerance() is None


def test_a_flipped_branch_is_not_taken_for_noise(project):
    project.write("""
        def test_array():
            step, growth = knob("STEP", 0.1), 1.0
            for _ in range(int(1 / step)):
                growth += step * growth
            assert_golden(growth + knob("BUG"))
    """).record(*CALIBRATE).expect("that jump is ignored")
    project.run("--widths", "3", BUG=1e-9).expect(failed=1)


def test_under_xdist_with_options_of_the_project(project):
    project.file("conftest.py", "def pytest_addoption(parser): parser.addoption('--scale')")
    source = "def test_array(request): assert_golden(A / int(request.config.option.scale))"
    project.write(ARITHMETIC + source)
    project.record(*CALIBRATE, "--scale=3", "-p", "xdist", "-n", "1", "--junitxml=junit.xml")
    assert project.tolerance()["source"] == "calibration"
    assert (project.root / "junit.xml").read_text().count("<testcase") == 1


def test_a_platform_without_the_call(project, monkeypatch):
    monkeypatch.setattr("pytest_numgold.plugin.probing.can_direct_rounding", lambda: False)
    project.write(ARRAY_TEST).record(*CALIBRATE).expect("no working fesetround")
    assert project.tolerance() is None


def test_a_gpu_result(project, monkeypatch):
    fields = "pytest_numgold.environment.reading.accelerator_fields"
    monkeypatch.setattr(fields, lambda devices: {"device": "cuda"})
    project.write(ARRAY_TEST).record(*CALIBRATE).expect("can't reach a GPU")
    assert project.tolerance() is None
