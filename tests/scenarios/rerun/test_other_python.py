"""Another Python as the base. It has other releases of two small libraries."""

import json
import shutil
import site
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

import pytest_numgold

pytestmark = pytest.mark.slow

MODEL = """import numpy as np
import solvers
from units import LIGHT

FACTOR = 2 * LIGHT

def energy():
    mass = np.linspace(1, 2, 50)
    return np.sqrt(mass) * FACTOR

def slope(x):
    return np.sin(x)

def root():
    return solvers.solve(slope, np.linspace(1, 2, 50))
"""
TESTS = """
import model
def test_energy(): assert_golden(model.energy(), tol=1e-3)
def test_root(): assert_golden(model.root(), tol=1e-3)
def test_same(): assert_golden(model.slope(1.0))
"""
OLD = "old/bin/python"


def install(folder, version, light, third):
    sources = {"units": f"LIGHT = {light}", "solvers": f"def solve(f, x): return f(x {third})"}
    for name, source in sources.items():
        (facts := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
        (facts / "METADATA").write_text(f"Name: {name}\nVersion: {version}\nRequires-Dist: numpy")
        (folder / f"{name}.py").write_text(source)


def environment(folder, *, with_plugin=True):
    """Returns its site-packages, which comes before that of this Python."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    if with_plugin:
        lines = (f"import site; site.addsitedir({x!r})" for x in site.getsitepackages())
        (packages / "outer.pth").write_text("\n".join(lines))
    return packages


@pytest.fixture
def upgraded(project, tmp_path_factory, monkeypatch):
    install(environment(project.root / "old"), 1, 2.99792, "/ 3")
    install(new := tmp_path_factory.mktemp("new") / "site-packages", 2, 2.99793, "* (1 / 3)")
    monkeypatch.setattr("sys.executable", str(new.parent / "env/bin/python"))
    (environment(new.parent / "env") / "a.pth").write_text(str(new))
    return project.file("model.py", MODEL).write(TESTS)


def lines_of(project, *arguments):
    run = project.run(*arguments, "--golden-report=r.json", fresh=True)
    edits = json.loads((project.root / "r.json").read_text())["edits"]
    assert run.code == 1, run
    assert [(x["file"], x["lines"][0], x["library"], x["verdict"]) for x in edits] == [
        ("model.py", 9, f"numpy {np.__version__} in both", "changed"),
        ("model.py", 15, f"solvers 1 -> 2, numpy {np.__version__} in both", "rounding"),
    ], run
    return run.expect("these differ: solvers 1 -> 2, units 1 -> 2.")


def test_the_line_and_the_library_are_named_without_git(upgraded):
    upgraded.record(fresh=True)
    run = lines_of(upgraded, f"--golden-review={OLD}", "--widths=1", "-pxdist", "-n1")
    run.expect("changed: model.py:9 in energy, which uses numpy", passed=3)
    run = lines_of(upgraded, f"--golden-against={OLD}", "--golden-explain")
    run.expect("other libraries moved the bits", "1 bitwise against old", failed=2, passed=1)


def test_a_python_without_this_plugin_gets_the_command(project, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    packages = environment(project.root / "old", with_plugin=False)
    run = project.run(f"--golden-review={OLD}").expect(f"{OLD} -m pip install /")
    assert run.code == 4
    environment(project.root / "old")
    shutil.copytree(pytest_numgold.__path__[0], packages / "pytest_numgold")
    (packages / "pytest_numgold/newer.py").touch()
    assert project.run(f"--golden-against={OLD}").expect("--force-reinstall").code == 4
