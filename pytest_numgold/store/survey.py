"""Going through a whole goldens folder, without running a test."""

from collections.abc import Iterator
from pathlib import Path

from pytest_numgold.errors import GoldenError
from pytest_numgold.store import names, scan
from pytest_numgold.store.arrays import Reader
from pytest_numgold.store.folder import Folder
from pytest_numgold.store.manifest import Manifest


def root_of(path: Path) -> Path:
    """The goldens folder that holds `path`."""
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    return next((x for x in (folder, *folder.parents) if (x / names.ENVIRONMENTS).is_dir()), folder)


def manifest_paths(root: Path, start: str = "") -> Iterator[str]:
    """The JSON files under `start`, except those that are sound and somebody else's."""
    if (root / start).is_file():
        yield start
    for prefix, files in scan.walk(root, start):
        for path in (prefix + name for name in files if name.endswith(".json")):
            data = scan.read_json(root / path)
            shaped_like_ours = isinstance(data, dict) and {"test", "entries"} <= data.keys()
            if data is None or shaped_like_ours or scan.claims_to_be_ours(data):
                yield path


def damage(folder: Folder, path: str, manifest: Manifest) -> Iterator[GoldenError]:
    """Everything wrong with the arrays and environments that a manifest names."""
    for entry in manifest.entries.values():
        for array in entry.arrays:
            try:
                Reader(folder.files, path, array).verify()
            except GoldenError as error:
                yield error
        for record in entry.records:
            try:
                folder.environment(record.environment)
            except GoldenError as error:
                yield error
