"""This module reads a folder as a mapping by file name, and a zarr store as its arrays."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pytest_numgold.values.converters.containers import MOST_BYTES, Deferred, group, numbered
from pytest_numgold.values.files.packages import library
from pytest_numgold.values.files.records import first_rows

# Each file adds arrays to the manifest, which may have 32 MiB.
MOST_FILES = 10_000

# File managers leave these in a folder that someone has looked at.
_CLUTTER = (".DS_Store", "Thumbs.db")
# pyarrow, Spark and DuckDB name the parts of a dataset with a new UUID each time.
_PART_ID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(?=.*\.parquet(\.crc)?$)")
_ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_ZARR_CHUNK = re.compile(r"c|c?[\d.]+")

# It takes the steps into a folder, such as `['logs']['a.txt']`, and the name at their end.
IsIgnored = Callable[[str, str], bool]


def read_folder(path: Path, is_ignored: IsIgnored) -> Any:
    return _Listing(path, is_ignored).of(path, "", is_zarr=False)


class _Listing:
    """Counts all of a folder before any of it is read. The walk reads the paths that it lists."""

    def __init__(self, top: Path, is_ignored: IsIgnored) -> None:
        self._top = top.resolve()
        self._is_ignored = is_ignored
        self._open_folders: list[Path] = []
        self._files = 0
        self._bytes = 0

    def of(self, folder: Path, steps: str, *, is_zarr: bool) -> Any:
        is_zarr = is_zarr or folder.suffix.lower() == ".zarr"
        paths = [path for path in folder.iterdir() if path.name not in _CLUTTER]
        metadata = {path.name for path in paths if is_zarr and path.name in _ZARR_METADATA}
        paths = [path for path in paths if path.name not in metadata]
        is_array = _is_zarr_array(folder, metadata)
        if is_array:
            paths = [path for path in paths if not _ZARR_CHUNK.fullmatch(path.name)]
        self._open_folders.append(folder.resolve())
        members = {
            name: self._member(path, f"{steps}[{name!r}]", name, is_zarr)
            for name, path in _by_stable_name(paths).items()
        }
        self._open_folders.pop()
        if is_array:
            array = Deferred(partial(library("zarr").open_array, str(folder), mode="r"))
            return group(members, array=array) if members else array
        return group(members, attrs=_zarr_attributes(folder, metadata))

    def _member(self, path: Path, steps: str, name: str, is_zarr: bool) -> Any:
        if self._is_ignored(steps, name):
            return path
        if path.is_symlink():
            target = path.resolve()
            # What a link leads to inside the folder is checked where it is.
            if target.is_relative_to(self._top):
                return "a link to " + os.path.relpath(target, self._top).replace(os.sep, "/")
            if not target.exists():
                raise ValueError(f"the link {path} leads to {target}, which is missing")
            if any(folder.is_relative_to(target) for folder in self._open_folders):
                raise ValueError(f"the link {path} leads to a folder that holds the link itself")
        self._count(path)
        return self.of(path, steps, is_zarr=is_zarr) if path.is_dir() else path

    def _count(self, path: Path) -> None:
        self._files += 1
        self._bytes += path.stat().st_size
        if self._files > MOST_FILES or self._bytes > MOST_BYTES:
            raise ValueError(
                f"a folder may hold up to {MOST_FILES:,} files of {MOST_BYTES >> 30} GiB in all. "
                "Assert a part of it, or leave some out with ignore="
            )


def _by_stable_name(paths: list[Path]) -> dict[str, Path]:
    """Name each path without the UUID of a Parquet part, and number those that are then alike."""
    parts = [path for path in paths if _PART_ID.search(path.name) and path.suffix == ".parquet"]
    if len({_stable_name(path) for path in parts}) < len(parts):
        parts.sort(key=lambda path: (first_rows(path), path.read_bytes()))
    others = sorted(set(paths) - set(parts))
    return numbered((_stable_name(path), path) for path in parts + others)


def _stable_name(path: Path) -> str:
    return _PART_ID.sub("UUID", path.name)


def _is_zarr_array(folder: Path, metadata: set[str]) -> bool:
    if "zarr.json" in metadata:
        return bool(json.loads((folder / "zarr.json").read_bytes())["node_type"] == "array")
    return ".zarray" in metadata


def _zarr_attributes(folder: Path, metadata: set[str]) -> Any:
    """Return a group's attributes. Its members are the folder's, whatever its metadata lists."""
    if "zarr.json" in metadata or ".zgroup" in metadata:
        return library("zarr").open_group(str(folder), mode="r").attrs.asdict()
    return folder / ".zattrs" if ".zattrs" in metadata else None
