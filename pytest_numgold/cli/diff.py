"""Implements `numgold diff`."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pytest_numgold.cli.locate import defaults_in, main_goldens
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.values import Comparison
from pytest_numgold.errors import GitError, UsageError
from pytest_numgold.git import export_paths, git, revision_label, top_of
from pytest_numgold.record.changes import describe_change
from pytest_numgold.record.weakening import Version
from pytest_numgold.report.changes import change_lines
from pytest_numgold.report.markdown import markdown_report
from pytest_numgold.report.model import Report
from pytest_numgold.results import Change
from pytest_numgold.settings import CONFIGURATIONS
from pytest_numgold.store.layout import GoldensFolder, goldens_around
from pytest_numgold.store.survey import goldens_in, origins_of


class _Side(NamedTuple):
    """A side is one of the two versions: its goldens, its settings and its name in a heading."""

    folder: Path
    defaults: Defaults
    label: str


def diff(options: Namespace) -> int:
    """Print what changed between the goldens of two revisions or folders."""
    goldens = main_goldens()
    goldens = goldens._replace(folder=(options.golden_dir or goldens.folder).resolve())
    with TemporaryDirectory() as scratch:
        old = _side(options.old, goldens, Path(scratch, "old"))
        new = _side(options.new, goldens, Path(scratch, "new"))
        if not (old.folder.is_dir() or new.folder.is_dir()):
            raise UsageError(f"found no goldens at {goldens.folder}; name them with --golden-dir")
        comparison = Comparison(defaults=new.defaults, pictures=bool(options.html))
        # A revision has only the manifests, if git ignores the arrays.
        is_revision = _is_revision(options.old, goldens.folder)
        changes = list(_changes(old, new, comparison, is_revision))
    report = Report("Changes to goldens", f"From {old.label} to {new.label}.", changes=changes)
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


def _side(name: str | None, goldens: GoldensFolder, scratch: Path) -> _Side:
    if name is None:
        return _Side(goldens.folder, defaults_in(goldens), "the working tree")
    if Path(name).is_dir() and not _is_revision(name, goldens.folder):
        around = goldens_around(Path(name).resolve().parent)
        return _Side(Path(name), defaults_in(around or goldens), name)
    copy = _export(name, goldens, scratch)
    return _Side(copy.folder, defaults_in(copy), revision_label(goldens.folder, name) or name)


def _changes(
    old: _Side, new: _Side, comparison: Comparison, may_lack_arrays: bool
) -> Iterator[Change]:
    """Describe each golden that differs, following those that moved to another test."""
    before, after = goldens_in(old.folder), goldens_in(new.folder)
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
            stored=Version(was.golden.entry, old.defaults) if was else None,
        )
        if was and spot in origins:
            change.classify("moved to another test")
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


def _export(revision: str, goldens: GoldensFolder, scratch: Path) -> GoldensFolder:
    """Copy the goldens and the settings of a revision into `scratch`."""
    top = top_of(goldens.folder)
    if not _is_revision(revision, top):
        raise UsageError(f"{revision!r} is neither a git revision nor a folder")
    folder = goldens.folder.relative_to(top)
    if not goldens.root.resolve().is_relative_to(top):  # The goldens have their own repository.
        export_paths(top, _tree(revision, top), [folder.as_posix()], scratch)
        return goldens._replace(folder=scratch / folder)
    root = goldens.root.resolve().relative_to(top)
    paths = [folder, *(root / name for name in CONFIGURATIONS)]
    export_paths(top, _tree(revision, top), [path.as_posix() for path in paths], scratch)
    return GoldensFolder(scratch / root, scratch / folder)
