"""Probes that are forked from a process which has imported the libraries already."""

import os
import shutil
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_numgold.runtime.rounding import can_direct_rounding
from support import is_running, started, thorough, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="probes are forked on Linux only"),
    pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround"),
]

CALIBRATE = ("--calibrate-goldens", "--widths", "1")
LIBRARY = """
import os
import numpy as np

def log(name):
    with open(os.path.join(os.environ["LOGS"], name), "a") as file:
        print(os.getpid(), file=file)

log(".imports")
SCALE = float(os.environ.get("SCALE", 1))

def residual():
    log(".calls")
    a, b = np.random.default_rng(0).standard_normal((2, 30, 30))
    return SCALE * (a @ np.linalg.solve(a, b) - b)
"""
TEST = """
import library

def test_array():
    assert_golden(library.residual())
"""
THREAD = "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
PROBES = (3, 4)  # down, up and portable, and the repeat unless that has shown it


@pytest.fixture
def install(project, logs, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.root / "site-packages"), prepend=os.pathsep)

    def install(on_import=""):
        return project.file("site-packages/library.py", LIBRARY + on_import)

    return install


def log_file(name):
    return Path(os.environ["LOGS"], name)


def logged(name):
    return set(log_file(name).read_text().split())


def forks():
    """The processes that called the library without having imported it."""
    return logged(".calls") - logged(".imports")


def calibrate(project, *flags, **variables):
    """From nothing. Returns the stored files."""
    shutil.rmtree(project.goldens, ignore_errors=True)
    log_file(".imports").write_text("")
    log_file(".calls").write_text("")
    assert "discarded" not in project.record(*CALIBRATE, *flags, fresh=True, **variables)
    assert project.tolerance()["source"] == "calibration"
    return project.stored()


@pytest.mark.parametrize(
    "flags", [[], *thorough(["-p", "xdist", "-n", "1"])], ids=["serial", "xdist"]
)
def test_forks_share_their_imports_and_measure_the_same(install, flags):
    project = install().write(TEST)
    forked = calibrate(project, *flags)
    assert len(forks()) in PROBES
    assert calibrate(install(THREAD), *flags) == forked
    assert not forks()


@pytest.mark.parametrize(
    "on_import",
    ["data = open(__file__)", *thorough("import tempfile\ntempfile.mkdtemp(dir='.')")],
    ids=["file", "folder"],
)
def test_no_probe_is_forked_after_an_import_that_forks_cant_share(install, on_import):
    project = install(on_import).write(TEST)
    calibrate(project)
    assert not forks()


@pytest.mark.thorough
def test_a_library_that_is_configured_before_its_import(install):
    project = install().write(TEST)
    expected = calibrate(project, SCALE=2**20)
    project.write("""
        def test_array(monkeypatch):
            monkeypatch.setenv("SCALE", str(2**20))
            import library
            assert_golden(library.residual())
    """)
    assert calibrate(project) == expected


def test_a_value_whose_bits_cant_vouch_for_a_fork_gets_new_processes(install):
    project = install().write(TEST.replace("residual()", "residual(), bitwise=False"))
    calibrate(project)
    assert not forks()


def test_a_library_may_import_a_plugin_while_warnings_are_errors(install):
    project = install("import plugin").file("site-packages/plugin.py", "").write(TEST)
    project.ini("filterwarnings = error").file("conftest.py", "pytest_plugins = ['plugin']")
    calibrate(project)
    assert len(forks()) in PROBES


@pytest.mark.skipif(not find_spec("numba"), reason="needs numba")
def test_a_pool_that_is_fixed_at_import(project, logs):
    project.write("""
        import numba
        def test_array():
            assert numba.get_num_threads() == width()
            assert_golden(nudged(np.sqrt(np.arange(1.0, 50)), width()))
    """)
    calibrate(project, "--widths", "1,3")
    assert project.widths() == [1, 3]


HANG = """
def hang(where):
    with open(os.path.join(os.environ["LOGS"], ".imports")) as file:
        is_probe = file.readline().strip() != str(os.getpid())
    if is_probe and where == os.environ["HANG"]:
        log("hanging")
        __import__("time").sleep(100)

hang("import")
"""
SLOW_START = """
import os, sys, time

def outlast_pytest(event, arguments):
    if event == "import" and arguments[0].endswith("rerun.fork"):
        parent = os.getppid()
        with open(os.path.join(os.environ["LOGS"], "hanging"), "a") as file:
            print(os.getpid(), file=file)
        while os.getppid() == parent != 1:
            time.sleep(0.05)

sys.addaudithook(outlast_pytest)
"""


def assert_all_processes_end(project, hanging, stop):
    project.write(TEST + "    library.hang('probe')\n")
    log_file("hanging").touch()
    with started("--regen-goldens", *CALIBRATE, HANG=hanging) as run:
        wait_for(lambda: logged("hanging"))
        run.send_signal(getattr(signal, stop))
        wait_for(lambda: run.poll() is not None)
    assert run.returncode == {"SIGINT": 2, "SIGKILL": -9}[stop]
    processes = logged(".imports") | logged("hanging")
    wait_for(lambda: not any(map(is_running, processes)))
    assert not list(project.goldens.rglob("test_array*"))


@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
@pytest.mark.parametrize("hanging", ["import", "probe"])
def test_no_process_is_left_behind(install, hanging, stop):
    assert_all_processes_end(install(HANG), hanging, stop)


def test_pytest_is_killed_while_a_fork_server_starts(install):
    project = install(HANG).file("site-packages/sitecustomize.py", SLOW_START)
    assert_all_processes_end(project, "import", "SIGKILL")
