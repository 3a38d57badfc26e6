"""Calibrating results that rounding scrambles, and those of other processes."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from pytest_numgold.calibration import chaos, noise
from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.differences import Allowance
from pytest_numgold.rerun.children import Inherited, NotingPrograms
from pytest_numgold.runtime.rounding import Rounding, can_direct_rounding
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Leaf

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround"),
]

LORENZ = """
def path(steps):
    x, y, z, rho, regrouped = 1.0, 1.0, 1.0, 28 + knob("RHO"), knob("OTHER")
    for _ in range(steps):
        dy = x * rho - x * z - y if regrouped else x * (rho - z) - y
        x, y, z = x + 0.1 * (y - x), y + 0.01 * dy, z + 0.01 * (x * y - 8 / 3 * z)
        yield x, y, z

def test_path(): assert_golden(np.array([*path(8000)]))
def test_mean(): assert_golden(np.mean([z for _, _, z in path(10_000)]))
"""
ELSEWHERE = ("--widths=2", "--golden-strict")


def test_a_path_is_checked_while_it_can_be_and_a_statistic_gets_samples(project):
    run = project.write(LORENZ).record("--calibrate-goldens", "--widths=1", fresh=True)
    run.expect("grows along axis 0", "up to step", "scrambles 1 test", "1 false alarm in 1,000")
    project.run(*ELSEWHERE, OTHER=1).expect("up to step", passed=2)
    project.run(*ELSEWHERE, "-k", "path", RHO=1e-6).expect("first beyond tolerance", failed=1)
    project.run(*ELSEWHERE, "-k", "mean", RHO=4).expect(failed=1)


def test_a_threading_bug_in_the_first_steps_is_no_chaos(project):
    source = LORENZ.replace(
        'knob("RHO"), knob("OTHER")', '(width() - 1) * knob("RHO"), width() - 1'
    )
    flags = ("--calibrate-goldens", "--widths=1,2", "-k", "path")
    run = project.write(source).run("--regen-goldens", *flags, RHO=1e-3)
    assert run.expect("likely threading bug").code == 1
    project.record(*flags).expect("grows along axis 0")


def test_the_first_steps_of_a_long_path_stay_checked():
    def logistic(x, rate=3.9):
        return Leaf(np.array([x := rate * x * (1 - x) for _ in range(5000)]), "float64")

    first, *probes = (logistic(0.3 + ulps * 2.0**-54) for ulps in (0, -3, 3))
    runs, whole = noise.Runs(first, first, probes, [], []), Allowance(noise.SOURCE, 4.0)
    allowance = chaos.growing(runs, [], whole, 1e-11)
    growth = allowance.growth
    assert growth.atols[np.searchsorted(growth.stops, 20, "right")] <= 1e-6

    def passes(path):
        return Pair(path, first).measure("", allowance, 1.0).tolerated

    assert passes(logistic(0.3 + 2.0**-54)) and not passes(logistic(0.3, rate=3.9 + 1e-9))


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_each_of_several_statistics_has_its_own_allowance(unit):
    draws = np.random.default_rng(0).normal([700, 0.5, 0.4, 0], [1, 0.01, 0, 0], (30, 4)) * unit
    first, other, *samples = (Leaf(x, "float64") for x in draws)
    assert chaos.is_scrambled(first, samples[:3], 0)
    allowance = chaos.sampled(first, samples, 1e-8 * unit)

    def passes(shift):
        moved = Leaf(other.array + np.array(shift) * unit, "float64")
        return Pair(moved, first).measure("", allowance, 700 * unit).tolerated

    assert passes(0) and passes([0, 0, 0, 1])
    assert not passes([0, 0.5, 0, 0]) and not passes([0, 0, 1e-6, 0])


def test_probes_that_share_a_file_neither_read_each_others_nor_leave_theirs(project, tmp_path):
    files = [project.root / "out.txt", tmp_path / "out.txt"]
    project.write(f"""
        import pathlib, time
        def test_array():
            paths = [pathlib.Path("out.txt"), pathlib.Path({str(files[1])!r})]
            own = os.getcwd() + str(os.getpid())
            [path.write_text(own) for path in paths]
            time.sleep(0.2)
            assert_golden(np.linspace(1, 2, 50) / 3 + any(x.read_text() != own for x in paths))
    """).record("--calibrate-goldens")
    assert project.tolerance()["atol"] < 1e-10
    assert all(file.read_text().startswith(str(project.root)) for file in files)


@pytest.mark.parametrize(
    ("options", "variables", "is_reached"),
    [(["-u"], {}, True), (["-u", "-I"], {}, False), ([], {"PYTHONPATH": "."}, False)],
)
def test_a_python_that_skips_the_probe_is_named(options, variables, is_reached):
    with NotingPrograms(Inherited(Rounding("up"))) as unreached:
        command = [sys.executable, *options, "-c", "x = 1.0; exit(x + 1e-30 > x)"]
        code = subprocess.call(command, env=os.environ | variables)
    assert bool(code) == is_reached == (not unreached)


def test_the_rate_of_false_alarms_for_normal_noise():
    draws = np.random.default_rng(0).standard_normal((1000, chaos.SAMPLES + 4))
    limits = [
        chaos.sampled(*(x := [Leaf(np.array(n), "float64") for n in row])[:1], x[1:], 0).atol
        for row in draws
    ]
    gaps = np.abs(
        np.random.default_rng(1).standard_normal((1000, 500)) * np.sqrt(2) + [[[0]], [[10]]]
    )
    alarms = (gaps > np.array(limits)[:, None]).mean(axis=(1, 2))
    assert alarms[0] < 1 / 500 and alarms[1] > 0.99


@pytest.mark.parametrize(("other", "is_one_mode"), [(0.3, True), (-0.02, True), (0.002, False)])
def test_a_move_in_one_direction_alone_is_no_amplified_error(other, is_one_mode):
    shape = np.random.default_rng(0).standard_normal(500) * 1e-5
    first, up, down = (Leaf(1 + factor * shape, "float64") for factor in (0, 1, other))
    scale = noise.Scale(float_format("float64"), 1e-11, 1.0)
    found = noise.measure_noise(noise.Runs(first, first, [down, up], [], []), scale)
    assert found.is_one_mode == is_one_mode
    assert noise.widened(found, 1e-11).atol > 1.5 * np.abs(shape).max()


CANCELS = "sum((n / 7 + 1e6) - 1e6 for n in range(99)) - 693"


def test_the_probes_reach_a_new_python(project):
    project.write(f"""
        import subprocess, sys
        def test_array():
            command = [sys.executable, "-c", "print(({CANCELS}).hex())"]
            assert_golden(float.fromhex(subprocess.check_output(command, text=True)) + 1e-3)
    """)
    run = project.record("--calibrate-goldens", fresh=True)
    assert "no probe" not in run and project.tolerance()["atol"] > 1e-10


@pytest.mark.skipif(not shutil.which("echo"), reason="needs echo")
def test_another_program_is_named_and_its_tolerance_is_not_tightened(project):
    project.write("""
        import subprocess
        def test_array():
            printed = subprocess.check_output(["echo", "0.1 1e-14"])
            assert_golden(np.array(printed.split(), float) / 3)
    """).record("--calibrate-goldens").expect("no probe reaches the program echo")
    assert project.tolerance()["atol"] >= 1e-11 / 30


@pytest.mark.skipif(sys.platform != "linux", reason="other systems lack some start methods")
def test_workers_follow_the_width_under_every_start_method(project):
    project.file("work.py", "import os\ndef width(): return int(os.environ['OMP_NUM_THREADS'])")
    project.write("""
        import multiprocessing, work
        @pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
        def test_a(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.apply(work.width) == width()
    """).run("--widths=1,2,3", fresh=True).expect(passed=9)
