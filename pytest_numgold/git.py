"""Asking git."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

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
