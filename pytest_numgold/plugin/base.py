"""The commit that `--golden-against` compares with, and its source in a scratch folder."""

import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest
from filelock import FileLock

from pytest_numgold.environment.distributions import BUILD_FILES, Project, installed_on
from pytest_numgold.errors import GitError
from pytest_numgold.git import export, git
from pytest_numgold.golden.context import Context
from pytest_numgold.plugin.child.tree import Tree
from pytest_numgold.runtime.scratch import scratch_folder
from pytest_numgold.runtime.start import process_start

REPORT_FORM = (
    "Next: build the base, run its tests with --golden-report base.json, and then check this "
    "revision on the same machine with --golden-against base.json."
)
_COMMITS_CACHED = 3
# Written by a build, as setuptools-scm does, and imported by the package.
_VERSION_FILES = ("_version.py", "version.py", "__version__.py")


class Base(NamedTuple):
    commit: str
    label: str
    tree: Tree

    def cache(self, config: pytest.Config) -> Path:
        """A folder for its results. Those of a few other commits are kept."""
        if not hasattr(config, "cache"):
            return self.tree.scratch / "results"
        folder = config.cache.mkdir("numgold-base")
        (folder / self.commit).mkdir(exist_ok=True)
        (folder / self.commit).touch()
        by_age = sorted(folder.iterdir(), key=lambda each: each.stat().st_mtime, reverse=True)
        for old in by_age[_COMMITS_CACHED:]:
            shutil.rmtree(old, ignore_errors=True)
        return folder / self.commit

    def check_out(self) -> None:
        """Once, whichever process needs it first."""
        tree, done = self.tree, self.tree.scratch / "exported"
        with FileLock(tree.scratch / "exporting"):
            if done.exists():
                return
            export(tree.top, self.commit, tree.export)
            ignored = git(tree.top, "ls-files", "-zoi", "--exclude-standard", "--directory")
            for path in map(Path, ignored.split("\0")):
                if path.name in _VERSION_FILES and (tree.export / path).parent.is_dir():
                    shutil.copy(tree.top / path, tree.export / path)
            done.touch()


def find_base(config: pytest.Config, context: Context, revision: str) -> Base:
    if context.owner.rank is not None:
        raise pytest.UsageError(f"--golden-against can't start a rank's base. {REPORT_FORM}")
    try:
        top = Path(git(context.root, "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        raise pytest.UsageError(
            f"--golden-against {revision} needs a git repository ({error}). {REPORT_FORM}"
        ) from None
    commit = _merge_base(top, revision)
    stack = ExitStack()
    config.add_cleanup(stack.close)
    scratch = stack.enter_context(scratch_folder())
    tree = Tree(top, scratch, _library_folders(top), _own_modules(top, context.root))
    label = commit[:8] if commit.startswith(revision) else f"{revision} ({commit[:8]})"
    return Base(commit, label, tree)


def _merge_base(top: Path, revision: str) -> str:
    is_shallow = git(top, "rev-parse", "--is-shallow-repository") == "true"
    problem = (
        f"git knows no revision {revision!r}. Check its name, or fetch it; a fresh clone may "
        "know a branch only as origin/NAME."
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
        raise pytest.UsageError(f"--golden-against: {problem}") from None


def _library_folders(top: Path) -> list[Path]:
    """Python's own folders, and those that `pip --target` filled."""
    targets = [x for x in map(Path, process_start().import_path) if any(x.glob("*.dist-info"))]
    folders = [x.resolve() for x in (Path(sys.prefix), Path(sys.base_prefix), *targets)]
    inside = [x for x in folders if x != top and x.is_relative_to(top)]
    return [x for x in inside if not git(top, "ls-files", "--", str(x))]


def _own_modules(top: Path, root: Path) -> frozenset[str]:
    """Also those of a monorepo's other packages."""
    files = map(Path, git(top, "ls-files", "-z").split("\0"))
    folders = {root, *(top / file.parent for file in files if file.name in BUILD_FILES)}
    projects = list(map(Project, folders))
    installed = installed_on(process_start().import_path).values()
    copies = [x for x in installed if not x.is_editable and any(p.owns(x) for p in projects)]
    names = frozenset().union(*(x.modules for x in projects), *(x.modules for x in copies))
    return names - sys.stdlib_module_names
