"""Goes from what a user types to a goldens folder, and a place in it."""

import os
from pathlib import Path

from pytest_numgold.compare.rule import Defaults
from pytest_numgold.errors import UsageError
from pytest_numgold.runtime.variables import WIDTH_SUFFIX
from pytest_numgold.settings import configuration_in, defaults_of
from pytest_numgold.store import names
from pytest_numgold.store.layout import GoldensFolder, Layout, goldens_around
from pytest_numgold.store.survey import root_of


def main_goldens() -> GoldensFolder:
    """Return the goldens folder of the project around the working directory."""
    return goldens_around(Path.cwd()) or GoldensFolder(Path.cwd(), Path.cwd() / "goldens")


def defaults_in(goldens: GoldensFolder) -> Defaults:
    configuration = configuration_in(goldens.root)
    return defaults_of(configuration) if configuration else Defaults()


def key_of(argument: str) -> tuple[GoldensFolder, str]:
    """Return the goldens folder and the key for a test's id, or for the start of one.

    A file may also be given from the root, as pytest prints it.
    """
    file, colons, test = WIDTH_SUFFIX.sub("", argument).partition("::")
    layout = Layout(main_goldens())
    paths = [
        Path(os.path.normpath(x / file.replace("\\", "/"))) for x in (Path.cwd(), layout.main.root)
    ]
    known = (x for x in paths if x.exists() or layout.place_of(x).has_goldens)
    goldens, file = layout.place_of(next(known, paths[0]))
    return goldens, file + colons + test


def mirror(goldens: GoldensFolder, key: str) -> str:
    """Return where the goldens of a test, a test file or a folder of tests lie."""
    if "::" in key:
        return names.manifest_path(key)
    is_folder = (goldens.root / key).is_dir() or not Path(key).suffix
    return names.directory_folder(key) if is_folder else names.file_folder(key)


def locate(argument: str) -> tuple[GoldensFolder, str]:
    """Return a goldens folder, and the manifest or subfolder in it that `argument` means."""
    goldens = main_goldens()
    start = ""
    path = Path(argument).resolve()
    folder = (root_of(path) if argument else None) or goldens.folder.resolve()
    if argument and "::" not in argument and path.is_relative_to(folder):
        around = goldens_around(folder.parent)
        if around and around.folder.resolve() == folder:
            goldens = around
        goldens = goldens._replace(folder=folder)
        start = "/".join(path.relative_to(folder).parts)
    elif argument:
        goldens, key = key_of(argument)
        start = mirror(goldens, key)
    if not (goldens.folder / start).exists():
        raise UsageError(f"found no goldens at {argument or goldens.folder}")
    return goldens._replace(folder=goldens.folder.resolve()), start
