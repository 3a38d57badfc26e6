"""Every release must open the goldens of every earlier format."""

import runpy
import shutil
from pathlib import Path

import pytest

from pytest_numgold import load_golden
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.walk import flatten

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"


@pytest.fixture
def frozen(project):
    shutil.copytree(FORMAT_1, project.root, dirs_exist_ok=True)
    return project


@pytest.mark.parametrize("mode", ["auto", "bitwise", "tolerance"])
def test_format_1_checks(frozen, mode):
    assert "unused" not in frozen.run("--golden-mode", mode).expect("12 checks", passed=5)


def test_format_1_loads_whole():
    values = runpy.run_path(str(FORMAT_1 / "test_frozen.py"))["VALUES"]
    loaded = load_golden(FORMAT_1 / "goldens" / "test_frozen" / "test_values.json")
    expected = {n + path: leaf for n, x in values.items() for path, leaf in flatten(x).items()}
    assert loaded.keys() == expected.keys()
    for name in (name for name in loaded if loaded[name].size):
        assert identity(flatten(loaded[name])[""]) == identity(expected[name])


def test_format_1_verifies_shows_and_takes_a_new_environment(frozen):
    assert frozen.numgold("verify")[0] == 0
    assert "* |ref|, at most" in frozen.numgold("show")[1]
    before = load_golden(frozen.path("test_calibrated"))
    frozen.run("--add-goldens", "--widths", "5").expect("12 environments only", passed=5)
    assert load_golden(frozen.path("test_calibrated"))["#1"].tolist() == before["#1"].tolist()
