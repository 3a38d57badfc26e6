import shutil
import subprocess

import pytest

from support import ARRAY_TEST

VERSIONS = """
NEW = knob("NEW")

def test_same(): assert_golden(1)
def test_within(): assert_golden(nudged(np.linspace(1, 2, 99), NEW))
def test_beyond(): assert_golden(np.linspace(1, 2, 99) * (1 + NEW))
def test_names(): assert_golden(1, "a|`b` <i>" if NEW else "old")
"""


def git(*arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.fixture
def changed(project):
    project.write(VERSIONS).record("--widths", "1")
    shutil.copytree(project.goldens, project.root / "before")
    git("init")
    git("commit", "--allow-empty", "-m", "empty")
    git("add", "goldens")
    git("commit", "-m", "goldens")
    assert project.numgold("diff") == (0, "no golden changed\n")
    project.record("--widths", "1,2", "--prune-goldens", NEW=1)
    return project


@pytest.mark.parametrize("sides", [[], ["HEAD"], ["before", "goldens"]], ids=str)
def test_diff(changed, sides):
    code, output = changed.numgold("diff", *sides)
    assert code == 0
    for words in (
        "added: test_it.py::test_names  a|",
        "removed: test_it.py::test_names  old",
        "environments only: test_it.py::test_same",
        "moved within tolerance: test_it.py::test_within  #1 (792 B)",
        "moved beyond tolerance: test_it.py::test_beyond",
        "moved by up to 2,",
        "2 times the reference",
    ):
        assert words in output


def test_diff_from_a_subfolder_against_a_revision_without_goldens(changed, monkeypatch):
    monkeypatch.chdir("before")
    assert changed.numgold("diff", "HEAD~1")[1].startswith("4 added\n")


def test_diff_as_markdown_and_html(changed):
    _, output = changed.numgold("diff", "--markdown", "--html", "diff.html")
    assert r"| `test_it.py::test_names` | `` a\|`b` <i> `` | added | 8 B |" in output
    assert "&lt;i&gt;" in (changed.root / "diff.html").read_text()


@pytest.mark.parametrize("revision", ["nowhere", "--output=x"])
def test_diff_with_a_bad_revision(changed, revision):
    code, output = changed.numgold("diff", "--", revision)
    assert (code, "neither a git revision nor a folder" in output) == (2, True)


@pytest.mark.parametrize(
    "place",
    [
        ".",
        "goldens",
        "goldens/test_it/test_array.json",
        "test_it.py",
        "test_it.py::test_array[width=8]",
    ],
)
def test_show(project, place):
    project.write(ARRAY_TEST).record("--widths", "1,8")
    code, output = project.numgold("show", place)
    assert code == 0
    for words in ("float64[100]", "from 1 to 2", "2e-11 (default tol=1e-11)", "width 8 on cpu"):
        assert words in output


@pytest.mark.parametrize("arguments", [["verify"], ["verify", "."], ["show", "nowhere.json"]])
def test_finding_nothing_is_no_success(project, arguments):
    code, output = project.numgold(*arguments)
    assert (code, "found no goldens" in output) == (2, True)
