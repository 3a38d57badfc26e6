"""Ask git about real repositories."""

import shutil
import subprocess

import pytest

from pytest_numgold.git import changed_files, export, git, recording_commit


def test_the_variables_of_a_hook_dont_mislead_git(project, monkeypatch):
    project.file("src/a", "").commit()
    monkeypatch.setenv("GIT_DIR", str(project.root / ".git"))
    top = git(project.root / "src", "rev-parse", "--show-toplevel")
    assert project.root.samefile(top)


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


def test_the_changes_in_a_submodule_are_named_by_their_files(project):
    project.file("vendor/a.h", "old").file("vendor/b.h", "")
    for words in (["init"], ["add", "-A"], ["commit", "-m", "old"]):
        project.git("-C", "vendor", *words)
    project.commit().file("vendor/a.h", "new").git("-C", "vendor", "commit", "-am", "new")
    project.file("vendor/c.h", "")
    changed = set(changed_files(project.root, "HEAD"))
    assert {"vendor/a.h", "vendor/c.h"} <= changed and "vendor" not in changed


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_a_signature_in_the_log_is_not_taken_for_a_commit(project, tmp_path):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    project.commit()
    settings = {"gpg.format": "ssh", "user.signingkey": tmp_path / "key", "commit.gpgsign": "true"}
    for name, value in (settings | {"log.showSignature": "true"}).items():
        project.git("config", name, value)
    project.file("golden.json", '"bits"').commit()
    head = project.git("rev-parse", "HEAD").stdout.strip()
    assert recording_commit(project.root, project.root / "golden.json") == head
