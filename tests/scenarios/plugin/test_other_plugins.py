import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import execnet
import pytest

pytestmark = pytest.mark.slow


XDIST = ("-p", "xdist")
SUITE = """
def test_loads_a_library():
    import scipy.linalg

@pytest.mark.xdist_group("one")
@pytest.mark.parametrize("size", [3, 100, 200_000])
def test_array(size):
    assert_golden(np.linspace(1, 2, size) + knob("SHIFT") + (width() > 1) * 1e-10)
"""
WIDTHS = ("--widths", "1,3")


@pytest.fixture
def serial(project):
    """What a serial recording stores. The folder is then removed."""
    project.ini("markers = xdist_group")
    project.write(SUITE).record(*WIDTHS, fresh=True)
    stored = project.stored()
    shutil.rmtree(project.goldens)
    return stored


@pytest.mark.thorough
def test_every_scheduler_stores_the_bytes_of_a_serial_run(project, serial):
    for scheduler in ("load", "loadscope", "loadfile", "loadgroup", "worksteal", "each"):
        project.record(*WIDTHS, *XDIST, "-n", "2", "--dist", scheduler)
        assert project.stored() == serial, scheduler
        shutil.rmtree(project.goldens)


def test_checking_and_pruning_under_xdist(project):
    project.write(SUITE + "def test_old(): assert_golden(1)").record(*WIDTHS, *XDIST, fresh=True)
    project.write(SUITE)
    run = project.run(*WIDTHS, *XDIST, "-n", "2", "--prune-goldens", "--junitxml=junit.xml")
    run.expect("6 checks: 6 bitwise", "deleted test_it.py::test_old", passed=8)
    assert len(list(project.goldens.glob("test_it/*.json"))) == 3
    assert "digest" not in (project.root / "junit.xml").read_text()


def test_a_crashed_worker_costs_only_its_test(project, serial):
    project.write(
        SUITE + "def test_crash(): assert_golden(np.ones(99)); width() == 1 or os._exit(1)"
    )
    project.run("--regen-goldens", *WIDTHS, *XDIST, "-n", "2").expect(passed=9, failed=1)
    assert project.stored() == serial


@pytest.fixture
def far_away(project, tmp_path_factory):
    """A copy of the tests, without the goldens."""
    folder = tmp_path_factory.mktemp("far_away")
    for name in ("pytest.ini", "test_it.py"):
        shutil.copy(project.root / name, folder)
    return folder


def test_a_worker_in_another_folder(project, serial, far_away):
    worker = (*WIDTHS, *XDIST, "-d", "--tx", f"popen//chdir={far_away}")
    project.record(*worker)
    assert project.stored() == serial
    assert not (far_away / "goldens").exists()
    project.run(*worker, "--widths", "1,2").expect("3 bitwise, 3 by tolerance", passed=8)
    project.run(*worker, SHIFT=1).expect("a constant offset", passed=2, failed=6)


def test_a_socket_worker(project, serial, far_away):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    script = Path(execnet.__file__).parent / "script" / "socketserver.py"
    command = [sys.executable, "-u", script, address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=far_away) as server:
        try:
            server.stdout.readline()
            project.record(*WIDTHS, *XDIST, "-d", "--tx", f"socket={address}//chdir={far_away}")
        finally:
            server.kill()
    assert project.stored() == serial


def test_a_worker_is_kept_inside_the_folder(tmp_path):
    from pytest_numgold.rerun.remote import answer
    from pytest_numgold.store.files import Files

    areas = SimpleNamespace(files=Files(tmp_path / "inside"), staging=Files(tmp_path / "inside"))
    assert "outside" in answer(areas, "staging", "append", "../escaped", b"x")[0]
    assert "only write to the staging" in answer(areas, "goldens", "append", "a", b"x")[0]
    assert not list(tmp_path.iterdir())


def test_random_order_and_timeouts(project, serial):
    project.record(*WIDTHS, "-p", "randomly", "-p", "timeout", "--timeout=60", fresh=True)
    assert project.stored() == serial


def test_a_test_that_times_out_is_not_recorded(project):
    project.write("import time\ndef test_a(): assert_golden(1); time.sleep(30)")
    project.run("--regen-goldens", "-p", "timeout", "--timeout=1").expect(failed=1)
    assert not project.goldens.exists()


def test_a_rerun_records_the_attempt_that_passed(project):
    project.write("""
        attempts = []

        def test_array():
            attempts.append(1)
            assert_golden(len(attempts) % 2)
            assert len(attempts) % 2 == 0
    """).record(*WIDTHS, "-p", "rerunfailures", "--reruns=1")
    assert (project.entries()["#1"]["arrays"][0]["values"], project.widths()) == ([0], [1, 3])


def test_a_failed_subtest_records_nothing(project):
    project.write("""
        import unittest

        class Case(unittest.TestCase):
            def test_parts(self):
                for n in range(3):
                    with self.subTest(n=n):
                        assert_golden(n)
                        assert n != knob("BAD", -1)
    """)
    assert project.run("--regen-goldens", BAD=1).code == 1
    assert not project.goldens.exists()
    project.record()
    project.run().expect("3 checks: 3 bitwise")
