"""Bases of projects with compiled code. `make test-builds` adds the slower build systems."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

import pytest

from support import thorough

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")]

C = """#include <Python.h>
#include "rate.h"
static PyObject *scale(PyObject *self, PyObject *x) {
    return PyFloat_FromDouble(PyFloat_AsDouble(x) / 3 * RATE);
}
static PyMethodDef methods[] = {{"scale", scale, METH_O, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast", NULL, -1, methods};
PyMODINIT_FUNC PyInit__fast(void) { return PyModule_Create(&module); }
"""
PYTHON = """from cmodel._fast import scale

def curve():
    return [scale(x / 7) / 3 for x in range(1, 50)]
"""
TOML = """[build-system]
requires = ["{}"]
build-backend = "{}"
[project]
name = "cmodel"
version = "1"
"""
SYSTEMS = {
    "setuptools": {
        "pyproject.toml": TOML.format("setuptools", "setuptools.build_meta"),
        "setup.py": "from setuptools import *\n"
        "setup(ext_modules=[Extension('cmodel._fast', ['c/fast.c'], depends=['c/rate.h'])])",
    },
    "mesonpy": {
        "pyproject.toml": TOML.format("meson-python", "mesonpy"),
        "meson.build": "project('cmodel', 'c')\n"
        "py = import('python').find_installation(pure: false)\n"
        "py.extension_module('_fast', 'c/fast.c', install: true, subdir: 'cmodel')\n"
        "py.install_sources('src/cmodel/__init__.py', subdir: 'cmodel')\n",
    },
    "scikit_build_core": {
        "pyproject.toml": TOML.format("scikit-build-core", "scikit_build_core.build"),
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.18)\nproject(cmodel C)\n"
        "find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)\n"
        "Python_add_library(_fast MODULE c/fast.c WITH_SOABI)\n"
        "install(TARGETS _fast DESTINATION cmodel)\n",
    },
}
TEST = "import cmodel\ndef test_a(): assert_golden(cmodel.curve(), tol=1e-3)"


def edits_of(project, *arguments, code=1):
    run = project.run(*arguments, "--golden-report=.git/r.json", fresh=True)
    assert run.code == code, run
    edits = json.loads((project.root / ".git/r.json").read_text())["edits"]
    return run, [(x["files"] or x["definition"], x["verdict"]) for x in edits]


@pytest.fixture(params=SYSTEMS)
def system(request):
    """Before `project`, so that a skip is quick."""
    if request.param != "setuptools" and "NUMGOLD_ALL_BUILDS" not in os.environ:
        pytest.skip("make test-builds runs it")
    assert find_spec(request.param)
    return request.param


@pytest.mark.parametrize("mode", [["-e"], *thorough([])], ids=["editable", "ordinary"])
def test_a_project_with_an_extension(system, project, mode, tmp_path_factory, monkeypatch):
    prefix = tmp_path_factory.mktemp("prefix")
    site = sysconfig.get_path("platlib", vars={"platbase": prefix})
    (prefix / "sitecustomize.py").write_text(f"import site; site.addsitedir({site!r})")
    monkeypatch.setenv("PYTHONPATH", str(prefix), os.pathsep)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), os.pathsep)

    def install():
        options = ["-qI", "--no-deps", "--no-build-isolation", f"--prefix={prefix}", *mode]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, "."], check=True)

    for name, text in SYSTEMS[system].items():
        project.file(name, text)
    project.file("c/fast.c", C).file("c/rate.h", "#define RATE 0.5\n").write(TEST)
    project.file("src/cmodel/__init__.py", PYTHON).file(".gitignore", "*.so\nbuild\n*.egg-info")
    install()
    project.record("--widths=1", fresh=True)
    project.commit().file("src/cmodel/__init__.py", PYTHON.replace("/ 3", "* (1 / 3)"))
    if not mode:
        install()
    run, edits = edits_of(project, "--golden-review=main", code=0)
    assert edits == [("curve", "rounding")] and "building" not in run and "No test" not in run

    project.file("c/rate.h", "#define RATE 0.500001\n")
    if system != "mesonpy" or not mode:  # which builds as it is imported
        run = project.run("--golden-against=main", "--golden-strict", fresh=True)
        run.expect("is older than c/rate.h", failed=1)
        install()
    run, edits = edits_of(project, "--golden-review=main")
    assert edits == [(["c/rate.h"], "changed"), ("curve", "rounding")]
    run.expect("building", "c/rate.h (compiled)", "- #define RATE 0.5")
    run, again = edits_of(project, "--golden-against=main", "--golden-explain", "-pxdist", "-n1")
    assert again == edits and "building" not in run


@pytest.mark.skipif("NUMGOLD_ALL_BUILDS" not in os.environ, reason="make test-builds runs it")
def test_a_build_downloads_the_tools_that_are_not_installed(project):
    project.file("setup.py", SYSTEMS["setuptools"]["setup.py"]).ini("pythonpath = src")
    project.file("pyproject.toml", TOML.format('setuptools", "versioneer', "setuptools.build_meta"))
    project.file("c/fast.c", C).file("src/cmodel/__init__.py", PYTHON).write(TEST)
    project.file("c/rate.h", "#define RATE 0.5\n").file(".gitignore", "*.so\nbuild").commit()
    project.file("c/rate.h", "#define RATE 0.6\n")
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "-i"], check=True)
    project.record(fresh=True)
    run, edits = edits_of(project, "--golden-review=main")
    assert edits == [(["c/rate.h"], "changed")] and "--no-build-isolation" not in run


PROGRAM = '#include <stdio.h>\nint main() { printf("%.17g", 1.5); }\n'
STARTS_IT = """
import subprocess
def test_a(): assert_golden(float(subprocess.check_output("./solver")), tol=1e-3)
"""


def test_a_change_to_the_build_script_builds_the_base(project):
    def build(rate):
        project.file("build.sh", f"cc -DRATE={rate} solver.c -o solver")
        subprocess.run(["sh", "build.sh"], check=True)

    project.file("solver.c", PROGRAM.replace("1.5", "RATE")).ini("golden_build = sh ./build.sh")
    build(1.5)
    project.file(".gitignore", "solver").write(STARTS_IT).record()
    project.commit()
    build(1.50001)
    run = project.run("--golden-against=main", "--golden-mode=tolerance")
    run.expect("building", "base 1.5", failed=1)


def test_a_program_with_its_own_command_and_a_build_that_fails(project):
    def build(source):
        project.file("solver.c", source)
        subprocess.run(["cc", "solver.c", "-o", "solver"], check=True)

    build(PROGRAM)
    project.file(".gitignore", "solver").write(STARTS_IT).record()
    project.commit().run("--golden-against=main").expect("1 bitwise against", passed=1)
    build(PROGRAM.replace("1.5", "1.50001"))
    against = ("--golden-against=main", "--golden-mode=tolerance")
    failing = "test $WORKS || { cp /bin/true solver; echo no luck; exit 3; }"
    project.ini(f"golden_build = {failing}\n  cc solver.c -o solver")
    project.run(*against).expect("status 3", "no luck", "build.log", failed=1)
    project.run(*against, WORKS=1).expect("building", "code moved", "base 1.5", failed=1)
