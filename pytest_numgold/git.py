"""Ask git about a repository and check out its commits, without changing it."""

import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_numgold.errors import GitError, UsageError

# What `git rev-parse --local-env-vars` lists, but for the settings that CI passes in that way.
_OF_A_REPOSITORY = frozenset(
    {"GIT_DIR", "GIT_WORK_TREE", "GIT_IMPLICIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE"}
    | {"GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_CONFIG", "GIT_PREFIX"}
    | {"GIT_GRAFT_FILE", "GIT_SHALLOW_FILE", "GIT_NO_REPLACE_OBJECTS", "GIT_REPLACE_REF_BASE"}
    | {"GIT_INTERNAL_SUPER_PREFIX"}
)
LFS_POINTER = b"version https://git-lfs"
_LARGEST_LFS_POINTER = 1024  # by the specification of Git LFS
_SUBMODULE = "160000"  # its mode in the index
# A user's settings would otherwise add lines and colours to what is parsed here.
_PLAIN_OUTPUT = ("-c", "log.showSignature=false", "-c", "color.ui=false")
_ON_ALL_CORES = ("-c", "checkout.workers=0")


def git(near: Path, *arguments: str, variables: Mapping[str, str] = {}, stdin: str = "") -> str:
    """Run git in the nearest folder that exists, and return what it prints."""
    folder = next(path for path in (near, *near.parents) if path.is_dir())
    command = ["git", "--literal-pathspecs", *_PLAIN_OUTPUT, *_ON_ALL_CORES, *arguments]
    variables = without_repository(os.environ) | dict(variables)
    try:
        done = subprocess.run(
            command, cwd=folder, env=variables, input=os.fsencode(stdin), capture_output=True
        )
    except FileNotFoundError:
        raise GitError("git isn't installed") from None
    if done.returncode:
        raise GitError(f"git {arguments[0]}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).strip()


def without_repository(variables: Mapping[str, str]) -> dict[str, str]:
    """Drop the variables of a hook, under which git takes any folder for the working tree."""
    return {name: value for name, value in variables.items() if name not in _OF_A_REPOSITORY}


def top_of(near: Path) -> Path:
    return Path(git(near, "rev-parse", "--show-toplevel")).resolve()


def tracked_files(top: Path) -> set[str]:
    """Return the files that git tracks, also in submodules."""
    files = _names(git(top, "ls-files", "-z"))
    for submodule in _submodules(top):
        files.remove(submodule)
        files.update(f"{submodule}/{file}" for file in tracked_files(top / submodule))
    return files


def untracked_files(top: Path) -> set[str]:
    """Return the files that git neither tracks nor ignores, also in submodules."""
    files = _names(git(top, "ls-files", "-zo", "--exclude-standard"))
    for submodule in _submodules(top):
        files.update(f"{submodule}/{file}" for file in untracked_files(top / submodule))
    return files


def changed_files(top: Path, commit: str) -> list[str]:
    """Return the files that may differ from a commit's, also in submodules."""
    files = _changed_tracked_files(top, commit) | untracked_files(top)
    return sorted(file for file in files if "__pycache__" not in file.split("/"))


def _changed_tracked_files(top: Path, commit: str) -> set[str]:
    # Unlike `git diff`, this never writes to the index.
    listing = git(top, "diff-index", "--name-only", "-z", "--ignore-submodules=none", commit)
    files = _names(listing)
    for submodule in files.intersection(_submodules(top)):
        try:
            then = git(top, "rev-parse", f"{commit}:{submodule}")
            inner = _changed_tracked_files(top / submodule, then)
        except GitError:  # it is new, or lacks that commit
            inner = tracked_files(top / submodule)
        files.remove(submodule)
        files.update(f"{submodule}/{file}" for file in inner)
    return files


def _submodules(top: Path) -> list[str]:
    """Return those that are checked out."""
    paths = re.findall(rf"(?:^|\0){_SUBMODULE} [^\t]+\t([^\0]+)", git(top, "ls-files", "-sz"))
    return [path for path in dict.fromkeys(paths) if (top / path / ".git").exists()]


def _names(listing: str) -> set[str]:
    return set(listing.split("\0")) - {""}


def merge_base(top: Path, revision: str, flag: str) -> str:
    is_shallow = git(top, "rev-parse", "--is-shallow-repository") == "true"
    problem = (
        f"git knows no revision {revision!r}. Check its name, or fetch it; a fresh clone may "
        "know a branch only as origin/NAME. For another environment, give the path of its python."
    )
    try:
        other = git(top, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        problem = f"HEAD and {revision} have no commit in common. Name a revision of this history."
        return git(top, "merge-base", "HEAD", other)
    except GitError:
        if is_shallow:
            problem += (
                " This clone is shallow: run `git fetch --unshallow`, or give actions/checkout "
                "`fetch-depth: 0`."
            )
        raise UsageError(f"{flag}: {problem}") from None


def recording_commit(top: Path, manifest: Path) -> str | None:
    """Return the last commit that changed a golden's bits, which a rename doesn't."""
    for search in (['-G"(bits|digest|accepted)"', "--follow"], []):
        if commit := git(top, "log", "-1", "--format=%H", "-s", *search, "--", str(manifest)):
            return commit
    return None


def revision_label(near: Path, revision: str = "HEAD") -> str | None:
    """Return a label such as "main (1a2b3c4d)", or None outside a repository."""
    with suppress(GitError):
        commit = git(near, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        name = git(near, "branch", "--show-current") if revision == "HEAD" else revision
        return base_label(name, commit)
    return None


def base_label(name: str, commit: str) -> str:
    return commit[:8] if commit.startswith(name) else f"{name} ({commit[:8]})"


def left_out_of_checkout(root: Path) -> Callable[[str], bool]:
    """Return a test of whether git may have left out a path, which is given from `root`."""
    if not any((folder / ".git").exists() for folder in (root, *root.resolve().parents)):
        return lambda path: False
    try:
        listing = git(root, "ls-files", "-t", "--stage", "-z")
    except GitError:
        return lambda path: True
    skipped = set()
    submodules = []
    for line in filter(None, listing.split("\0")):
        facts, _, path = line.partition("\t")
        if facts.split()[1] == _SUBMODULE:
            submodules.append(f"{path}/")
        elif facts.startswith("S"):
            skipped.add(path)
    return lambda path: path in skipped or path.startswith(tuple(submodules))


def ignored_in(top: Path) -> list[Path]:
    """Return the files and the whole folders that git ignores, also in submodules."""
    listing = git(top, "ls-files", "-zoi", "--exclude-standard", "--directory")
    ignored = [Path(name) for name in sorted(_names(listing))]
    for submodule in _submodules(top):
        ignored += [submodule / inner for inner in ignored_in(top / submodule)]
    return ignored


def export(top: Path, commit: str, target: Path) -> None:
    """Check out as much of a commit as the working tree has, without touching the repository."""
    with _scratch_checkout(top, target) as run:
        run("read-tree", "-mu", "--no-recurse-submodules", commit, GIT_LFS_SKIP_SMUDGE="1")
        entries = [x.partition("\t") for x in run("ls-files", "--stage", "-z").split("\0") if x]
        pointers = [path for _, _, path in entries if _is_lfs_pointer(target / path)]
        skipped = {path for path in pointers if _is_lfs_pointer(top / path)}
        wanted = [path for path in pointers if path not in skipped]
        if skipped:  # then one that the working tree lacks is skipped too
            wanted = [path for path in wanted if (top / path).exists()]
        for path in wanted:
            (target / path).unlink()
        if wanted:
            run("checkout-index", "-z", "--stdin", stdin="\0".join(wanted))
    for facts, _, path in entries:
        if facts.startswith(_SUBMODULE) and (top / path / ".git").exists():
            with suppress(GitError):  # a submodule without that commit stays empty
                export(top / path, facts.split()[1], target / path)


def export_paths(top: Path, tree: str, paths: Sequence[str], target: Path) -> None:
    """Check out those of some files and folders that exist, with what Git LFS keeps."""
    with _scratch_checkout(top, target) as run:
        run("read-tree", "--no-sparse-checkout", tree)
        run("checkout-index", "-z", "--stdin", stdin=run("ls-files", "-z", "--", *paths))


@contextmanager
def _scratch_checkout(top: Path, target: Path) -> Iterator[Callable[..., str]]:
    """Give a git with another working tree and index. Filters and sparse patterns still apply."""
    target.mkdir(parents=True, exist_ok=True)
    repository = git(top, "rev-parse", "--absolute-git-dir")
    with TemporaryDirectory(dir=target.parent) as scratch:
        own = {"GIT_DIR": repository, "GIT_WORK_TREE": str(target)}
        own["GIT_INDEX_FILE"] = str(Path(scratch, "index"))

        def run(*arguments: str, stdin: str = "", **variables: str) -> str:
            return git(target, *arguments, variables=own | variables, stdin=stdin)

        yield run


def _is_lfs_pointer(file: Path) -> bool:
    with suppress(OSError):
        is_small = file.stat().st_size <= _LARGEST_LFS_POINTER
        return is_small and file.read_bytes().startswith(LFS_POINTER)
    return False
