"""Goldens of formats 1 and 2: reading their manifests, and seeing a value as they recorded it.

Such an entry is checked by its own rules until it is recorded again. `values/` has the walk.
"""

import dataclasses
import math
from typing import Any

import msgspec
import numpy as np
import xxhash
from msgspec import Struct
from msgspec.structs import asdict, replace

from pytest_numgold.compare.sketch import ranges, scrambled, sketch, stays_whole, weights
from pytest_numgold.compare.statistics import outlier_bound, summarize
from pytest_numgold.store.manifest import Digest, Entry, EnvironmentId, Manifest, Record
from pytest_numgold.values.dtypes import Array, arithmetic_dtype, float_format
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.leaf import Leaf, Outline, has_trace
from pytest_numgold.values.walk import FORMAT, Flattened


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


def decode_1(data: Any) -> Manifest:
    manifest, entries = msgspec.convert(data, _Manifest, strict=False), {}
    for name, old in manifest.entries.items():
        entries[name] = entry = replace(Entry(**asdict(old)), format=1, records=[])
        for fields in map(asdict, reversed(old.records)):
            digests = fields.pop("digests")
            record = Record(**fields, reference=entry.reference)
            if digests.keys() == entry.structure.keys():
                record.bits, record.parts = entry.bits(digests), entry.parts(digests)
            elif digests:
                record.reference = "unknown"
            entry.records.append(record)
    return Manifest(manifest.test, entries)


def of_version(manifest: Manifest, version: int) -> Manifest:
    """An entry names its format only where that is older than its manifest's."""
    for entry in manifest.entries.values():
        entry.format = min(entry.format, version)
    return manifest


def view(value: Flattened, entry: Entry) -> Flattened | None:
    """The value as the entry would hold it, unless the current format holds the same."""
    if entry.format >= FORMAT or not (older := value.in_format(entry.format)):
        return None
    forms = [
        {path: (x.dtype, x.exact) for path, x in each.leaves.items()} for each in (older, value)
    ]
    return older if has_trace(older.leaves) or forms[0] != forms[1] else None


def sketch_like(entry: Entry, path: str, leaf: Leaf) -> Leaf:
    """As the entry holds that array, which may be whole."""
    stored = next((array for array in entry.arrays if array.path == path), None)
    if stays_whole(leaf) or (stored and not stored.sketch_of):
        return leaf
    if entry.format >= FORMAT:
        bound = outlier_bound(stored.magnitude, stored.has_outliers) if stored else None
        return sketch(leaf, bound)
    with np.errstate(all="ignore"):
        numbers, pattern = (_sketch_1(leaf), None) if entry.format == 1 else _sketch_2(leaf)
    return dataclasses.replace(leaf, array=numbers, sketch_of=Outline(leaf.shape, pattern))


def may_hold_late_calls(entry: Entry | None) -> bool:
    """It recorded the call of a lingering thread under whichever test was running."""
    return entry is not None and entry.format == 1


def _sketch_1(leaf: Leaf) -> Array:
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


def _sketch_2(leaf: Leaf) -> tuple[Array, str]:
    if not float_format(leaf.dtype) or leaf.exact:
        return ranges(leaf), digest(leaf)
    sums, pattern = _sums_2(leaf)
    return np.concatenate([ranges(leaf), sums]), pattern


def _sums_2(leaf: Leaf) -> tuple[Array, str]:
    """Weighted sums over runs and over columns, and a digest of the places that they leave out."""
    size, width, limits = leaf.array.size, leaf.shape[-1], float_format(leaf.dtype)
    assert limits is not None
    most = min(max(size // 512, 256), 4096)
    run_length, columns = -(-size // most), min(width, most)
    wide = np.promote_types(arithmetic_dtype(leaf.dtype), np.float64)
    by_run, by_column = np.zeros(-(-size // run_length), wide), np.zeros(columns, wide)
    statistics = summarize(leaf)
    bound = outlier_bound(statistics.magnitude, statistics.has_outliers)
    left_out, offset = xxhash.xxh3_128(), 0
    for block in leaf.blocks():
        values, places = block.astype(wide), np.arange(offset, offset + len(block))
        sizes = np.abs(values)
        odd = ~((sizes < limits.largest) & (sizes <= bound))
        left_out.update(np.stack([places[odd], _kinds(values[odd])], axis=1).astype("<i8").data)
        values[odd] = 0
        values *= weights(offset, len(block))
        np.add.at(by_run, places // run_length, values / math.sqrt(run_length))
        np.add.at(by_column, places % width % columns, values / math.sqrt(size / columns))
        offset += len(block)
    sums = np.concatenate([by_run, by_column])
    if wide.kind == "f":
        sums = sums.clip(-limits.largest, limits.largest)
    return sums.astype(leaf.array.dtype), left_out.hexdigest()


def _kinds(values: Array) -> Array:
    """A number that tells NaN, each infinity, and outliers of each sign and decade apart."""
    decades = np.nan_to_num(np.log10(np.abs(values)).round(), posinf=9999)
    kinds: Array = np.where(np.isnan(values), 0, np.copysign(decades, values.real))
    return kinds.astype(np.int64)
