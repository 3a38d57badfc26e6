"""With no ini file, right code passes on another machine, and wrong code fails there."""

import pytest

from pytest_numgold.runtime.rounding import can_direct_rounding
from support import ARRAY_TEST, MACHINE_HOOK

pytestmark = pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround")

# ORDER stands for another machine's order of summation. Each test has a bug that BUG turns on.
TESTS = """
A = np.random.default_rng(0).random((50, 50))
BUG, ORDER = knob("BUG"), int(knob("ORDER"))

def test_residual():
    inverse = np.linalg.inv(A.T).T if ORDER else np.linalg.inv(A)
    assert_golden(A @ inverse - np.eye(50) + 1e-6 * BUG)

def test_losses():
    rows = np.roll(A, ORDER, axis=1).astype("f4")
    assert_golden([float(row.cumsum()[-1]) * (1 + 2**-10 * BUG) for row in rows])

def test_one_loss():
    assert_golden(float(np.roll(A, ORDER).astype("f4").cumsum()[-1]) * (1 + 2**-10 * BUG))

def test_chaotic_path():
    path, rate = [0.3], 3.9 + 1e-7 * BUG
    for _ in range(300):
        x = path[-1]
        path.append(rate * (x - x * x) if ORDER else rate * x * (1 - x))
    assert_golden(path)

def test_exact_spectrum():
    assert_golden([0.5, 0.25, 1e-12 if BUG else 1e-30])

def test_exact_and_only_a_little_smaller():
    assert_golden([1.0, 0.0, 1.00001e-7 if BUG else nudged(1e-7, ORDER).item()])

def test_exact_fraction_that_fits_float32():
    assert_golden(1234567 / 2**20 + 2**-30 * BUG)

def test_skipped_device():
    assert_golden(1.5 + BUG, "cpu")
    if ORDER:
        pytest.skip("needs a GPU")
    assert_golden(1.5, "cuda")
"""


def test_right_code_passes_elsewhere_and_each_bug_fails(project):
    project.without_settings().file("conftest.py", MACHINE_HOOK).write(TESTS)
    assert "not calibrated" not in project.record(fresh=True)
    assert project.run(MACHINE="b", ORDER=1).expect(": 0 bitwise", passed=7, skipped=1).code == 0
    project.run(MACHINE="b", BUG=1).expect(failed=8)
    before = project.stored()
    project.run("--accept-goldens", BUG=1).expect(failed=8)
    assert project.stored() == before
    # A setting that is loosened later applies, although the tolerance was measured.
    looser = ("-o", "golden_tolerances=float64=1e-2", "-k", "losses or spectrum")
    project.run(*looser, MACHINE="b", BUG=1).expect(passed=2, deselected=6)


def test_unseeded_values_are_refused(project):
    run = (
        project.without_settings()
        .write("""
        rng = np.random.default_rng()
        def test_floats(): assert_golden(rng.random(9))
        def test_varying_floats(): assert_golden(rng.random(9), bitwise=False)
        def test_varying_integers(): assert_golden(rng.integers(1000, size=9), bitwise=False)
    """)
        .run("--regen-goldens", fresh=True)
    )
    run.expect("varies from run to run", "seed", passed=3, errors=3)
    assert not project.stored()


def test_an_accepted_golden_passes_against_its_base_only_if_it_moved_by_rounding(project):
    model = "import numpy as np\ndef f(): return np.linspace(1, 2, 50) / 7 * 1.5"
    against = ("--golden-against=main", "--golden-mode=tolerance")
    project.file("model.py", model).write(
        "import model\ndef test_array(): assert_golden(model.f())"
    )
    project.record(fresh=True)
    project.commit().file("model.py", model.replace("/ 7 * 1.5", "* 1.5 / 7"))
    project.run("--accept-goldens").expect("1 accepted", passed=1)
    project.run(*against, fresh=True).expect("1 moved by rounding since main", passed=1)
    project.file("model.py", model.replace("1.5", "1.500000000003"))
    run = project.run(*against, fresh=True).expect("covers only rounding", "changed: ", failed=1)
    assert "--accept-goldens" not in run


def test_a_report_vouches_for_an_accepted_golden_only_near_its_reference(project):
    project.write(ARRAY_TEST).record()
    project.run("--golden-report=base.json").expect(passed=1)
    for ulps, outcome in ((2, "passed"), (9000, "failed")):
        project.run("--accept-goldens", ULPS=ulps).expect(passed=1)
        project.run("--golden-against=base.json", ULPS=ulps).expect(**{outcome: 1})


def test_nans_replace_a_golden_only_once_it_is_deleted(project):
    project.write(ARRAY_TEST).record()
    before = project.stored()
    refused = project.run("--regen-goldens", SHIFT="nan").expect("has NaNs", passed=1, errors=1)
    assert project.stored() == before
    project.paste(refused)
    project.record(SHIFT="nan").expect("1 added")
