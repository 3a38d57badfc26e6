import os
import shutil
from pathlib import Path

import pytest

from support import ARRAY_TEST

VERSIONS = """
NEW = knob("NEW")

def test_same(): assert_golden(1)
def test_within(): assert_golden(nudged(np.linspace(1, 2, 99), NEW))
def test_beyond(): assert_golden(np.linspace(1, 2, 99) * (1 + NEW))
def test_names(): assert_golden(1, "a|`b` <i>" if NEW else "old")
"""


@pytest.fixture
def changed(project):
    project.commit().write(VERSIONS).record("--widths", "1")
    shutil.copytree(project.commit().goldens, project.root / "before")
    assert project.numgold("diff") == (0, "no golden changed\n")
    refused = project.run("--regen-goldens", "--widths", "1,2", NEW=1)
    project.paste(refused.expect(passed=8, errors=2))
    project.record("--widths", "1,2", NEW=1)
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


def test_diff_reads_old_arrays_through_git_lfs(project):
    project.track_with_lfs("goldens/**/*.npy").write(ARRAY_TEST).record()
    [array] = project.commit().goldens.rglob("*.npy")
    in_git = project.git("show", f"HEAD:{array.relative_to(project.root).as_posix()}").stdout
    assert in_git.startswith("version https://git-lfs")
    project.record(SHIFT=0.5)
    code, output = project.numgold("diff")
    assert (code, "moved by up to 0.5" in output) == (0, True)


THREE = "def test_array():\n    for name in 'abc': assert_golden(np.full(99, ord(name)), name)\n"


def test_rm_deletes_entries_or_a_whole_test_with_their_arrays(project):
    project.write(THREE + "def test_b(): assert_golden(1)").record()
    assert project.numgold("rm", "test_it.py::test_array", "--entry", "a", "c")[0] == 0
    assert (list(project.entries()), len(list(project.goldens.rglob("*.npy")))) == (["b"], 1)
    assert project.numgold("rm", "test_it.py::test_array[width=8]")[0] == 0
    assert list(project.stored_values()) == ["test_it/test_b.json"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["test_it.py"], "isn't one test"),
        (["goldens"], "isn't one test"),
        (["test_it.py::test_array", "test_it.py::test_typo"], "found no goldens"),
        (["test_it.py::test_array", "--entry", "a", "typo"], "has no entry 'typo'"),
    ],
    ids=str,
)
def test_rm_deletes_nothing_unless_it_finds_all(project, arguments, words):
    project.write(THREE).record()
    before = project.stored()
    code, output = project.numgold("rm", *arguments)
    assert (code, words in output, project.stored()) == (2, True, before)


def test_rm_writes_a_manifest_once_however_many_entries_go(project, monkeypatch):
    project.write("def test_array():\n    for n in range(50): assert_golden(n)").record()
    written, replace = [], os.replace
    monkeypatch.setattr(
        os, "replace", lambda old, new: written.append(Path(new)) or replace(old, new)
    )
    names = [f"#{n}" for n in range(2, 51)]
    assert project.numgold("rm", "test_it.py::test_array", "--entry", *names)[0] == 0
    assert (list(project.entries()), written.count(project.path())) == (["#1"], 1)
