import os
import signal
import socket
import sys
from xml.etree import ElementTree

import pytest

from support import FINDER, MACHINE_HOOK, is_running, started, thorough, wait_for

pytestmark = pytest.mark.slow


MODEL = "import numpy as np\n\ndef f():\n    return np.linspace(1, 2, 100)\n"
MOVED = MODEL.replace("100)", "100) * (1 + 2**-50)")
TEST = """
def test_array():
    from model import f
    with open(os.environ["LOG"], "a") as log:
        log.write("x")
    assert_golden(f())
"""
AGAINST = ("--golden-against", "main")


@pytest.fixture
def log(logs, monkeypatch):
    monkeypatch.setenv("LOG", str(file := logs / "runs"))
    return file


@pytest.fixture
def branch(project, log, monkeypatch):
    """Goldens from another machine are on main, and a branch is checked out."""

    def start(test=TEST, model="model.py", *flags, **options):
        project.file("conftest.py", MACHINE_HOOK).file(model, MODEL).write(test)
        project.record(*flags, **options)
        project.commit().git("switch", "-c", "work")
        monkeypatch.setenv("MACHINE", "b")
        log.write_text("")
        return project

    return start


def test_bits_below_the_tolerance_fail_on_an_unrecorded_machine(branch, log):
    project = branch(TEST, "model.py", "--widths=1,2")
    label = f"main ({project.git('rev-parse', 'main').stdout[:8]})"
    project.run(*AGAINST, "--widths=1,2").expect(
        f"2 bitwise against {label}", "2 checks: 2 bitwise", passed=2
    )
    assert log.read_text() == "x" * 4  # the base ran once at each width

    project.file("model.py", MOVED).git("add", "model.py")
    before = project.stored(), project.git("status", "--porcelain").stdout
    project.run().expect(passed=1)
    run = project.run(*AGAINST, "--widths=1", "--golden-report=.git/report.html")
    run.expect(f"the code moved the bits of '#1' since {label}", "ulps", failed=1)
    assert "--accept-goldens" in run
    assert (project.stored(), project.git("status", "--porcelain").stdout) == before


def test_the_base_is_the_merge_base_and_the_stored_golden_still_counts(branch):
    project = branch().commit()
    project.git("switch", "main")
    project.file("model.py", MODEL.replace("1, 2", "1, 3")).commit()
    project.run(*AGAINST).expect("failed the tolerance check", "the same bits here", failed=1)
    project.git("switch", "work")
    project.run(*AGAINST, "-p", "xdist", "-n", "2").expect("1 bitwise against", passed=1)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--regen-goldens", ["1 not compared with main", "the golden was recorded again"]),
        ("--accept-goldens", ["1 moved by rounding since main", "the change was accepted"]),
    ],
)
def test_an_intended_change_gets_its_usual_check_until_it_is_merged(branch, flag, words):
    project = branch().file("model.py", MODEL.replace("100)", "100) * (1 + 2**-52)"))
    project.run(flag).expect(passed=1)
    project.run(*AGAINST, MACHINE="c").expect(*words, passed=1)
    project.commit().git("branch", "-f", "main")
    project.file("model.py", MODEL).run(*AGAINST, MACHINE="c").expect("code moved", failed=1)


def test_adding_a_record_is_no_intended_change(branch):
    project = branch().file("model.py", MOVED)
    project.run("--add-goldens").expect(passed=1)
    project.run(*AGAINST).expect("code moved", failed=1)


@pytest.mark.thorough
def test_bits_that_moved_only_on_another_machine_can_be_accepted_here(branch):
    there = "import os\n" + MODEL.replace("100)", "100) + 2**-50 * (os.environ['MACHINE'] == 'b')")
    project = branch().file("model.py", there)
    project.run(*AGAINST).expect("code moved", failed=1)
    project.run("--accept-goldens", MACHINE="a").expect("1 accepted", passed=1)
    project.run(*AGAINST).expect("the change was accepted", passed=1)


def test_what_the_base_cant_answer_is_counted(branch):
    needs_data = "def test_data(): assert_golden(len(open('data.bin').read()))\n"
    needs_data += "def test_code(): assert_golden(len(open('built.pyc').read()))\n"
    varying = "def test_varying(): assert_golden(1.0, bitwise=False)\n"
    project = (
        branch().file(".gitignore", "*.bin\n*.pyc").file("data.bin", "abc").file("built.pyc", "")
    )
    project.write(TEST + needs_data + varying).record(MACHINE="a")
    project.commit().git("branch", "-f", "main")
    project.write("def test_new(): assert_golden(2.0)", "test_new.py").record("test_new.py")
    project.run(*AGAINST, "test_new.py::test_new", project.root / "test_it.py").expect(
        "3 bitwise against",
        "the test or assertion is new",
        "the test can't run there",
        "test_it.py::test_code: FileNotFoundError",
        passed=4,
        failed=1,
    )


def test_a_base_that_cant_start_shows_why(branch):
    project = branch().file("conftest.py", "import gone_library").commit()
    project.git("branch", "-f", "main")
    project.file("conftest.py", MACHINE_HOOK).run(*AGAINST).expect(
        "0 bitwise against", "it wasn't compared with main", "named 'gone_library'", failed=1
    )


def test_a_value_that_doesnt_repeat_isnt_blamed_on_the_code(branch):
    project = branch("def test_array(): assert_golden(os.getpid() * 1.0, tol=1e6)")
    assert "code moved" not in project.run(*AGAINST).expect("varies from run to run", failed=1)


def test_state_from_an_earlier_test_or_a_stale_cache_is_no_false_alarm(branch):
    project = branch(
        "X = [1.0]\ndef test_first(): X[0] += 2**-50\n"
        "def test_array(): assert_golden(nudged(X[0], knob('ULPS')))"
    )
    project.run(*AGAINST).expect("1 bitwise against", passed=2)
    project.run(*AGAINST, ULPS=3).expect("1 bitwise against", passed=2)


@pytest.mark.parametrize("way", ["finder", "absolute", *thorough("PYTHONPATH", "ini", "pth")])
def test_the_base_runs_its_own_source_however_that_is_found(
    project, branch, way, tmp_path_factory, monkeypatch
):
    site, source = tmp_path_factory.mktemp("site"), str(project.root / "src")
    startup = {
        "pth": f"import sys; sys.path.append({source!r})",
        "finder": FINDER.format(source=source),
    }
    (site / "sitecustomize.py").write_text(startup.get(way, ""))
    monkeypatch.setenv("PYTHONPATH", source if way == "PYTHONPATH" else str(site), os.pathsep)
    project.ini("pythonpath = src" if way == "ini" else "")
    test = f"import sys; sys.path.insert(0, {source!r})\n" * (way == "absolute") + TEST
    in_subprocess = """
def test_subprocess():
    import subprocess, sys
    command = [sys.executable, "-c", "import model; print(model.f()[0])"]
    assert_golden(float(subprocess.check_output(command)))
"""
    reaches_subprocesses = way in ("PYTHONPATH", "pth", "finder")
    branch(test + in_subprocess * reaches_subprocesses, "src/model/__init__.py", fresh=True)
    project.file("src/model/__init__.py", MOVED)
    project.run(*AGAINST, fresh=True).expect("code moved", failed=1 + reaches_subprocesses)


def test_a_project_in_a_subfolder_with_a_generated_version(project, log, monkeypatch):
    project.ini("", "a").file("a/model.py", "import _version\n" + MODEL)
    project.file(".gitignore", "_version.py").file("a/_version.py", "").write(TEST, "a/test_it.py")
    monkeypatch.chdir(project.root / "a")
    project.record()
    project.commit().file("a/model.py", MOVED)
    project.run(*AGAINST, "--golden-mode=tolerance").expect("code moved", failed=1)


def test_an_installed_copy_gives_way_to_the_base_and_must_be_up_to_date(
    project, branch, tmp_path_factory, monkeypatch
):
    (site := tmp_path_factory.mktemp("site")).joinpath("model.py").write_text(MODEL)
    monkeypatch.setenv("PYTHONPATH", str(site), os.pathsep)
    branch(TEST, "src/model.py", fresh=True)
    project.file("src/model.py", MOVED)
    run = project.run(*AGAINST, fresh=True).expect("installed copy of src/model.py", failed=1)
    assert "1 bitwise against" not in run
    (site / "model.py").write_text(MOVED)
    project.run(*AGAINST, "--golden-mode=tolerance", fresh=True).expect("code moved", failed=1)


def test_code_that_is_run_by_its_path_is_refused(project, branch):
    path = str(project.root / "model.py")
    branch(f"import runpy\ndef test_array(): assert_golden(runpy.run_path({path!r})['f']())")
    project.run(*AGAINST).expect("model.py from the working tree", failed=1)


def test_a_missing_history_is_named_with_its_cure(project, tmp_path_factory, monkeypatch):
    project.write(TEST)
    assert project.run(*AGAINST).expect("needs a git repository", "base.json").code == 4
    project.commit().git("switch", "-c", "work")
    assert project.run("--golden-against=mian").expect("no revision 'mian'").code == 4
    assert project.run(*AGAINST, "--regen-goldens").expect("leave out").code == 4
    clone = tmp_path_factory.mktemp("clone")
    project.commit().git("clone", "--depth=1", project.root.as_uri(), clone)
    monkeypatch.chdir(clone)
    assert project.run(*AGAINST).expect("git fetch --unshallow").code == 4


def test_a_report_stands_in_for_the_base(branch):
    project, report = branch(), ("--golden-against", "base.json", "--widths=1")
    project.run("--golden-report=base.json", "--widths=1").expect(passed=1)
    project.run(*report).expect("1 bitwise against base.json", passed=1)
    assert project.run(*report, MACHINE="c").expect("project.machine b -> c").code == 4
    project.run(*report, "--widths=2").expect("another environment (width 1 -> 2)", failed=1)
    project.file("model.py", MOVED).run(*report).expect("code moved", failed=1)
    project.run("--accept-goldens", "--widths=1").expect(passed=1)
    project.run(*report).expect("the change was accepted", passed=1)
    assert project.file("base.json", "{}").run(*report).expect("can't read").code == 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("stop", "code"),
    [("SIGINT", 2), ("SIGKILL", -9), pytest.param("SIGTERM", -15, marks=pytest.mark.thorough)],
)
def test_nothing_is_left_behind_even_inside_a_c_loop(branch, log, tmp_path_factory, stop, code):
    hang = """
    import subprocess
    if "HANG" in os.environ:
        sleeper = subprocess.Popen(["sleep", "100"])
        with open(os.environ["LOG"], "w") as log:
            log.write(f"{os.getpid()} {sleeper.pid}")
        sum(range(10**12))
    """
    branch(f"def test_array():{hang}assert_golden(1.0)").write(
        "def test_array(): assert_golden(1.0)"
    )
    scratch = tmp_path_factory.mktemp("scratch")
    with started(*AGAINST, HANG="1", TMPDIR=str(scratch)) as run:
        wait_for(log.read_text)
        assert list(scratch.iterdir())
        run.send_signal(getattr(signal, stop))
    assert run.returncode == code
    wait_for(lambda: not any(map(is_running, log.read_text().split())))
    wait_for(lambda: not list(scratch.iterdir()))


def test_the_base_shares_no_port_lock_mock_or_timeout_with_the_tests(branch, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, lock = free.getsockname()[1], tmp_path_factory.mktemp("lock") / "lock"
    project = branch(f"""
        import filelock, socket, time
        STATE = [1.0]

        @pytest.fixture(scope="session")
        def server():
            with socket.create_server(("127.0.0.1", {port})), filelock.FileLock({str(lock)!r}):
                yield

        def test_first(server):
            STATE[0] += 2**-50

        def test_array(server, monkeypatch):
            monkeypatch.setattr("subprocess.Popen", None)
            assert_golden(STATE[0])
    """)
    slow = "\nimport time\ntime.sleep(0.6 * ('NUMGOLD_CHECKOUT' in os.environ))"
    project.file("conftest.py", MACHINE_HOOK + slow).commit().git("branch", "-f", "main")
    flags = ("-p", "timeout", "--timeout=0.5")
    project.run(*AGAINST, *flags).expect("1 bitwise against", passed=2)


def test_each_run_asks_the_base_anew(branch, tmp_path_factory):
    """The base reads a switch from outside, which the branch has made the default."""
    (data := tmp_path_factory.mktemp("data") / "k").write_text("1")
    model = f"{MODEL[:-1]} + 2**-50 * SWITCH\n"
    project = branch().file("model.py", model.replace("SWITCH", f"int(open({str(data)!r}).read())"))
    project.commit().git("branch", "-f", "main")
    project.file("model.py", model.replace("SWITCH", "1"))
    project.run(*AGAINST).expect("1 bitwise against", passed=1)
    data.write_text("0")
    project.run(*AGAINST).expect("code moved", failed=1)


def test_a_crashed_worker_costs_only_its_own_test(branch):
    project = branch(TEST + "def test_crash(): knob('CRASH') and os._exit(1)").file(
        "model.py", MOVED
    )
    project.run(*AGAINST, "-p", "xdist", "-n", "1", CRASH=1).expect("code moved", failed=2)


def test_a_golden_that_was_moved_is_compared_with_its_old_test(branch):
    marks = "@pytest.mark.golden(across='n')\n@pytest.mark.parametrize('n', [1, 2])"
    source = marks + TEST.replace("test_array()", "test_array(n)")
    project = branch(source).write(source.replace("test_array", "test_new"), "test_other.py")
    (project.root / "test_it.py").unlink()
    assert project.numgold("mv", "test_it.py::test_array", "test_other.py::test_new")[0] == 0
    project.file("model.py", MOVED).run(*AGAINST, "test_other.py").expect("code moved", failed=2)


def test_a_late_failure_counts_once_everywhere_and_holds_back_a_recording(branch):
    project = branch(TEST + "def test_fine(): assert_golden(1)").file("model.py", MOVED)
    before = project.path().read_bytes()
    run = project.run(*AGAINST, "--add-goldens", "--junitxml=.git/junit.xml")
    run.expect("assert_golden(f())", "not recorded, since it failed", failed=1, passed=1)
    assert project.path().read_bytes() == before
    suite = ElementTree.parse(project.root / ".git/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    cases = sorted((x.get("name"), x.find("failure") is not None) for x in suite.iter("testcase"))
    assert cases == [("test_array", True), ("test_fine", False)]
    project.run("--lf").expect(passed=1)


def test_a_failure_beyond_tolerance_is_blamed_on_the_code_and_not_the_machine(branch):
    project = branch().file("model.py", MODEL.replace("1, 2", "1, 3"))
    run = project.run(*AGAINST).expect("It would fail the tolerance too", failed=1)
    assert "the code moved the bits of '#1' since main" in run.message[0]
    assert "isn't recorded" not in run


def test_the_bits_of_the_base_stand_in_for_a_check_that_would_be_empty(branch):
    project = branch("def test_array(): assert_golden([1.0, 2.0], tol=2)")
    project.run().expect("zeros or unrelated values", failed=1)
    assert "zeros" not in project.run(*AGAINST).expect(passed=1)
    project.run("--accept-goldens", "-o", "golden_strict=false").expect(passed=1)
    project.run(*AGAINST, MACHINE="c").expect("1 bitwise against", passed=1)
    project.write("def test_array(): assert_golden([1.0, 3.0], tol=2)").record()
    project.run(*AGAINST, MACHINE="c").expect("zeros or unrelated", failed=1)


def test_a_base_that_hangs_is_stopped_and_torn_down(branch, log, monkeypatch):
    for name in ("_GRACE_SECONDS", "_BASE_GRACE_SECONDS", "_SLOWDOWN", "_BASE_SLOWDOWN"):
        monkeypatch.setattr(f"pytest_numgold.rerun.runs.{name}", 0.3)
    project = branch("""
        import time
        @pytest.fixture(scope="session")
        def resource():
            yield
            with open(os.environ["LOG"], "a") as log:
                log.write("x")

        def test_array(resource):
            time.sleep(100 * ("NUMGOLD_CHECKOUT" in os.environ))
            assert_golden(1.0)
    """)
    project.run(*AGAINST).expect("it ran for more than", failed=1)
    assert log.read_text() == "xxx"


def test_the_base_copes_with_mocks_a_live_pool_and_a_late_skip(branch):
    project = branch(
        """
        from concurrent.futures import ProcessPoolExecutor
        from unittest import mock
        from model import f
        POOL = ProcessPoolExecutor(1)

        def test_array():
            assert POOL.submit(abs, -1).result() == 1
            with mock.patch("json.dumps"):
                open("pytest.ini").close()
            assert_golden(f())
            knob("SKIP") and pytest.skip()
    """,
        fresh=True,
    )
    project.file("model.py", MOVED).run(*AGAINST, SKIP=1, fresh=True).expect("code moved", failed=1)


def test_a_report_follows_a_golden_that_was_moved(branch):
    project = branch()
    project.run("--golden-report=base.json").expect(passed=1)
    project.write(TEST.replace("test_array", "test_new")).file("model.py", MOVED)
    assert project.numgold("mv", "test_it.py::test_array", "test_it.py::test_new")[0] == 0
    project.run("--golden-against=base.json").expect("code moved", failed=1)
