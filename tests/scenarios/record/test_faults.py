import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pytest_numgold import load_golden
from support import ARRAY_TEST

pytestmark = pytest.mark.slow


TWO_ARRAYS = """
def test_array():
    for n in (100, 200):
        assert_golden(np.full(n, knob("SHIFT")))
"""
DIES_AT_STEP = """
import itertools, os, pathlib

steps = itertools.count()

def dying(real):
    def step(path, *arguments, **options):
        if "goldens" in pathlib.Path(path).parts and next(steps) == int(os.environ.get("STEP", -1)):
            os._exit(9)
        return real(path, *arguments, **options)
    return step

os.replace, pathlib.Path.unlink = map(dying, (os.replace, pathlib.Path.unlink))
"""


def the_value(project):
    """The one number that all of the golden holds."""
    [value] = set(np.concatenate(list(load_golden(project.path()).values())))
    return value


def test_death_at_every_step_leaves_old_or_new_and_is_cleared_next_time(project):
    project.write(TWO_ARRAYS).record("--widths", "1")
    old, seen = project.stored_values(), set()
    for step in itertools.count():
        project.file("conftest.py", DIES_AT_STEP)
        run = project.run("--regen-goldens", "--widths", "2", fresh=True, SHIFT=1, STEP=step)
        assert project.numgold("verify")[0] == 0
        if run.code == 0:
            break
        seen.add(the_value(project))
        project.file("conftest.py", "").record("--widths", "1")
        assert project.stored_values() == old
    assert seen == {0, 1}


@pytest.mark.parametrize("call", [(os, "fsync"), (os, "replace"), (Path, "mkdir")], ids=str)
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_at_every_step(project, monkeypatch, call, code):
    project.write(TWO_ARRAYS).record()
    old, real = project.stored(), getattr(*call)
    for step in itertools.count():
        calls = itertools.count()

        def failing(target, *arguments, calls=calls, step=step, **options):
            ours = isinstance(target, int) or "goldens" in Path(target).parts
            if ours and next(calls) >= step:
                raise OSError(code, os.strerror(code))
            return real(target, *arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(*call, failing)
            run = project.run("--regen-goldens", SHIFT=1)
        if run.code == 0:
            break
        assert os.strerror(code) in run
        assert "INTERNALERROR" not in run
        assert the_value(project) in (0, 1)
        project.record()
        assert project.stored() == old
    assert step > 0
    assert the_value(project) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_write_that_really_runs_out_of_room(project):
    project.write(ARRAY_TEST).record()
    old = project.stored()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))\n"
    project.write(limit + "def test_array(): assert_golden(np.ones(10**6))")
    project.run("--regen-goldens", fresh=True).expect("can't record '#1'", "too large", failed=1)
    assert project.stored() == old


def test_recordings_at_once_all_count(project):
    project.write(TWO_ARRAYS).record("--widths", "1", fresh=True)
    command = [sys.executable, "-m", "pytest", "-p", "numgold", "--add-goldens", "--widths"]
    runs = [subprocess.Popen([*command, width]) for width in "2345"]
    assert [run.wait() for run in runs] == [0] * 4
    assert sorted(project.widths()) == [1, 2, 3, 4, 5]

    command[-2] = "--regen-goldens"
    runs = [subprocess.Popen([*command, "1"], env=os.environ | {"SHIFT": n}) for n in "123"]
    assert [run.wait() for run in runs] == [0] * 3
    assert the_value(project) in (1, 2, 3)
    assert len(project.stored_values()) == 3
