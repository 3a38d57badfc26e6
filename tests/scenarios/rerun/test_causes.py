"""`--golden-explain` on tests that have failed."""

import json
import re
import sys

import pytest

from pytest_numgold.runtime.rounding import can_direct_rounding
from support import MACHINE_HOOK

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not can_direct_rounding(), reason="no fesetround"),
]

MODEL = """import numpy as np

RATE = 0.51

def angle():
    return np.linspace(1, 2, 50)

def wave():
    x = np.sin(angle())
    x = x / 3 + x / 7
    return x * RATE * np.loadtxt("gain.txt")

def unused():
    return 1
"""
TEST = """
import model

def test_array():
    assert_golden(model.angle() / 3, "first")
    assert_golden(model.wave(), "second")
"""
HARMLESS = ("x / 3 + x / 7", "x * (10 / 21)")


@pytest.fixture
def recorded(project):
    project.ini("golden_widths = 1").file("conftest.py", MACHINE_HOOK).file("gain.txt", "1.5")
    project.file("model.py", MODEL).write(TEST).record(fresh=True)
    return project.commit()


def explain(project, *flags, failed=1, passed=0, **variables):
    arguments = ("--golden-explain", "--golden-report=.git/r.json", *flags)
    run = project.run(*arguments, fresh=True, **variables).expect(failed=failed, passed=passed)
    report = json.loads((project.root / ".git/r.json").read_text())
    run.edits = [(x["file"], *x["lines"], x["definition"], x["verdict"]) for x in report["edits"]]
    run.moves = {x["name"]: (x["cause"], x["verdict"]) for x in report["moves"]}
    return run


def test_one_bug_among_harmless_edits_with_its_commit_and_nothing_changes(recorded):
    recorded.file("model.py", MODEL.replace("0.51", "0.52")).git("commit", "-am", "Tune the rate")
    edited = MODEL.replace("0.51", "0.52").replace(*HARMLESS).replace("return 1", "return 2")
    recorded.file("model.py", edited).write(TEST.replace("/ 3", "* (1 / 3)"))
    recorded.run(fresh=True).expect("Next: `pytest --lf --golden-explain`", failed=1)
    state = recorded.stored(), (recorded.root / ".git/index").read_bytes()
    run = explain(recorded, "--lf")
    assert run.edits[0] == ("model.py", 3, 3, "RATE", "changed")
    assert sorted(x[3:] for x in run.edits[1:]) == [
        ("test_array", "rounding"),
        ("wave", "rounding"),
    ]
    assert run.moves == {"first": ("code", "rounding"), "second": ("code", "changed")}
    run.expect(
        "Tune the rate", "- RATE = 0.51", "trying 3 edits", "Next: look at model.py:3 in RATE"
    )
    assert (recorded.stored(), (recorded.root / ".git/index").read_bytes()) == state
    assert (recorded.root / "model.py").read_text() == edited


def test_rounding_gets_advice_that_works_under_xdist_and_against_a_base(recorded):
    recorded.file("model.py", MODEL.replace(*HARMLESS))
    run = explain(recorded, "--golden-against=main", "-p", "xdist", "-n", "1", MACHINE="b")
    assert run.edits == [("model.py", 10, 10, "wave", "rounding")]
    run.expect("since main", "accept the bits with --accept-goldens")
    recorded.run("--accept-goldens").expect(passed=1)


@pytest.mark.thorough
def test_edits_that_undo_each_other_are_one_and_a_data_file_is_named(recorded):
    edited = MODEL.replace("2, 50)", "2, 50) * 7").replace("sin(angle())", "sin(angle() / 7)")
    recorded.write(TEST.replace("model.angle() / 3", "1")).record(fresh=True)
    recorded.commit().file("model.py", edited).file("gain.txt", "1.6")
    assert explain(recorded).edits == [
        ("gain.txt", 1, 1, None, "changed"),
        ("model.py", 6, 6, "angle", "rounding"),
        ("model.py", 9, 9, "wave", "rounding"),
    ]


@pytest.mark.thorough
def test_a_script_with_a_new_file_a_deleted_one_and_a_mix_that_crashes(project):
    script = "import os\nfrom {} import K\nA = {}\nB = {}\n"
    script += "A == B or os.kill(os.getppid(), 9)\nprint(K * A / 3)"
    project.file("old.py", "K = 1.0").file("script.py", script.format("old", 1, 1)).write("""
        import subprocess, sys
        def test_array():
            assert_golden(float(subprocess.check_output([sys.executable, "script.py"])))
    """).record(fresh=True)
    project.commit().file("new.py", "K = 1.1").file("script.py", script.format("new", 2, 2))
    (project.root / "old.py").unlink()
    run = explain(project).expect("A mix of the two versions was left out")
    assert sorted(run.edits) == [
        ("new.py", 1, 1, None, "changed"),
        ("script.py", 2, 2, "K", "changed"),
        ("script.py", 3, 3, "A", "changed"),
        ("script.py", 4, 4, "B", "changed"),
    ]


def test_the_environment_the_width_and_variation_are_told_apart(project):
    project.file("conftest.py", MACHINE_HOOK).write("""
        import time
        def test_machine():
            speed = np.ones(3) / time.perf_counter()
            assert_golden(1.0 + (os.environ.get("MACHINE") == "b"), "machine")
        def test_width():
            x = np.ones(3) * width()
            assert_golden(x, "width")
        def test_run():
            x = np.random.default_rng(None if os.environ.get("MACHINE") else 0).random(3)
            assert_golden(x, "run")
    """).record("--widths=1", fresh=True)
    run = explain(project.commit(), "--widths=2", failed=3, MACHINE="b")
    causes = {name: cause for name, (cause, _) in run.moves.items()}
    assert (causes, run.edits) == (
        {"machine": "environment", "width": "width", "run": "variation"},
        [],
    )
    run.expect("project.machine a -> b", "x = np.ones(3) * width()", "x = np.random.default_rng(")
    assert "perf_counter" not in run


def test_without_git_or_a_recording_commit_it_says_what_is_missing(project):
    project.write("def test_array(): assert_golden(1 + knob('BUG'))").record()
    project.run("--golden-explain", BUG=1).expect("needs a git repository", failed=1)
    project.file(".gitignore", "goldens").commit()
    project.run("--golden-explain", BUG=1).expect("no commit has recorded its golden", failed=1)


IMPATIENT = """
from pytest_numgold.rerun import runs

runs._GRACE_SECONDS = 3
"""


@pytest.mark.thorough
def test_a_mix_that_hangs_is_left_out(project):
    model = "A = {0}\nB = {0}\ndef value():\n    while A > B:\n        pass\n    return A / 3\n"
    project.file("conftest.py", IMPATIENT).file("model.py", model.format(1))
    project.write("import model\ndef test_array(): assert_golden(model.value())").record(fresh=True)
    run = explain(project.commit().file("model.py", model.format(2)))
    run.expect("A mix of the two versions was left out, since it ran for more than")
    assert ("model.py", 1, 1, "A", "changed") in run.edits


OUT_OF_TIME = """
from pytest_numgold.moves import edits
from pytest_numgold.rerun import runs

def out_of_time(*arguments):
    raise runs.OutOfTimeError

edits.EditSearch._judge, runs._QUIET_SECONDS = out_of_time, 0
"""


@pytest.mark.thorough
def test_out_of_time_it_gives_what_it_knows(recorded):
    recorded.file("conftest.py", MACHINE_HOOK + OUT_OF_TIME).commit()
    run = recorded.file("gain.txt", "2").run("--golden-explain", "--golden-report=.git/r.md")
    run.expect("undecided: gain.txt:1", "The search stopped at its", "reruns so far", failed=1)
    assert "```diff\nnot committed\n- 1.5\n+ 2\n" in (recorded.root / ".git/r.md").read_text()


TORCH = """
import torch
from pytest_numgold import assert_agrees

def gradients(parts, rank=0, ranks=1, autocast=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
    for part in torch.randn(64, 16).chunk(parts)[rank::ranks]:
        with torch.autocast("cpu", enabled=autocast):
            (model(part).float().square().sum() / 64).backward()
    return model[0].weight.grad

def on_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.distributed.all_reduce(total := gradients(2, rank, 2))
    rank or torch.save(total, f"{folder}/total")

def test_golden():
    assert_golden(gradients(1))

def test_accumulation():
    assert_agrees(gradients(8), gradients(1), tol=0)

def test_autocast():
    assert_agrees(gradients(1, autocast=True), gradients(1))

def test_bug():
    assert_agrees(gradients(8) * (1 + 1e-6), gradients(1), tol=0)

def test_ranks(tmp_path):
    torch.multiprocessing.start_processes(on_rank, (tmp_path,), 2, start_method="fork")
    assert_agrees(torch.load(tmp_path / "total"), gradients(1), tol=0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forked ranks start much sooner")
@pytest.mark.thorough
def test_torch_code_and_live_values_are_judged_in_float64(project):
    project.ini("golden_widths = 1").write(TORCH).record("-k", "golden", fresh=True)
    project.commit().write(TORCH.replace("GELU()", "GELU('tanh')"))
    run = project.run("--golden-explain", "--golden-report=.git/r.html", fresh=True)
    said = dict(re.findall(r"^test_it.py::test_(\w+)\[.*?': (.*)", run.text, re.MULTILINE))
    verdicts = {name: re.search(r"\((.*?)\)", text)[1] for name, text in said.items()}
    assert verdicts == {
        "golden": "changed",
        "accumulation": "rounding",
        "autocast": "less accurate",
        "bug": "changed",
        "ranks": "rounding",
    }
    assert all("in float64" in text for text in said.values())
    assert [name for name, text in said.items() if "passes with tol=" not in text] == [
        "golden",
        "bug",
    ]
    assert "GELU(&#39;tanh&#39;)" in (project.root / ".git/r.html").read_text()
