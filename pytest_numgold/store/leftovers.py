"""Arrays that no manifest names: replaced, pruned, or left by a kill.

Environments are never leftovers, since a manifest on another branch may name any of them.
"""

from functools import cache, partial
from pathlib import Path

import xxhash

from pytest_numgold.errors import GoldenError
from pytest_numgold.git import left_out_of_checkout
from pytest_numgold.store import names, scan
from pytest_numgold.store.files import Files
from pytest_numgold.store.folder import Folder


def find_leftovers(root: Path) -> list[str]:
    """A file counts as ours only if its name holds the digest of its content."""
    leftovers: list[str] = []
    folder, checkout = Folder(Files(root)), cache(partial(left_out_of_checkout, root))
    for prefix, files in scan.walk(root):
        used, present, unreadable = set(), set(files), set()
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
