"""The switching recipes of docs/upkeep.md, run from the page's own code blocks."""

import re
from pathlib import Path

import numpy as np
import pandas  # noqa: F401 (pytester would forget it after each test, and load it again)
import pytest

PAGE = (Path(__file__).parents[1] / "docs/upkeep.md").read_text(encoding="utf-8")
RECORD = re.search(r"Run `pytest (.*?)`", PAGE)[1].split()

SOLVER = """
import os
import numpy as np

def solve():
    return np.linspace(1, 2, 100) + float(os.environ.get("SHIFT", 0))
"""


def recipe(old_call):
    [block] = [x for x in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if old_call in x]
    return block


def hand_kept_npy(project):
    np.save(project.root / "solve.npy", np.linspace(1, 2, 100))
    old = "import numpy as np; np.testing.assert_allclose(result['field'], np.load('solve.npy'))"
    source = recipe("num_regression").replace("num_regression.check(result)", old)
    return source.replace("num_regression", ""), "Not equal to tolerance"


def pytest_regressions(project):
    pytest.importorskip("pytest_regressions")
    source = recipe("num_regression")
    project.ini("addopts = -p pytest_datadir.plugin -p pytest_regressions.plugin")
    project.file("test_it.py", source.replace("assert_golden(result)", ""))
    project.run("--regen-all").expect(passed=1)
    return source, "Values are not sufficiently close"


@pytest.fixture(params=[hand_kept_npy, pytest_regressions])
def old_message(request, project):
    """Sets up a test with both checks and the old reference, and gives the old failure's text."""
    project.file("solver.py", SOLVER)
    source, message = request.param(project)
    project.file("test_it.py", source)
    return message


def test_a_regressed_value_fails_the_old_check_and_records_nothing(project, old_message):
    project.run(*RECORD, SHIFT=1e-3).expect(old_message, failed=2)
    assert not project.stored()


@pytest.mark.usefixtures("old_message")
def test_a_correct_value_is_recorded_and_outlives_the_old_check(project):
    project.run(*RECORD).expect(passed=2)
    assert project.stored_values()

    source = (project.root / "test_it.py").read_text(encoding="utf-8")
    source, removed = re.subn(r".*# old\n", "", source)
    assert removed == 1
    project.file("test_it.py", source)
    project.run("--golden-strict").expect(passed=1)
    project.run(SHIFT=1e-3).expect("golden '#1' failed", failed=1)
