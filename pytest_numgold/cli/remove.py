"""`numgold rm`."""

from argparse import Namespace
from contextlib import ExitStack, closing

from pytest_numgold.cli.locate import key_of, locate
from pytest_numgold.errors import UsageError
from pytest_numgold.report import words
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder
from pytest_numgold.store.homes import Home
from pytest_numgold.store.manifest import Manifest
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.owners import Owner
from pytest_numgold.store.writer import Writer


def remove(options: Namespace) -> int:
    """Deletes nothing unless all that it is given exists."""
    places = {locate(argument): argument for argument in options.ids}
    with ExitStack() as stack:
        writers = {x.folder: stack.enter_context(closing(Writer(x.folder))) for x, _ in places}
        for writer in writers.values():
            writer.open()
            stack.enter_context(writer.locked())
        chosen = [
            (writers[home.folder], *_choose(home, path, argument, options.entry))
            for (home, path), argument in places.items()
        ]
        for writer, manifest, entries in chosen:
            writer.remove(manifest, entries)
            print(f"deleted {words.count(len(entries), 'golden')} of {manifest.test}")
        for writer in writers.values():
            writer.sweep()
    return 0


def _choose(
    home: Home, path: str, argument: str, named: list[str] | None
) -> tuple[Manifest, set[str]]:
    folder, manifest = Folder(Files(home.folder)), None
    if "::" in argument:
        home, key = key_of(argument)
        manifest = folder.manifest_of(key)
    elif (home.folder / path).is_file():
        manifest = folder.manifest_at(path)
    if manifest is None or manifest_path(manifest.test) != path:
        raise UsageError(f"{argument} isn't one test: give its id, such as test_a.py::test_b")
    entries = set(manifest.entries)
    if "::" in argument:
        owner = Owner(*home)
        entries = {x for x in entries if owner.has_project_of(manifest.entries[x], manifest.test)}
    if not entries:
        raise UsageError(f"the golden of {manifest.test} belongs to another project")
    if unknown := sorted(set(named or ()) - entries):
        known = words.clipped(", ".join(map(repr, sorted(entries))), 200)
        raise UsageError(f"{manifest.test} has no entry {unknown[0]!r}; it has {known}")
    return manifest, set(named or entries)
