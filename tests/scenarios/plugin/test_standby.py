"""A run without goldens loads little of the plugin. Each test needs a fresh process to show it."""

import pytest

LATE = """
def test_late():
    from pytest_numgold import assert_golden
    assert_golden(1.5)
"""


def test_a_run_without_goldens_loads_no_machinery(project):
    source = """
import sys

def test_plain():
    assert "pytest_numgold.plugin" in sys.modules
    assert not {"numpy", "msgspec", "pytest_numgold.plugin.runtest"} & sys.modules.keys()
"""
    project.file("test_it.py", source).run(fresh=True).expect(passed=1)


def test_an_assertion_that_is_imported_in_a_test_is_checked(project):
    swallowing = """
def test_fixture(assert_golden):
    try:
        assert_golden(2)
    except AssertionError:
        pass
"""
    project.file("test_it.py", "def test_plain(): pass\n" + swallowing + LATE)
    run = project.run(fresh=True).expect("there is no golden '#1'")
    run.expect("test_fixture: the assertion #1", passed=2, failed=1, errors=1)


def test_goldens_of_an_inner_package_are_seen_even_if_no_test_asserts(project):
    project.ini("", "inner").file("inner/test_it.py", LATE).record("inner")
    project.file("a_test.py", "def test_plain(): pass")
    project.run(fresh=True).expect("1 check", passed=2)
    project.file("inner/test_it.py", "def test_late(): pass")
    project.run(fresh=True).expect("without reaching its recorded", passed=2, errors=1)


def test_markers_work_without_any_golden(project):
    source = """
import os, random, pytest

@pytest.mark.widths(1, 3)
@pytest.mark.deterministic
def test_marked(request):
    assert request.node.nodeid.endswith(f"[width={os.environ['OMP_NUM_THREADS']}]")
    assert random.random() == random.Random(0).random()
"""
    project.file("test_it.py", source).run(fresh=True).expect(passed=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--regen-goldens --calibrate-goldens --prune-goldens",
        "--golden-against=main --golden-explain",
        "--golden-review=main",
    ],
)
def test_no_flag_loads_numpy_before_a_test_module_could_set_its_variables(project, flags):
    source = """
import sys
assert "numpy" not in sys.modules

import model
def test_rate(): model.rate()
"""
    project.file("model.py", "def rate(): return 1.5").file("test_it.py", source).commit()
    assert project.run(*flags.split(), fresh=True).expect(passed=1).code == 0
