"""This module searches a whole goldens folder for damage, leftovers and goldens that moved."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import xxhash

from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.git import left_out_of_checkout
from pytest_numgold.store import names, scan
from pytest_numgold.store.arrays import Reader
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder, Golden
from pytest_numgold.store.manifest import Manifest


def root_of(path: Path) -> Path | None:
    """Return the goldens folder that is or holds `path`."""
    return next((x for x in (path, *path.parents) if (x / names.ENVIRONMENTS).is_dir()), None)


def manifest_paths(root: Path, start: str = "") -> Iterator[str]:
    """Yield the JSON files under `start`, except those that are plainly somebody else's."""
    if (root / start).is_file():
        yield start
    for prefix, files in scan.walk(root, start):
        with_arrays = {match["stem"] for name in files if (match := scan.ARRAY_FILE.match(name))}
        for name in (name for name in files if name.endswith(".json")):
            data = scan.read_json(Files(root), prefix + name)
            shaped_like_ours = isinstance(data, dict) and {"test", "entries"} <= data.keys()
            # No manifest lies at the top, so what can't be read there isn't one.
            suspect = (data is None and prefix) or name.removesuffix(".json") in with_arrays
            if suspect or shaped_like_ours or scan.claims_to_be_ours(data):
                yield prefix + name


def damage(folder: Folder, path: str, manifest: Manifest) -> Iterator[GoldenError]:
    """Yield everything that is wrong with a manifest's place and its arrays."""
    if not names.may_lie_at(manifest.test, path):
        proper = names.manifest_path(manifest.test)
        yield DamagedGoldenError(folder.files.show(path), f"belongs at {proper}", "move it there")
    for entry in manifest.entries.values():
        for array in entry.arrays:
            try:
                Reader(folder.files, path, array).verify()
            except GoldenError as error:
                yield error


def unusable_records(folder: Folder, path: str, manifest: Manifest) -> Iterator[GoldenError]:
    """Yield an error for each record that can check no bits."""
    for name, entry in manifest.entries.items():
        for record in entry.records:
            file = folder.files.show(names.environment_path(record.environment))
            try:
                if folder.environment(record.environment) is None:
                    yield DamagedGoldenError(file, "is missing, so its records check no bits")
            except GoldenError as error:
                yield error
        reference = entry.reference
        for record in (x for x in entry.records if x.reference != reference):
            yield DamagedGoldenError(
                folder.files.show(path),
                f"has a record of {name!r} at width {record.width} on {record.device} that was "
                "checked against another reference, as after a merge",
                "run the test with --add-goldens",
            )


def find_leftovers(root: Path) -> list[str]:
    """Return the arrays that no manifest names, if their names hold their own digests."""
    leftovers: list[str] = []
    folder = Folder(Files(root))
    checkout = cache(partial(left_out_of_checkout, root))
    for prefix, files in scan.walk(root):
        present = set(files)
        used = set()
        unreadable = set()
        for name in (name for name in files if name.endswith(".json")):
            try:
                manifest = folder.manifest_at(prefix + name)
            except (GoldenError, OSError):
                manifest = None
            if manifest is None:
                # Damaged or newer: what it names is unknown, so that stays.
                unreadable.add(name)
                continue
            entries = manifest.entries.values()
            used |= {names.array_path(name, x.digest) for e in entries for x in e.arrays}
        for match in filter(None, map(scan.ARRAY_FILE.fullmatch, sorted(present - used))):
            owner = f"{match['stem']}.json"
            if owner in unreadable or (owner not in present and checkout()(prefix + owner)):
                continue
            if file_digest(root / prefix / match[0]) == match["digest"]:
                leftovers.append(prefix + match[0])
    return leftovers


def file_digest(path: Path) -> str | None:
    hasher = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 18):
                hasher.update(chunk)
    except OSError:
        return None
    return hasher.hexdigest()


# A manifest's path, and the name of an entry in it.
Address = tuple[str, str]


class Found(NamedTuple):
    """This is one golden that a survey has found, with the bits of its reference."""

    test: str
    golden: Golden
    reference: str


def origins_of(before: dict[Address, Found], after: dict[Address, Found]) -> dict[Address, Address]:
    """Return the former address of each golden that was moved."""

    def has_changed(spot: Address) -> bool:
        if spot not in before or spot not in after:
            return True
        return before[spot].reference != after[spot].reference

    def likeness(spot: Address, found: Found, mark: str) -> tuple[str, str, str]:
        return spot[1], found.reference, found.test.partition(mark)[2]

    origins: dict[Address, Address] = {}
    gone = list(filter(has_changed, before))
    come = list(filter(has_changed, after))
    # Equal values are told apart by their name or their parameters, as far as that goes.
    for mark in ("::", "[", "\0"):
        taken = set(origins.values())
        waiting = defaultdict(list)
        for spot in reversed(gone):
            if spot not in taken:
                waiting[likeness(spot, before[spot], mark)].append(spot)
        for spot in come:
            alike = waiting[likeness(spot, after[spot], mark)]
            if alike and spot not in origins:
                origins[spot] = alike.pop()
    return origins


def goldens_in(root: Path, *, skip_damage: bool = False) -> dict[Address, Found]:
    """Return all the goldens of a folder by their addresses."""
    folder = Folder(Files(root))
    found = {}
    for path in manifest_paths(root):
        with suppress(GoldenError) if skip_damage else nullcontext():
            if manifest := folder.manifest_at(path):
                for name, entry in manifest.entries.items():
                    golden = Golden(entry, folder, path)
                    found[path, name] = Found(manifest.test, golden, entry.reference_bits)
    return found
