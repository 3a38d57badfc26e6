"""`numgold diff`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_numgold.cli.locate import UsageError, find_project
from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.records import Change
from pytest_numgold.compare.rule import Rules
from pytest_numgold.errors import GitError
from pytest_numgold.git import export, git
from pytest_numgold.golden.changes import describe_change
from pytest_numgold.report.markdown import changes_markdown
from pytest_numgold.report.page import html_report
from pytest_numgold.report.summary import change_lines
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder, Version
from pytest_numgold.store.survey import manifest_paths


def diff(options: Namespace) -> int:
    golden_dir = (options.golden_dir or find_project()[1]).resolve()
    with ExitStack() as stack:

        def folder_of(side: str) -> Path:
            if Path(side).is_dir() and not _is_revision(side, golden_dir):
                return Path(side)
            return _export(side, golden_dir, Path(stack.enter_context(TemporaryDirectory())))

        old, new = folder_of(options.old), folder_of(options.new) if options.new else golden_dir
        if not (old.is_dir() or new.is_dir()):
            raise UsageError(f"found no goldens at {golden_dir}; name them with --golden-dir")
        changes = list(_changes(old, new, Comparison(pictures=bool(options.html))))
    if not changes:
        print("no golden changed")
    elif options.markdown:
        print(changes_markdown(changes))
    else:
        print(*change_lines(changes, all_of_them=True), sep="\n")
    if options.html:
        options.html.parent.mkdir(parents=True, exist_ok=True)
        options.html.write_bytes(html_report([], changes, {}))
    return 0


def _changes(old: Path, new: Path, comparison: Comparison) -> Iterator[Change]:
    before, after = _versions(old), _versions(new)
    for golden in sorted(before.keys() | after.keys()):
        was, now = before.get(golden), after.get(golden)
        rules = now.entry.rules if now else Rules()
        change = describe_change(*golden, was, now, comparison._replace(rules=rules))
        if change.action != "unchanged":
            yield change


def _versions(root: Path) -> dict[tuple[str, str], Version]:
    folder = Folder(Files(root))
    return {
        (manifest.test, name): Version(entry, folder, path)
        for path in manifest_paths(root)
        if (manifest := folder.manifest_at(path))
        for name, entry in manifest.entries.items()
    }


def _tree(revision: str, near: Path) -> str:
    return git(near, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}")


def _is_revision(name: str, near: Path) -> bool:
    try:
        return bool(_tree(name, near))
    except GitError:
        return False


def _export(revision: str, golden_dir: Path, scratch: Path) -> Path:
    top = Path(git(golden_dir, "rev-parse", "--show-toplevel"))
    if not _is_revision(revision, top):
        raise UsageError(f"{revision!r} is neither a git revision nor a folder")
    folder, tree = golden_dir.relative_to(top.resolve()).as_posix(), _tree(revision, top)
    if git(top, "ls-tree", tree, "--", folder):
        export(top, tree, scratch, folder)
    return scratch / folder
