"""Which installed distributions join the environment, on real metadata in a scratch folder."""

import json
import sys
from itertools import count
from types import ModuleType

import pytest

from pytest_numgold.environment.matching import completed, drift, is_upgrade, matches
from pytest_numgold.environment.reading import read_environment
from pytest_numgold.runtime.start import starting_now

NUMPY = "Requires-Dist: numpy>=1"
PLUGIN = {"entry_points.txt": "[pytest11]\nit = it\n"}


def distribution(*headers, version="1", name="it", module=None, files=()):
    metadata = "\n".join([f"Name: {name}", f"Version: {version}", *headers, "", NUMPY])
    record = f"{module or name}/__init__.py,,\n{name}-{version}.dist-info/RECORD,,\n"
    return f"{name}-{version}.dist-info", {"METADATA": metadata, "RECORD": record, **dict(files)}


def origin(folder, **details):
    return {"direct_url.json": json.dumps({"url": folder.as_uri(), "dir_info": details})}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "repository/.git").mkdir(parents=True)
    return tmp_path / "repository"


@pytest.fixture
def read(root, monkeypatch):
    """The environment of a process that has these installed, in a .venv inside the project."""
    numbers = count()

    def read(*distributions, loaded=("it",), root=root):
        site = root / f".venv{next(numbers)}/site-packages"
        for folder, files in distributions:
            write(site / folder, files)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(site), *sys.path])
            for name in loaded:
                patch.setitem(sys.modules, name, ModuleType(name))
            with starting_now():
                return read_environment(project=root)

    return read


def upgrade(read, *headers, **details):
    old, new = (read(distribution(*headers, version=x, **details)) for x in "12")
    return drift(completed(old, []), new)


@pytest.mark.parametrize(
    "header",
    [
        NUMPY,
        "Requires-Dist: SciPy (>=1.0)",
        "Requires-Dist: torch; python_version > '3'",
        "Requires-Dist: numpy; extra == 'arrays'",
        "Classifier: Topic :: Scientific/Engineering :: Mathematics",
    ],
)
def test_the_upgrade_of_a_numerical_library_is_named(read, header):
    assert upgrade(read, header) == [("it.version", "1", "2")]


def test_a_library_is_found_by_its_module(read):
    assert upgrade(read, NUMPY, name="Some_Thing", module="it") == [
        ("some-thing.version", "1", "2")
    ]


@pytest.mark.parametrize(
    ("header", "files"),
    [
        ("Requires-Dist: packaging", {}),
        ('Requires-Dist: numpy; extra == "test-all"', {}),
        (f"{NUMPY}\nRequires-Dist: pytest", PLUGIN),
        ("Requires-Dist: numpy; extra == 'arrays'", PLUGIN),
    ],
)
def test_plugins_and_what_computes_nothing_are_left_out(read, header, files):
    assert upgrade(read, header, files=files) == []


def test_a_library_that_also_ships_a_plugin_counts(read):
    assert upgrade(read, NUMPY, files=PLUGIN) == [("it.version", "1", "2")]


def test_a_library_that_the_recording_never_loaded_is_left_out(read):
    assert upgrade(read, NUMPY, module="unused") == []


def test_an_upgrade_counts_whether_or_not_a_test_has_loaded_the_library_yet(read):
    before, after = read(distribution(NUMPY), loaded=()), read(distribution(NUMPY))
    recorded = completed(before, [after])
    assert recorded == completed(after, [before])
    for loaded in ([], ["it"]):
        assert matches(recorded, read(distribution(NUMPY), loaded=loaded))
        upgraded = read(distribution(NUMPY, version="2"), loaded=loaded)
        assert not matches(recorded, upgraded)
        assert is_upgrade(recorded, upgraded)


@pytest.mark.parametrize(
    ("extra", "helper_needs", "counts"),
    [
        ("performance", "numpy", True),
        ("plot", "numpy", False),
        ("sql", "packaging", False),
        ("conversion", "it", False),
    ],
)
def test_a_newly_installed_helper(read, extra, helper_needs, counts):
    library = distribution(NUMPY, f"Requires-Dist: helper>=1; extra == '{extra}'")
    helper = distribution(f"Requires-Dist: {helper_needs}", name="helper")
    changes = drift(completed(read(library), []), read(library, helper))
    assert changes == [("helper", "not installed", "installed")] * counts


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "[project]\nname = 'The.Project'"},
        {"pyproject.toml": "[tool.poetry]\nname = 'the_project'"},
        {"setup.cfg": "[metadata]\nname = the-project"},
        {"setup.py": "setup(name='the-project')"},
        {"src/it/__init__.py": ""},
        {"it.py": ""},
    ],
)
def test_the_project_is_left_out_in_any_copy_of_its_files(read, root, tmp_path, files):
    assert upgrade(read, NUMPY, name="the_project", module="it")
    for folder in (root, copy := tmp_path / "copy"):
        write(folder, files)
    old, new = (distribution(NUMPY, name="the_project", module="it", version=x) for x in "12")
    assert read(old, root=copy) == read(new) == read(new, root=root / "tests")


def test_the_project_is_known_by_where_it_was_installed_from(read, root, tmp_path):
    assert not upgrade(read, NUMPY, files=origin(root / "packages/it"))
    assert not upgrade(read, NUMPY, files=origin(tmp_path / "elsewhere", editable=True))
    # As conda's packages were.
    assert upgrade(read, NUMPY, files=origin(tmp_path / "elsewhere"))


def test_a_module_of_the_same_name_does_not_make_a_library_the_project(read, root):
    write(root, dict.fromkeys(["tests/__init__.py", "lib/__init__.py", "lib/it.py"], ""))
    assert upgrade(read, NUMPY, files={"top_level.txt": "it\ntests\n"})


def test_numpy_is_left_out_where_it_is_the_project(read, root):
    assert {"numpy.version", "library.numpy"} <= read().keys()
    write(root, {"pyproject.toml": "[project]\nname = 'numpy'"})
    assert not {"numpy.version", "library.numpy"} & read().keys()


def test_broken_metadata_fails_nothing(read, root):
    write(root, {"pyproject.toml": "[[["})
    empty = ("other-1.dist-info", {"RECORD": ""})
    assert read(distribution(NUMPY, files={"direct_url.json": "{"}), empty)["library.it"] == "1"
