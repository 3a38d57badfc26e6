"""Arrays and environments that no manifest names: replaced, pruned, or left by a kill."""

from contextlib import suppress
from pathlib import Path

import xxhash

from pytest_numgold.errors import GoldenError
from pytest_numgold.store import names, scan
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder
from pytest_numgold.store.manifest import decode


def find_leftovers(root: Path) -> list[str]:
    """A file counts as ours only if its name holds the digest of its content."""
    leftovers: list[str] = []
    used_environments: set[str] = set()
    all_readable = True
    for prefix, files in scan.walk(root):
        used_arrays, unreadable = set(), set()
        for name in (name for name in files if name.endswith(".json")):
            data = scan.read_json(root / prefix / name)
            try:
                entries = decode(data, name).entries.values()
            except GoldenError:
                # Damaged or newer: what it names is unknown, so that stays.
                unreadable.add(name.removesuffix(".json"))
                all_readable &= data is not None and not scan.claims_to_be_ours(data)
                continue
            used_arrays |= {names.array_path(name, x.digest) for e in entries for x in e.arrays}
            used_environments |= {record.environment for e in entries for record in e.records}
        for name in files:
            match = names.ARRAY_FILE.fullmatch(name)
            unused = match and name not in used_arrays and match["stem"] not in unreadable
            if match and unused and file_digest(root / prefix / name) == match["digest"]:
                leftovers.append(prefix + name)
    if all_readable:
        folder = Folder(Files(root))
        for file in sorted(root.glob(names.environment_path("*"))):
            if file.stem not in used_environments:
                with suppress(GoldenError, OSError):
                    folder.environment(file.stem)
                    leftovers.append(names.environment_path(file.stem))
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
