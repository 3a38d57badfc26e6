"""Asking git."""

import os
import re
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_numgold.errors import GitError


def git(near: Path, *arguments: str, index: Path | None = None) -> str:
    """Run it in the nearest folder that exists, with a scratch `index` if one is given."""
    folder = next(path for path in (near, *near.parents) if path.is_dir())
    variables = os.environ | ({"GIT_INDEX_FILE": str(index)} if index else {})
    command = ["git", "--literal-pathspecs", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True)
    except FileNotFoundError:
        raise GitError("git isn't installed") from None
    if done.returncode:
        raise GitError(f"git {arguments[0]}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).strip()


def revision_label(near: Path, revision: str = "HEAD") -> str | None:
    """Such as "main (1a2b3c4d)"; None outside a repository."""
    with suppress(GitError):
        commit = git(near, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        name = git(near, "branch", "--show-current") if revision == "HEAD" else revision
        return commit[:8] if commit.startswith(name) else f"{name} ({commit[:8]})"
    return None


def left_out_of_checkout(root: Path) -> Callable[[str], bool]:
    """Tells whether a path from `root` may be absent only because git didn't check it out."""
    if not any((folder / ".git").exists() for folder in (root, *root.resolve().parents)):
        return lambda path: False
    try:
        listing = git(root, "ls-files", "-t", "--stage", "-z")
    except GitError:
        return lambda path: True
    skipped, submodules = set(), []
    for line in filter(None, listing.split("\0")):
        facts, _, path = line.partition("\t")
        if facts.split()[1] == "160000":
            submodules.append(f"{path}/")
        elif facts.startswith("S"):
            skipped.add(path)
    return lambda path: path in skipped or path.startswith(tuple(submodules))


def export(top: Path, revision: str, target: Path, folder: str = "") -> None:
    """Check out a revision, or a folder of it, without touching the repository.

    A scratch index lets filters such as Git LFS apply.
    """
    target.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:
        index = Path(scratch, "index")
        part = [f"--prefix={folder}/", f"{revision}:{folder}"] if folder else [revision]
        git(top, "read-tree", *part, index=index)
        git(
            top, "checkout-index", "--all", "--force", f"--prefix={target.as_posix()}/", index=index
        )
        listing = git(top, "ls-files", "--stage", "-z", index=index)
    for commit, path in re.findall(r"(?:^|\0)160000 (\w+) \d\t([^\0]+)", listing):
        if (top / path / ".git").exists():
            with suppress(GitError):  # a submodule without that commit stays empty
                export(top / path, commit, target / path)
