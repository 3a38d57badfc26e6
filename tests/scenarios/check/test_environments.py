"""Changes that must give the tolerance, and changes that must leave a check as it was."""

import io
import json
import os
import sys

import pytest

from pytest_numgold.cli import main
from pytest_numgold.environment.fields import environment_id
from support import ARRAY_TEST, MACHINE_HOOK

SETS_FLAGS = "import os\nos.environ['XLA_FLAGS'] = '--xla_cpu_enable_fast_math=false'\n"


def stored_environments(project):
    return [json.loads(x) for name, x in project.stored().items() if "_environments/" in name]


def install(project, version):
    """Returns the variables under which that version of a small library is found."""
    metadata = f"Name: solver\nVersion: {version}\nRequires-Dist: numpy\n"
    project.file(f".site{version}/solver-{version}.dist-info/METADATA", metadata)
    project.file(f".site{version}/solver.py", f"ULPS = {version}")
    folders = [str(project.root / f".site{version}"), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(folders), "fresh": True}


def test_an_upgraded_library_gives_the_tolerance_under_any_selection(project):
    project.write("""
        def test_a(): assert_golden(1.0)
        def test_b():
            import solver
            assert_golden(nudged(1.0, solver.ULPS))
    """).record(**install(project, 1))
    [fields] = stored_environments(project)
    assert not [name for name in fields if name.startswith("now.") or "torch" in name]
    project.run(**install(project, 2)).expect("2 by tolerance", "solver.version 1 -> 2", passed=2)


def test_only_a_bitwise_failure_of_a_few_ulps_points_to_what_the_environment_may_lack(project):
    project.write(ARRAY_TEST).record("--widths", "1")
    project.run("--widths", "1", ULPS=3).expect(
        "golden_packages", "pytest_numgold_environment", failed=1
    )
    for run in (
        project.run("--widths", "1", ULPS=5000),
        project.run("--widths", "2", "--golden-mode", "bitwise", ULPS=3),
    ):
        assert "golden_packages" not in run.expect("failed the bitwise check", failed=1)


def test_the_command_prints_any_name_to_a_cp1252_pipe(project, monkeypatch):
    project.write("def test_a(): assert_golden(1.0, '\N{GREEK SMALL LETTER SIGMA}')").record()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert main(["show"]) == 0
    assert rb"\u03c3  float64" in pipe.detach().getvalue()


def test_numba_without_its_jit_is_another_environment(project):
    project.write(ARRAY_TEST).record()
    project.run(ULPS=1).expect(failed=1)
    project.run(ULPS=1, NUMBA_DISABLE_JIT=1).expect("$NUMBA_DISABLE_JIT unset -> 1", passed=1)


def test_one_tests_variable_does_not_change_anothers_check(project):
    project.write("""
        def test_x(monkeypatch):
            monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
            assert_golden(1.0)
        def test_y(): assert_golden(nudged(1.0, knob("ULPS")))
    """).record()
    project.run("-k", "test_y", ULPS=1).expect("failed the bitwise check", failed=1)
    project.run().expect("2 bitwise", passed=2)


def test_a_variable_that_a_conftest_sets_is_the_same_to_workers(project):
    project.file("conftest.py", SETS_FLAGS).write(ARRAY_TEST).record(fresh=True)
    assert stored_environments(project)[0]["$XLA_FLAGS"] == ""
    project.run("-p", "xdist", "-n", "1", fresh=True).expect("1 bitwise", passed=1)


def test_a_released_record_that_holds_a_conftests_variable_stays_bitwise(project, monkeypatch):
    project.write(ARRAY_TEST).record(XLA_FLAGS="--xla_cpu_enable_fast_math=false")
    [fields], [file] = stored_environments(project), project.goldens.glob("_environments/*")
    del fields["numpy.blas"]
    file.with_stem(environment_id(fields)).write_text(json.dumps(fields))
    manifest = project.path()
    manifest.write_text(manifest.read_text().replace(file.stem, environment_id(fields)))
    project.run(XLA_FLAGS="").expect("1 by tolerance", passed=1)
    project.file("conftest.py", SETS_FLAGS).run(XLA_FLAGS="").expect("1 bitwise", passed=1)


@pytest.mark.parametrize("given", [None, ":16:8"])
def test_the_cublas_workspace_does_not_depend_on_the_selection(project, monkeypatch, given):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    project.write("""
        @pytest.mark.deterministic
        def test_a(): pass
        def test_b(): print("workspace", os.environ["CUBLAS_WORKSPACE_CONFIG"])
    """)
    variables = {"CUBLAS_WORKSPACE_CONFIG": given} if given else {}
    for selection in ("test_", "test_b"):
        run = project.run("-s", "-k", selection, **variables)
        assert run.expect(f"workspace {given or ':4096:8'}").code == 0
    assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ


@pytest.mark.parametrize("name", ["threads", "mkldnn.fp32_precision"])
def test_a_project_field_may_have_any_name(project, name):
    project.file("conftest.py", MACHINE_HOOK.replace('"machine"', repr(name)))
    project.write(ARRAY_TEST).record("--widths", "1", MACHINE="auto")
    assert project.widths() == [1]
    run = project.run("--widths", "1", MACHINE="tf32", SHIFT=1e-3)
    assert "TF32" not in run.expect(f"project.{name} auto -> tf32", failed=1)


def test_machines_that_differ_by_a_project_field_do_not_evict_each_other(project):
    project.file("conftest.py", MACHINE_HOOK.replace('"machine"', '"version"')).write(ARRAY_TEST)
    for machine in range(5):
        project.run("--add-goldens", MACHINE=machine).expect(passed=1)
    project.run(MACHINE=0).expect("1 bitwise", passed=1)
