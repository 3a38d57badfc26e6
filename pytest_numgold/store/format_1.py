"""Goldens of format 1: reading their manifests, and seeing a value as they recorded it.

Such an entry is checked by its own rules until it is recorded again. `values/` has the walk.
"""

import dataclasses
import math
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from pytest_numgold.compare.sketch import scrambled, stays_whole
from pytest_numgold.store.manifest import Digest, Entry, EnvironmentId, Manifest, Record
from pytest_numgold.values.dtypes import Array, arithmetic_dtype, float_format
from pytest_numgold.values.leaf import Leaf, Outline, has_trace
from pytest_numgold.values.walk import Flattened

VERSION = 1


class _Record(Struct):
    width: int | str
    device: str
    cuda: str | None
    environment: EnvironmentId
    digests: dict[str, Digest]


class _Entry(Entry, kw_only=True):
    records: list[_Record] = []  # type: ignore[assignment]  # noqa: RUF012


class _Manifest(Struct):
    test: str
    entries: dict[str, _Entry]


def decode(data: Any) -> Manifest:
    manifest, entries = msgspec.convert(data, _Manifest, strict=False), {}
    for name, old in manifest.entries.items():
        entries[name] = entry = replace(Entry(**asdict(old)), format=VERSION, records=[])
        for fields in map(asdict, reversed(old.records)):
            digests = fields.pop("digests")
            record = Record(**fields, reference=entry.reference)
            if digests.keys() == entry.structure.keys():
                record.bits, record.parts = entry.bits(digests), entry.parts(digests)
            elif digests:
                record.reference = "unknown"
            entry.records.append(record)
    return Manifest(manifest.test, entries)


def view(value: Flattened, entry: Entry | None) -> Flattened | None:
    """The value as the entry would hold it, unless the current format holds the same."""
    if entry is None or entry.format != VERSION:
        return None
    older = value.bare()
    dtypes = [{path: x.dtype for path, x in each.items()} for each in (older, value.leaves)]
    return Flattened(older) if has_trace(older) or dtypes[0] != dtypes[1] else None


def may_hold_late_calls(entry: Entry | None) -> bool:
    """It recorded the call of a lingering thread under whichever test was running."""
    return entry is not None and entry.format == VERSION


def sketch(leaf: Leaf) -> Leaf:
    if stays_whole(leaf):
        return leaf
    with np.errstate(all="ignore"):
        return dataclasses.replace(leaf, array=_numbers(leaf), sketch_of=Outline(leaf.shape))


def _numbers(leaf: Leaf) -> Array:
    """The minimum, maximum and a signed sum of each of 256 runs."""
    limits, rows = float_format(leaf.dtype), []
    all_signs = np.where(scrambled(leaf.array.size // 256 + 1) >> np.uint64(63), 1, -1)
    for run in np.array_split(leaf.array.ravel(), 256):
        run = run.astype(arithmetic_dtype(leaf.dtype))
        signs = all_signs[: len(run)]
        if limits:
            terms = np.where(np.abs(run) < limits.largest, run, 0) * signs.astype(float)
            total = terms.sum() / math.sqrt(len(run))
        else:
            total = (run.astype(np.int64) * signs * np.arange(1, 2 * len(run), 2)).sum()
        rows.append((run.real.min(), run.real.max(), total))
    columns = [np.array(column).astype(leaf.array.dtype) for column in zip(*rows, strict=True)]
    return np.stack(columns, axis=1)
