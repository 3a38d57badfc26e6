"""Implements `numgold diff`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_numgold.cli.locate import defaults_in, main_goldens
from pytest_numgold.compare.values import Comparison
from pytest_numgold.errors import GitError, UsageError
from pytest_numgold.git import export_folder, git, revision_label
from pytest_numgold.record.changes import describe_change
from pytest_numgold.report.changes import change_lines
from pytest_numgold.report.markdown import markdown_report
from pytest_numgold.report.model import Report
from pytest_numgold.results import Change
from pytest_numgold.store.survey import Address, Found, goldens_in, origins_of


def diff(options: Namespace) -> int:
    """Print what changed between the goldens of two revisions or folders."""
    goldens = main_goldens()
    golden_dir = (options.golden_dir or goldens.folder).resolve()
    with ExitStack() as stack:

        def side(name: str | None) -> tuple[Path, str]:
            """Return the folder of one side, and its name in a heading."""
            if name is None:
                return golden_dir, "the working tree"
            if Path(name).is_dir() and not _is_revision(name, golden_dir):
                return Path(name), name
            scratch = Path(stack.enter_context(TemporaryDirectory()))
            return _export(name, golden_dir, scratch), revision_label(golden_dir, name) or name

        old, old_name = side(options.old)
        new, new_name = side(options.new)
        if not (old.is_dir() or new.is_dir()):
            raise UsageError(f"found no goldens at {golden_dir}; name them with --golden-dir")
        comparison = Comparison(defaults=defaults_in(goldens), pictures=bool(options.html))
        # A revision has only the manifests, if git ignores the arrays.
        is_revision = _is_revision(options.old, golden_dir)
        changes = list(_changes(goldens_in(old), goldens_in(new), comparison, is_revision))
    report = Report("Changes to goldens", f"From {old_name} to {new_name}.", changes=changes)
    if not changes:
        print("no golden changed")
    elif options.markdown:
        print(markdown_report(report))
    else:
        print(*change_lines(changes, all_of_them=options.verbose), sep="\n")
    if options.html:
        from pytest_numgold.report.html import html_report

        options.html.parent.mkdir(parents=True, exist_ok=True)
        options.html.write_bytes(html_report(report))
    return 0


def _changes(
    before: dict[Address, Found],
    after: dict[Address, Found],
    comparison: Comparison,
    may_lack_arrays: bool,
) -> Iterator[Change]:
    """Describe each golden that differs, following those that moved to another test."""
    origins = origins_of(before, after)
    left = set(origins.values())
    for spot in sorted(before.keys() | after.keys()):
        was = None if spot in left else before.get(spot)
        now = after.get(spot)
        if spot in origins:
            if was:  # it was overwritten
                yield describe_change(was.test, spot[1], was.golden, None, comparison)
            was = before[origins[spot]]
        latest = now or was
        if not latest:
            continue
        rules = latest.golden.entry.rules
        versions = (was and was.golden, now and now.golden)
        change = describe_change(
            latest.test,
            spot[1],
            *versions,
            comparison._replace(rules=rules),
            may_lack_arrays=may_lack_arrays,
        )
        if was and spot in origins:
            change.action = "moved to another test"
            change.old_test = was.test
            if was.test == latest.test:  # with its folder, and not yet recorded there
                change.test = spot[0]
        if change.action != "unchanged":
            yield change


def _tree(revision: str, near: Path) -> str:
    return git(near, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}")


def _is_revision(name: str, near: Path) -> bool:
    try:
        return bool(_tree(name, near))
    except GitError:
        return False


def _export(revision: str, golden_dir: Path, scratch: Path) -> Path:
    """Copy the goldens of a revision into `scratch`, and return their folder."""
    top = Path(git(golden_dir, "rev-parse", "--show-toplevel"))
    if not _is_revision(revision, top):
        raise UsageError(f"{revision!r} is neither a git revision nor a folder")
    folder = golden_dir.relative_to(top.resolve()).as_posix()
    tree = _tree(revision, top)
    if git(top, "ls-tree", tree, "--", folder):
        export_folder(top, tree, folder, scratch / "tree")
    return scratch / "tree" / folder
