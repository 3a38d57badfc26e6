"""Decide when a base needs a build of its own, and when the working tree's build is stale."""

import os

import pytest

from pytest_numgold.edits.diff import Diff, diff_lines
from pytest_numgold.environment.distributions import installed_on
from pytest_numgold.runtime.start import starting_now
from pytest_numgold.versions.build import Build, _has_build_tools, _install_command
from pytest_numgold.versions.checkout import Checkout
from pytest_numgold.versions.project import OwnCode, locate

FILES = {
    "Makefile": "all: k.so other.so\n\tpython pkg/generate.py tests/table.txt README.md",
    "k.c": '#include "parts/k.def"',
    "parts/k.def": "",
    "other.c": "",
    "pkg/__init__.py": "",
    "pkg/model.py": "",
    "pkg/generate.py": "from pkg.constants import X",
    "pkg/constants.py": "",
    "tools/any.py": "",
    "settings.unknown": "",
    "README.md": "",
    "docs/conf.py": "",
    "tests/data.txt": "",
    "tests/table.txt": "",
    "goldens/a.json": "",
    "pyproject.toml": "",
    ".gitignore": "*.so",
}


class Builder:
    """This builds nothing, since the test is of whether it is asked to."""

    command = None
    sources = None

    def build(self, own, commit, root, sources):
        self.sources = sources
        return Build({}, {})


@pytest.fixture
def built(project):
    for name, text in FILES.items():
        project.file(name, text)
    project.commit()
    return project.file("k.so", "\0k.c\0").file("other.so", "")


@pytest.mark.parametrize(
    ("file", "text", "needs_a_build"),
    [
        *((x, "# new", True) for x in ("k.c", "parts/k.def", "settings.unknown", "tools/any.py")),
        *((x, "# new", True) for x in ("pkg/generate.py", "pkg/constants.py", "tests/table.txt")),
        *((x, "# new", False) for x in ("pkg/model.py", "README.md", "docs/conf.py")),
        *((x, "# new", False) for x in ("tests/data.txt", "goldens/a.json", "untracked.log")),
        ("untracked.c", "", True),
        ("pyproject.toml", "[tool.unknown]\nflags = 1", True),
        ("pyproject.toml", "[tool.ruff]\nfix = true", False),
    ],
)
def test_a_build_is_used_again_only_if_no_change_can_matter(
    built, tmp_path, file, text, needs_a_build
):
    top, builder = built.file(file, text).root.resolve(), Builder()
    checkout = Checkout(OwnCode(top, top), "HEAD", tmp_path, [])
    checkout.add_products(builder, [top / "goldens"])
    assert ("k.so" not in checkout.plan) == needs_a_build
    assert checkout.rebuilt.sources == (file,) * needs_a_build
    if needs_a_build:  # a build is kept by all that it may have read
        assert {"parts/k.def", "settings.unknown"} <= builder.sources.keys()
        assert "pkg/model.py" not in builder.sources


@pytest.mark.parametrize(
    ("order", "stale"),
    [
        (["k.c", "k.so"], None),
        (["other.c", "other.so"], None),
        (["k.c"], "is older than k.c"),
        (["Makefile"], "is older than Makefile"),
        (["k.c", "other.so"], "k.so is older than k.c"),
        (["parts/k.def", "other.so"], "k.so is older than parts/k.def"),
    ],
)
@pytest.mark.parametrize("name", ["k.so", "fast.so"])
def test_each_binary_must_be_newer_than_its_own_sources(built, name, order, stale):
    """The files in `order` have changed one after the other since a full build."""
    top = built.root.resolve()
    (top / "k.so").rename(top / name)
    for seconds, file in enumerate([*FILES, "k.so", "other.so", *order], 1000):
        os.utime(top / file.replace("k.so", name), (seconds, seconds))
    found = OwnCode(top, top).staleness()
    assert stale.replace("k.so", name) in found if stale else found is None


@pytest.mark.parametrize(
    ("installed", "source", "packages"),
    [
        ("pkg/__init__.py pkg/m.py", "src/pkg/__init__.py", {"pkg": "src/pkg"}),
        ("pkg/__init__.py pkg/m.py", "code/__init__.py code/m.py", {"pkg": "code"}),
        ("acme/pkg/__init__.py", "src/acme/pkg/__init__.py", {"acme/pkg": "src/acme/pkg"}),
        ("rust/__init__.py rust/rust.so", "tests/__init__.py", {"rust": ".built/rust"}),
        ("m.py ../../bin/m.py __editable___m_finder.py", "lib/m.py", {"m": "lib/m"}),
    ],
)
def test_an_installed_package_is_traced_to_its_source(installed, source, packages):
    assert locate(installed.split(), source.split()) == packages


def install(site, name, version="1", files=()):
    (facts := site / f"{name}-{version}.dist-info").mkdir(parents=True)
    (facts / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (facts / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    for file in files:
        (site / file).parent.mkdir(exist_ok=True)
        (site / file).write_text("the library's")


def test_what_a_build_left_beside_the_source_hides_no_install(tmp_path):
    (left := tmp_path / "source/kern.egg-info").mkdir(parents=True)
    (left / "PKG-INFO").write_text("Name: kern\nVersion: 2\n")
    (left / "SOURCES.txt").write_text("kern.c")
    install(tmp_path / "site", "kern", files=["kern.so"])
    install(tmp_path / "later", "kern", "0")
    folders = [str(tmp_path / name) for name in ("source", "site", "later")]
    assert list(installed_on(folders)["kern"].files) == ["kern.so"]
    assert installed_on(folders[:1])["kern"].version == "2"


@pytest.mark.parametrize("own", ["kernels.py", "kernels/__init__.py"])
def test_a_library_with_the_name_of_a_module_is_not_the_project(
    project, tmp_path, monkeypatch, own
):
    install(tmp_path, "kernels", files=[f"kernels/{x}.py" for x in ("__init__", "a", "b")])
    monkeypatch.syspath_prepend(tmp_path)
    top = project.file(own, "").commit().root.resolve()
    with starting_now():
        code = OwnCode(top, top)
    assert not code.distributions and not code.products and "kernels" not in code.modules


def test_a_generated_version_file_is_found_by_the_setting_that_names_it(project):
    project.file("pyproject.toml", '[tool.setuptools_scm]\nversion_file = "pkg/_scm.py"')
    project.file("pkg/__init__.py", "").file(".gitignore", "_[a-z]*.py").commit()
    top = project.file("pkg/_scm.py", "").file("pkg/_generated.py", "").root.resolve()
    assert list(OwnCode(top, top).version_files) == ["pkg/_scm.py"]


@pytest.mark.parametrize(
    ("tools", "requires", "are_enough"),
    [
        ({"setuptools": "65.5"}, "setuptools", False),
        ({"setuptools": "65.5", "wheel": "1"}, "setuptools", True),
        ({"setuptools": "75"}, "setuptools", True),
        ({"setuptools": "75"}, "setuptools>=77", False),
        ({}, "tomli; python_version < '3'", True),
    ],
)
def test_the_installed_build_tools_are_used_if_they_will_do(tmp_path, tools, requires, are_enough):
    for name, version in tools.items():
        install(tmp_path, name, version)
    (tmp_path / "pyproject.toml").write_text(f'[build-system]\nrequires = ["{requires}"]')
    assert _has_build_tools(tmp_path, installed_on([str(tmp_path)])) == are_enough


def test_an_environment_without_pip_gets_another_installer(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_numgold.versions.build.installed_on", lambda path: {})
    assert _install_command(tmp_path, str(tmp_path)).startswith("python -m ensurepip && ")
    for name in ("uv", "uv.exe"):
        (tmp_path / name).touch(0o755)
    assert _install_command(tmp_path, str(tmp_path)).startswith("uv pip install ")


def test_an_untracked_file_is_shown_only_if_it_is_source_code(project, tmp_path):
    project.commit().file(".env", "secret").file("new.py", "code").file("added.txt", "added")
    project.git("add", "added.txt")
    edits = Diff(project.root, "HEAD", tmp_path, []).edits
    shown = {x.file: list(diff_lines(x)) for x in edits if x.file != "pytest.ini"}
    assert shown == {".env": [], "new.py": ["+ code"], "added.txt": ["+ added"]}
