import os

import pytest

from support import ARRAY_TEST

FAILS_AT_3 = """
@pytest.mark.parametrize("x", ["a", "b"])
def test_it(x):
    assert (x, os.environ.get("OMP_NUM_THREADS")) != ("b", "3")
"""


def test_wider_fixtures_are_rebuilt_at_each_width(project):
    project.write("""
        import torch

        @pytest.fixture(scope="session")
        def session():
            yield (built := torch.get_num_threads())
            assert torch.get_num_threads() == built

        @pytest.fixture(scope="module")
        def module():
            return torch.get_num_threads()

        @pytest.mark.parametrize("n", range(2))
        def test_it(session, module, n, request):
            assert request.node.nodeid.endswith(f"[width={session}]") and module == session
    """).run("--widths", "1,8").expect(passed=4)


def test_the_marker_needs_no_flag_and_overrides_it(project):
    project.write(
        "@pytest.mark.widths(3, 5)\ndef test_a(): assert width() in (3, 5)\ndef test_b(): pass"
    )
    project.run("-v").expect("test_a[width=3]", "test_a[width=5]", "test_b ", passed=3)
    project.run("-v", "--widths", "1").expect("test_b[width=1]", passed=3)


def test_a_bad_marker_is_named(project):
    run = project.write("@pytest.mark.widths(0)\ndef test_a(): pass").run()
    assert run.expect("the widths marker of test_it.py::test_a").code == 4


@pytest.mark.parametrize("flags", [[], ["--widths", "1,3"]])
def test_a_pasted_id_reruns_just_that_width(project, flags):
    project.write(FAILS_AT_3)
    project.run("test_it.py::test_it[b][width=3]", *flags).expect(failed=1)
    both = ("test_it.py::test_it[b][width=3]", "test_it.py::test_it[b][width=1]")
    project.run(*both, *flags).expect(failed=1, passed=1)
    assert project.run("test_it.py::test_it[width=3]", *flags).expect("not found").code == 4


def test_a_parameter_that_looks_like_a_width(project):
    project.write("@pytest.mark.parametrize('x', ['width=64', 'width=999'])\ndef test_it(x): pass")
    project.run("test_it.py::test_it[width=999]").expect(passed=1)


def test_selection_sees_widths(project):
    project.write(FAILS_AT_3)
    project.run("--widths", "1,3", "-k", "width1").expect(passed=2, deselected=2)
    unwanted = "test_it.py::test_it[b][width=3]"
    project.run("--widths", "1,3", "--deselect", unwanted).expect(passed=3, deselected=1)


@pytest.mark.parametrize("flags", [[], ["--widths", "1,3"]])
def test_last_failed(project, flags):
    project.write(FAILS_AT_3).run("--widths", "1,3").expect(failed=1, passed=3)
    project.run("--lf", *flags).expect("test_it[b][width=3]", failed=1)


def test_the_spread_between_widths_becomes_the_tolerance(project):
    project.write("def test_array(): assert_golden(1 + (width() > 1) * knob('SPREAD', 1e-9))")
    project.record("--widths", "1,8")
    assert project.tolerance() == {"source": "spread between widths", "atol": 4.2e-9}
    project.run("--widths", "3", SPREAD=3e-9).expect(passed=1)
    project.run("--widths", "3", SPREAD=5e-9).expect("spread between widths", failed=1)


@pytest.mark.parametrize(
    "value", ["1 + width() * 1e-6", "width()", "np.ones(width())", "[np.nan, 1.0][width() == 1]"]
)
def test_a_spread_like_a_threading_bug_is_refused(project, value):
    project.write(f"def test_bug(): assert_golden({value})\n" + ARRAY_TEST)
    run = project.run("--regen-goldens", "--widths", "1,8")
    assert run.expect("likely threading bug", passed=4, errors=1).code == 1
    assert [name for name in project.stored() if name.endswith("test_bug.json")] == []
    assert project.widths() == [1, 8]


def test_the_callers_tolerance_covers_a_spread(project):
    project.write("def test_array(): assert_golden(1 + width() * 1e-6, tol=1e-4)")
    project.record("--widths", "1,8")
    assert (project.widths(), project.tolerance()) == ([1, 8], None)


def test_a_test_that_ends_the_run_leaves_no_width_behind(project, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    project.write("def test_it(): pytest.exit('stop', 7)")
    assert (project.run("--widths=2").code, os.environ.get("OMP_NUM_THREADS")) == (7, None)
