"""A scratch project that real pytest runs work on."""

import contextlib
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

from pytest_numgold.cli import main
from pytest_numgold.compare.rule import Rules
from pytest_numgold.compare.values import Comparison
from pytest_numgold.values.walk import flatten

PREAMBLE = """\
import os
import numpy as np
import pytest
from pytest_numgold import assert_golden

def knob(name, default=0):
    return float(os.environ.get(name, default))

def width():
    return int(os.environ["OMP_NUM_THREADS"])

def nudged(x, ulps=1):
    return (np.array(x, float).view(np.int64) + int(ulps)).view(float)

"""

# Large enough for a file of its own. ULPS and SHIFT move it within and beyond the tolerance.
ARRAY_TEST = """
def test_array():
    assert_golden(nudged(np.linspace(1, 2, 100), knob("ULPS")) + knob("SHIFT"))
"""

# As an editable install adds one.
FINDER = """
import importlib.machinery, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "model":
            return importlib.machinery.PathFinder.find_spec(name, [{source!r}])
sys.meta_path.append(Finder)
"""

# MACHINE stands for any field of the environment.
MACHINE_HOOK = """
import os

def pytest_numgold_environment(config):
    return {"machine": os.environ.get("MACHINE", "a")}
"""


# With torch loaded, the first takes a millisecond a test, and the second a third of a second a run.
_UNUSED_PLUGINS = [
    f"-pno:{name}"
    for name in ("logging", "unraisableexception", "legacypath", "pastebin", "setupplan")
]


NEEDS_OPENBLAS = pytest.mark.skipif(
    sys.platform != "linux"
    or "openblas" not in np.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"],
    reason="needs NumPy's OpenBLAS on Linux",
)


def thorough(*cases):
    """Mark cases of a slow test that `make test` leaves to `make test-thorough`."""
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]


class Run:
    def __init__(self, result):
        self.result, self.code = result, result.ret
        self.text = "\n".join(result.outlines + result.errlines)

    def __contains__(self, text):
        return text in self.text

    def __repr__(self):
        return self.text

    def expect(self, *texts, **outcomes):
        if outcomes:
            self.result.assert_outcomes(**outcomes)
        for text in texts:
            assert text in self.text
        return self

    @property
    def message(self):
        return [line[1:].strip() for line in self.result.outlines if line.startswith("E ")]


class Project:
    def __init__(self, pytester, monkeypatch):
        self.pytester, self.monkeypatch = pytester, monkeypatch
        self.root, self.goldens = pytester.path, pytester.path / "goldens"
        self.ini("")

    def ini(self, settings, folder="."):
        """Write the settings. Probes take most of a recording's time, so a test asks for them."""
        if "golden_calibrate" not in settings:
            settings = f"golden_calibrate = false\n{settings}"
        return self.file(f"{folder}/pytest.ini", f"[pytest]\n{settings}\n")

    def without_settings(self):
        """Delete the ini file, so that every default applies."""
        (self.root / "pytest.ini").unlink()
        return self

    def file(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
        return self

    def write(self, source, name="test_it.py"):
        return self.file(name, PREAMBLE + textwrap.dedent(source))

    def run(self, *arguments, fresh=None, **variables):
        """`fresh` takes a new process, for what depends on the libraries that are loaded.

        It is the default where a fork server would otherwise import all that this process has.
        """
        if fresh is None:
            fresh = bool({"--calibrate-goldens", "--golden-explain"} & {*map(str, arguments)})
        runner = self.pytester.runpytest_subprocess if fresh else self.pytester.runpytest_inprocess
        with self.monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            # To find an entry point, a new process reads every installed package.
            plugins = ("-p", "pytest_numgold.plugin" if fresh else "numgold", *_UNUSED_PLUGINS)
            return Run(runner(*plugins, "--tb=short", *arguments))

    def record(self, *arguments, **options):
        run = self.run("--regen-goldens", *arguments, **options)
        assert run.code == 0, run
        return run

    def numgold(self, *arguments):
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(output),
        ):
            return main([str(argument) for argument in arguments]), output.getvalue()

    def stored(self):
        files = (path for path in self.goldens.rglob("*") if path.is_file())
        return {path.relative_to(self.goldens).as_posix(): path.read_bytes() for path in files}

    def stored_values(self):
        """Without the environments, which are never deleted."""
        return {k: v for k, v in self.stored().items() if not k.startswith("_environments/")}

    def paste(self, run):
        """Run the `numgold` lines that a run printed."""
        lines = {x.strip() for x in run.text.splitlines() if x.strip().startswith("numgold ")}
        assert lines, run
        for line in lines:
            code, output = self.numgold(*shlex.split(line)[1:])
            assert code == 0, output

    def git(self, *arguments, check=True):
        if not shutil.which("git"):
            pytest.skip("needs git")
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        done = subprocess.run(
            ["git", *identity, *arguments], cwd=self.root, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done

    def commit(self):
        if not (self.root / ".git").exists():
            self.git("init", "-b", "main")
            self.file(".git/info/exclude", ".pytest_cache\n__pycache__\nstd???\nrunpytest*\n")
        self.git("add", "-A")
        self.git("commit", "--allow-empty", "-m", "step")
        return self

    def track_with_lfs(self, pattern):
        if self.commit().git("lfs", "install", "--local", check=False).returncode:
            pytest.skip("needs Git LFS")
        self.git("lfs", "track", pattern)
        return self

    def path(self, test="test_array"):
        [path] = self.goldens.glob(f"[!.]*/**/{test}*.json")
        return path

    def entries(self, test="test_array"):
        return json.loads(self.path(test).read_text())["entries"]

    def widths(self, test="test_array"):
        return sorted((x["width"] for x in self.entries(test)["#1"]["records"]), key=str)

    def tolerance(self, test="test_array"):
        return self.entries(test)["#1"]["arrays"][0].get("tolerance")

    def edit(self, change, test="test_array"):
        data = json.loads(self.path(test).read_text())
        change(data)
        self.path(test).write_text(json.dumps(data))


def started(*arguments, **variables):
    """A pytest that Ctrl-C reaches, even if these tests were started in the background."""
    command = [sys.executable, "-m", "pytest", "-p", "numgold", *arguments]
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)
    finally:
        signal.signal(signal.SIGINT, usual)


def wait_for(condition):
    assert any(condition() or time.sleep(0.05) for _ in range(1200))


def is_running(process):
    try:
        return " Z " not in Path("/proc", process, "stat").read_text()
    except OSError:
        return False


def failures(actual, expected, *, bitwise=False, rule=None, **options):
    comparison = Comparison(Rules(rule or {}), **options)
    return comparison.run_live(flatten(actual), flatten(expected), bitwise=bitwise)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def flip_bit(array, index, bit):
    flipped = array.copy()
    flipped.view(f"u{array.itemsize}")[index] ^= 1 << bit
    return flipped
