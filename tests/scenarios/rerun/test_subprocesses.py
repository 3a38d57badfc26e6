"""Calibrating tests that write files or start other processes."""

import shutil
import sys

import pytest

from pytest_numgold.runtime.rounding import can_direct_rounding

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround"),
]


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
