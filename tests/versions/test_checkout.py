"""A checkout, with plain Python processes in it."""

import os
import subprocess
import sys
import time

import pytest

from pytest_numgold.git import export, git
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.versions import checkout as checkouts
from pytest_numgold.versions.checkout import Checkout
from pytest_numgold.versions.project import OwnCode
from support import FINDER

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs links and a shell")


@pytest.fixture
def repository(project):
    """Its working tree has changed `old` to `new` since the commit."""
    project.file(".gitignore", "ignored*\n").file("same.txt", "same")
    for word in ("old", "new"):
        project.file("src/model.py", f"VALUE = {word!r}").file("data.txt", word)
        project.file("tool", f"#!/bin/sh\necho {word}").root.joinpath("tool").chmod(0o755)
        if word == "old":
            project.commit()
    return project


@pytest.fixture
def checkout(repository, tmp_path_factory):
    root = repository.root.resolve()
    return lambda: Checkout(
        OwnCode(root, root), "HEAD", tmp_path_factory.mktemp("scratch").resolve()
    )


def run(checkout, code, **variables):
    """What it prints, and the status of any breach."""
    scratch = checkout.folder.parents[1]
    done = subprocess.run(
        [sys.executable, "-c", f"import os, subprocess, sys\nTOP = {str(checkout.top)!r}\n{code}"],
        cwd=checkout.folder,
        env=checkout.variables(os.environ | variables, scratch),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    breach = checkout.breach(scratch)
    return done.stdout.strip(), breach and breach.status


@POSIX
@pytest.mark.parametrize(
    ("code", "printed", "status"),
    [
        ("print(open('data.txt').read())", "old", None),
        ("print(open(os.environ['DATA'] + '/data.txt').read())", "old", None),
        ("subprocess.run(['tool'])", "old", None),
        ("sys.path.append(TOP + '/src'); import model; print(model.VALUE)", "old", None),
        ("print(open(TOP + '/same.txt').read())", "same", None),
        ("print(open(TOP + '/data.txt').read())", "new", Status.UNPROVEN),
        ("subprocess.run(['cat', TOP + '/data.txt'])", "new", Status.UNPROVEN),
        ("subprocess.run(f'cat {TOP}/data.txt', shell=True)", "new", Status.UNPROVEN),
        ("subprocess.run(['cat', 'data.txt'], cwd=TOP)", "new", Status.UNPROVEN),
        ("subprocess.run([TOP + '/tool'])", "new", Status.WRONG_CODE),
        ("subprocess.run([sys.executable, TOP + '/src/model.py'])", "", Status.WRONG_CODE),
    ],
)
def test_it_has_its_own_files_or_knows_that_it_hasnt(checkout, code, printed, status):
    made = checkout()
    variables = {"DATA": str(made.top), "PATH": f"{made.top}{os.pathsep}{os.environ['PATH']}"}
    assert run(made, code, **variables) == (printed, status)


def test_a_console_script_of_an_editable_install(checkout, repository, tmp_path_factory):
    """Only the subprocess imports the project, through the finder of its install."""
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(FINDER.format(source=str(repository.root / "src")))
    (site / "script").write_text("import model; print(model.VALUE)")
    code = f"subprocess.run([sys.executable, {str(site / 'script')!r}])"
    assert run(checkout(), code, PYTHONPATH=str(site)) == ("old", None)


@pytest.mark.parametrize(("is_installed", "status"), [(True, Status.UNPROVEN), (False, None)])
@pytest.mark.parametrize(
    "how", ["'-I', '-c', '']", "'-c', ''], env=os.environ | {'PYTHONPATH': ''}"]
)
def test_a_python_that_escapes_the_redirection(checkout, how, is_installed, status):
    made = checkout()
    made._own.distributions = ["an install of the project"] * is_installed
    assert run(made, f"subprocess.run([sys.executable, {how})") == ("", status)


def test_the_files_that_it_reads_elsewhere_are_its_inputs(checkout, tmp_path_factory):
    (data := tmp_path_factory.mktemp("data") / "weights").write_text("1")
    made = checkout()
    assert run(made, f"print(open({str(data)!r}).read()); open('data.txt')") == ("1", None)
    assert str(data) in made.inputs
    assert not any(path.endswith("data.txt") for path in made.inputs)


@POSIX
def test_it_gets_ignored_data_but_no_code_and_no_results(checkout, repository, monkeypatch):
    monkeypatch.setattr(checkouts, "_MOST_COPIED_BYTES", 10)
    for name in ("a.txt", "generated.py", "result.txt", "written.txt", "venv/pyvenv.cfg"):
        repository.file(f"ignored/{name}", "theirs")
    repository.file("ignored/large.txt", "x" * 99).file("ignored/program", "#!/bin/sh")
    (repository.root / "ignored/program").chmod(0o755)
    os.utime(repository.root / "ignored/written.txt", (time.time() + 99,) * 2)
    made = checkout()
    (folder := made.folder / "ignored").mkdir()
    (folder / "result.txt").write_text("own")
    made.add_ignored_data(older_than=time.time() + 9)
    assert {x.name: x.is_symlink() for x in folder.iterdir()} == {
        "a.txt": False,
        "large.txt": True,
        "result.txt": False,
    }
    assert (folder / "result.txt").read_text() == "own"


def test_the_variables_of_a_hook_dont_mislead_git(repository, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(repository.root / ".git"))
    top = git(repository.root / "src", "rev-parse", "--show-toplevel")
    assert repository.root.samefile(top)


def test_a_sparse_checkout_is_exported_sparsely(project, tmp_path):
    project.file("a/x", "").file("b/x", "").commit().git("sparse-checkout", "set", "a")
    before = (project.root / ".git/index").read_bytes()
    export(project.root, "HEAD", tmp_path / "tree")
    assert sorted(x.name for x in (tmp_path / "tree").iterdir()) == ["a", "pytest.ini"]
    assert (project.root / ".git/index").read_bytes() == before


def test_lfs_files_that_the_clone_skipped_stay_pointers(project, tmp_path):
    project.track_with_lfs("*.bin").file("had.bin", "old").file("skipped.bin", "large").commit()
    pointer = project.git("show", "HEAD:skipped.bin").stdout
    project.file("skipped.bin", pointer).file("had.bin", "new")
    export(project.root, "HEAD", tmp_path / "tree")
    assert {x.name: x.read_text() for x in (tmp_path / "tree").glob("*.bin")} == {
        "had.bin": "old",
        "skipped.bin": pointer,
    }


@POSIX
def test_ignored_folders_of_every_kind(checkout, repository, monkeypatch):
    monkeypatch.setattr(checkouts, "_MOST_COPIED_FILES", 5)
    (repository.root / "ignored-empty").mkdir()
    repository.file("ignored-clone/data", "").git("init", "ignored-clone")
    for number in range(9):
        repository.file(f"ignored-many/{number}", "")
    repository.file("ignored-place/data", "")
    made = checkout()
    (made.folder / "ignored-many").mkdir()
    (made.folder / "ignored-place").symlink_to("nowhere")
    assert made.add_ignored_data(older_than=time.time() + 9)
    assert (made.folder / "ignored-empty").is_dir()
    assert [x.name for x in (made.folder / "ignored-clone").iterdir()] == ["data"]
    assert len(list((made.folder / "ignored-many").iterdir())) == 9
