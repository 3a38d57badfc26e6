"""Monorepos, installed packages, links and mocks."""

import shutil

import pytest

from support import ARRAY_TEST

pytestmark = pytest.mark.slow


@pytest.fixture
def monorepo(project):
    for package, folder in (("a", "goldens"), ("b", "data")):
        project.ini(f"golden_dir = {folder}", package)
        project.write(ARRAY_TEST, f"{package}/tests/test_{package}.py")
    return project


@pytest.mark.parametrize("workers", [(), ("-p", "xdist", "-n", "1")])
def test_packages_keep_their_own_goldens(monorepo, monkeypatch, workers):
    monorepo.record("--widths", "1", *workers, fresh=True)
    assert not monorepo.goldens.exists() and (monorepo.root / "b/data/tests/test_b").is_dir()
    monorepo.run("--prune-goldens", "--widths", "1", fresh=True).expect("2 bitwise", passed=2)
    monorepo.run(SHIFT=1).expect(failed=2)
    assert monorepo.numgold("show", "b/tests/test_b.py::test_array")[0] == 0
    monkeypatch.chdir("b")
    monorepo.run("--widths", "1", fresh=True).expect("1 bitwise", passed=1)


def test_goldens_at_the_top_stay_there_and_are_found_from_inside(monorepo, monkeypatch):
    monorepo.record("-o", "golden_dir=goldens")
    monorepo.write(ARRAY_TEST, "a/tests/test_new.py").record("--prune-goldens")
    assert (monorepo.goldens / "a/tests/test_new").is_dir()
    monkeypatch.chdir("a")
    monorepo.run().expect("2 bitwise", passed=2)


def test_a_test_moves_between_packages(monorepo):
    monorepo.record()
    (monorepo.root / "a/tests/test_a.py").rename(monorepo.root / "b/tests/test_a.py")
    assert monorepo.numgold("mv", "a/tests/test_a.py", "b/tests/test_a.py")[0] == 0
    monorepo.run().expect("2 bitwise", passed=2)


def test_the_base_has_its_own_packages(monorepo):
    monorepo.record("--widths", "1")
    monorepo.commit().write(ARRAY_TEST.replace('knob("ULPS")', "1"), "a/tests/test_a.py")
    run = monorepo.run("--widths", "2", "--golden-against", "main")
    run.expect(
        "1 bitwise against main", "1 moved since", "the code moved the bits", passed=1, failed=1
    )


@pytest.mark.parametrize(("start", "folder"), [("", "goldens"), ("src/", "tests/data")])
def test_goldens_shipped_in_a_package(project, tmp_path, start, folder):
    project.write(ARRAY_TEST, f"{start}lib/tests/test_a.py")
    project.file(f"{start}lib/__init__.py", "").file(f"{start}lib/tests/__init__.py", "")
    project.record("-o", f"golden_dir={start}lib/{folder}", "--widths", "1", fresh=True)
    site = tmp_path / "site-packages"
    shutil.move(project.root / f"{start}lib", site / "lib")
    listing = sorted(site.rglob("*"))
    for path in listing:
        path.chmod(0o555)
    options = {"fresh": True, "PYTHONPATH": site, "PYTHONDONTWRITEBYTECODE": 1}
    project.run("--pyargs", "lib", "--widths", "1", **options).expect("1 bitwise", passed=1)
    project.run("--pyargs", "lib", SHIFT=1, **options).expect(failed=1)
    assert sorted(site.rglob("*")) == listing


def test_a_rootdir_through_a_link(project, tmp_path):
    project.write(ARRAY_TEST).record()
    (link := tmp_path / "link").symlink_to(project.root)
    before = project.stored()
    for arguments in (
        [f"--rootdir={link}"],
        [str(link / "test_it.py")],
        ["-c", str(link / "pytest.ini")],
    ):
        project.run(*arguments).expect("1 bitwise", passed=1)
        project.record(*arguments, "--prune-goldens")
    assert project.stored() == before


def test_the_command_knows_the_tolerances_of_the_project(project):
    project.write(ARRAY_TEST).ini("golden_tolerances = float64=1e-3  # loose").record()
    project.commit().record(SHIFT=1e-4)
    assert "ini tol=0.001" in project.numgold("show")[1]
    assert project.numgold("diff")[1].startswith("1 moved within tolerance")


def test_collection_counts_every_width(project):
    project.write(ARRAY_TEST).run("--collect-only", "-q", "--widths", "1,8").expect(
        "2 tests collected"
    )
    project.run("--collect-only", "--widths", "1,8", "-k", "width8").expect("1/2 tests collected")


@pytest.mark.parametrize("target", ["builtins.open", "io.open", "pathlib.Path.open"])
def test_a_mocked_open(project, target):
    project.write(f"""
        from unittest import mock

        def test_array():
            with mock.patch("{target}", mock.mock_open(read_data="text")) as opened:
                assert_golden(np.arange(99.0) + knob("SHIFT"))
                assert not opened.called and {target.replace("builtins.", "")} is opened

        import io, pathlib
    """).record(fresh=True)
    project.run(fresh=True).expect("1 bitwise", passed=1)
    project.run(SHIFT=1).expect("a constant offset", failed=1)
