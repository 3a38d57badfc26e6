"""Implements `numgold mv` and `numgold rm`."""

import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pytest_numgold.cli.locate import key_of, locate, main_goldens, mirror
from pytest_numgold.errors import DamagedGoldenError, UsageError
from pytest_numgold.report import words
from pytest_numgold.runtime.variables import WIDTH_SUFFIX
from pytest_numgold.store import names
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder
from pytest_numgold.store.layout import GoldensFolder
from pytest_numgold.store.manifest import Entry, Manifest
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.owners import Owner
from pytest_numgold.store.survey import manifest_paths
from pytest_numgold.store.writer import Writer, locked_writers

# The move of a whole folder is only counted, since its list would fill the screen.
_MOST_LISTED = 20


class _Test(NamedTuple):
    """Names the golden of one test in one goldens folder."""

    goldens: GoldensFolder
    key: str

    def read(self) -> tuple[dict[str, Entry], dict[str, Entry]]:
        """Return this project's entries, and those of others that share the folder."""
        manifest = Folder(Files(self.goldens.folder)).manifest_of(self.key)
        entries = manifest.entries if manifest else {}
        owner = Owner(*self.goldens)
        own = {name: x for name, x in entries.items() if owner.has_project_of(x, self.key)}
        return own, {name: x for name, x in entries.items() if name not in own}


def move(options: Namespace) -> int:
    """Move goldens, all or none. Each arrives before it leaves, in case the command is killed."""
    if len(options.ids) % 2:
        raise UsageError("mv takes pairs of ids: OLD NEW")
    tests = [_test_of(argument, options.golden_dir) for argument in options.ids]
    with locked_writers(test.goldens.folder for test in tests) as writers:
        pairs = []
        for old, new in zip(tests[::2], tests[1::2], strict=True):
            pairs += _expanded(old, new)
        _refuse_collisions(pairs)
        with ExitStack() as undo:
            for old, new in _in_safe_order(dict(pairs)):
                _move(old, new, writers)
                undo.callback(_move, new, old, writers)
            undo.pop_all()
    if len(pairs) <= _MOST_LISTED:
        for old, new in pairs:
            print(f"{old.key} -> {new.key}")
    print(f"moved the goldens of {words.count(len(pairs), 'test')}")
    return 0


def _test_of(argument: str, folder: Path | None) -> _Test:
    if folder is None:
        return _Test(*key_of(argument))
    file, colons, test = WIDTH_SUFFIX.sub("", argument).partition("::")
    goldens = GoldensFolder(main_goldens().root, Path(os.path.normpath(Path.cwd() / folder)))
    return _Test(goldens, Path(file).as_posix() + colons + test)


def _expanded(old: _Test, new: _Test) -> list[tuple[_Test, _Test]]:
    """Turn the move of a function, class, file or folder into one move for each golden in it."""
    (file, colons, _) = old.key.partition("::")
    folder = Folder(Files(old.goldens.folder))
    keys = []
    is_one = "[" in old.key.partition("::")[2]
    start = mirror(old.goldens, old.key if is_one else file)
    for path in manifest_paths(old.goldens.folder, start):
        if manifest := folder.manifest_at(path):
            # Its file may have been moved before, together with its goldens.
            here = f"{file}::{manifest.test.partition('::')[2]}"
            keys += [x for x in {here, manifest.test} if names.manifest_path(x) == path]
    chosen = [
        x for x in sorted(keys) if names.lies_under(x, old.key) and _Test(old.goldens, x).read()[0]
    ]
    if not chosen:
        raise UsageError(f"found no goldens of {old.key}")
    # A folder's name may have a dot too, but not a test file's suffix.
    is_file = chosen[0].partition("::")[0] == file
    is_to_folder = (new.goldens.root / new.key).is_dir() or not Path(new.key).suffix[1:].isalpha()
    if is_file and is_to_folder and "::" not in new.key:
        new = new._replace(key=f"{new.key}/{old.key.rpartition('/')[2]}".lstrip("/"))
    if bool(colons) != ("::" in new.key):
        raise UsageError(f"{old.key} and {new.key} must both be ids of tests, or both be paths")
    if any("[" in new.key.partition("::")[2] and key != old.key for key in chosen):
        raise UsageError(f"{old.key} has goldens for parameters, so {new.key} can't name one")
    return [
        (_Test(old.goldens, x), _Test(new.goldens, new.key + x.removeprefix(old.key)))
        for x in chosen
    ]


def _refuse_collisions(pairs: list[tuple[_Test, _Test]]) -> None:
    """Refuse moves that would overwrite a golden."""
    olds, news = {old for old, _ in pairs}, {new for _, new in pairs}
    if not len(olds) == len(news) == len(pairs):
        raise UsageError("two of the moves have the same source or the same target")
    for old, new in pairs:
        own, others = new.read()
        if (own and new not in olds) or others.keys() & old.read()[0].keys():
            raise UsageError(
                f"{new.key} already has a golden. Move that too, or delete it with numgold rm."
            )


def _in_safe_order(pending: dict[_Test, _Test]) -> Iterator[tuple[_Test, _Test]]:
    """Order moves so that none overwrites a golden that has yet to leave.

    A circle of moves takes a detour.
    """
    while pending:
        chain = [next(iter(pending))]
        target = pending[chain[0]]
        while target in pending and target != chain[0]:
            chain.append(target)
            target = pending[target]
        if target == chain[0]:
            aside = target._replace(key=f"{target.key} (moving)")
            yield target, aside
            pending[aside] = pending.pop(target)
            chain = [aside, *chain[1:]]
        yield from ((old, pending.pop(old)) for old in reversed(chain))


def _move(old: _Test, new: _Test, writers: Mapping[Path, Writer]) -> None:
    """Move this project's entries of one test, with their arrays and environments."""
    source = writers[old.goldens.folder]
    target = writers[new.goldens.folder]
    entries, others = old.read()
    paths = names.manifest_path(old.key), names.manifest_path(new.key)
    for digest in {x.digest for each in entries.values() for x in each.arrays if x.values is None}:
        here, there = (names.array_path(path, digest) for path in paths)
        if source.folder.files.size(here) is None:
            raise DamagedGoldenError(source.folder.files.show(here), "is missing, so nothing moved")
        if target.folder.files.size(there) is None:
            target.stage_copy(source.root / here, there)
    used = {record.environment for entry in entries.values() for record in entry.records}
    environments = {}
    for identifier in used:
        if fields := source.folder.environment(identifier):
            environments[identifier] = fields
    target.commit(Manifest(new.key, new.read()[1] | entries), environments)
    source.remove(Manifest(old.key, others | entries), entries)


def remove(options: Namespace) -> int:
    """Delete goldens, but none unless all that are named exist."""
    places = {locate(argument): argument for argument in options.ids}
    with locked_writers(goldens.folder for goldens, _ in places) as writers:
        chosen = [
            (writers[goldens.folder], *_choose(goldens, path, argument, options.entry))
            for (goldens, path), argument in places.items()
        ]
        for writer, manifest, entries in chosen:
            writer.remove(manifest, entries)
            print(f"deleted {words.count(len(entries), 'golden')} of {manifest.test}")
    return 0


def _choose(
    goldens: GoldensFolder, path: str, argument: str, named: list[str] | None
) -> tuple[Manifest, set[str]]:
    """Return the manifest that an argument of `rm` means, and the entries to delete from it."""
    folder = Folder(Files(goldens.folder))
    manifest = None
    if "::" in argument:
        goldens, key = key_of(argument)
        manifest = folder.manifest_of(key)
    elif (goldens.folder / path).is_file():
        manifest = folder.manifest_at(path)
    if manifest is None or manifest_path(manifest.test) != path:
        raise UsageError(f"{argument} isn't one test: give its id, such as test_a.py::test_b")
    entries = set(manifest.entries)
    if "::" in argument:
        owner = Owner(*goldens)
        entries = {x for x in entries if owner.has_project_of(manifest.entries[x], manifest.test)}
    if not entries:
        raise UsageError(f"the golden of {manifest.test} belongs to another project")
    if unknown := sorted(set(named or ()) - entries):
        known = words.clipped(", ".join(map(repr, sorted(entries))), 200)
        raise UsageError(f"{manifest.test} has no entry {unknown[0]!r}; it has {known}")
    return manifest, set(named or entries)
