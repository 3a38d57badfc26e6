"""This module reads the manifests of earlier formats into today's schema."""

from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from pytest_numgold.store.manifest import Digest, Entry, EnvironmentId, Manifest, Record


class _Record(Struct):
    """A record of format 1 holds the whole digest of each array."""

    width: int | str
    device: str
    cuda: str | None
    environment: EnvironmentId
    digests: dict[str, Digest]


class _Entry(Entry, kw_only=True):
    """An entry of format 1 differs only in its records."""

    records: list[_Record] = []  # type: ignore[assignment]  # noqa: RUF012


class _Manifest(Struct):
    """This is a manifest of format 1."""

    test: str
    entries: dict[str, _Entry]


def decode_1(data: Any) -> Manifest:
    """Return a manifest of format 1 from its JSON."""
    manifest = msgspec.convert(data, _Manifest, strict=False)
    entries = {}
    for name, old in manifest.entries.items():
        entries[name] = entry = replace(Entry(**asdict(old)), format=1, records=[])
        for fields in map(asdict, reversed(old.records)):
            digests = fields.pop("digests")
            record = Record(**fields, reference=entry.reference)
            if digests.keys() == entry.structure.keys():
                record.bits = entry.bits(digests)
                record.parts = entry.parts(digests)
            elif digests:
                record.reference = "unknown"
            entry.records.append(record)
    return Manifest(manifest.test, entries)


def of_version(manifest: Manifest, version: int) -> Manifest:
    """Give each entry its format, which it names only where that is older than its manifest's."""
    for entry in manifest.entries.values():
        entry.format = min(entry.format, version)
    return manifest


def names_owner(entry: Entry) -> bool:
    """Tell whether an entry would name its rank, project and widths, as format 1 didn't."""
    return entry.format > 1
