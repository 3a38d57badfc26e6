"""This module gives the canonical bytes of a leaf, which are a `.npy` file, and their digest."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash

from pytest_numgold.values.dtypes import (
    OBJECT_DTYPES,
    X87_NAMES,
    Array,
    float_format,
    is_extension,
    numpy_dtype,
    real_parts,
)
from pytest_numgold.values.leaf import Leaf, Shape, object_leaf

Chunk = bytes | memoryview

_MAGIC = b"\x93NUMPY\x01\x00"
_X87_BYTES = 10


@lru_cache(maxsize=1024)
def header(dtype: str, shape: Shape) -> bytes:
    """Return the start of a `.npy` file.

    It is written here because digests cover it, and NumPy's padding varies between releases.
    """
    held = numpy_dtype(dtype)
    # np.load can't read bfloat16 or float8, so these are declared as their bits.
    descr = np.dtype(f"u{held.itemsize}").str if is_extension(held) else held.str
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}"
    padded = text + " " * (-(len(_MAGIC) + 2 + len(text) + 1) % 64) + "\n"
    return _MAGIC + len(padded).to_bytes(2, "little") + padded.encode("ascii")


def encode(leaf: Leaf) -> Iterator[Chunk]:
    """Yield the file's bytes. Equal values give equal bytes, whatever their NaN payloads."""
    if leaf.dtype in OBJECT_DTYPES:
        text = json.dumps(objects_to_json(leaf)).encode("ascii")
        yield header("uint8", (len(text),))
        yield text
        return
    yield header(leaf.dtype, leaf.shape)
    for block in leaf.blocks():
        yield canonical(block, leaf.dtype).view(np.uint8).data


def canonical(block: Array, dtype: str) -> Array:
    """Return the block with one kind of NaN, one kind of True and no stray padding."""
    if dtype == "bool":
        return block.view(np.uint8).astype(bool)
    if not float_format(dtype):
        return block
    reals = real_parts(block)
    with np.errstate(invalid="ignore"):
        nans = np.isnan(reals)
    if dtype not in X87_NAMES and not nans.any():
        return block
    reals = reals.copy()
    reals[nans] = np.nan
    if dtype in X87_NAMES:
        reals.view(np.uint8).reshape(len(reals), -1)[:, _X87_BYTES:] = 0
    return reals.view(block.dtype)


def digest(leaf: Leaf) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in encode(leaf):
        hasher.update(chunk)
    return hasher.hexdigest()


def identity(leaf: Leaf) -> tuple[str, Shape, str]:
    """Return what two leaves share exactly when they are the same value, bit for bit."""
    return leaf.dtype, leaf.shape, digest(leaf)


def raw_digest(leaf: Leaf) -> str:
    """Return `digest(leaf)` from one pass over memory, if the bytes are canonical as they are.

    They are whenever the result equals a known digest.
    """
    if leaf.dtype in OBJECT_DTYPES:
        return digest(leaf)
    hasher = xxhash.xxh3_128(header(leaf.dtype, leaf.shape))
    data = leaf.data
    whole = isinstance(data, np.ndarray) and data.flags.c_contiguous and data.dtype.isnative
    for block in [leaf.array.ravel()] if whole else leaf.blocks():
        hasher.update(block.view(np.uint8).data)
    return hasher.hexdigest()


def objects_to_json(leaf: Leaf) -> list[Any]:
    items: list[Any] = leaf.array.ravel().tolist()
    if leaf.dtype == "bytes":
        return [item.decode("latin-1") for item in items]
    return [hex(item) for item in items] if leaf.dtype == "bigint" else items


def objects_from_json(items: list[Any], dtype: str, shape: Shape) -> Leaf:
    if dtype == "bytes":
        items = [str(item).encode("latin-1") for item in items]
    elif dtype == "bigint":
        items = [int(item, 16) for item in items]
    return Leaf(object_leaf(items, dtype).array.reshape(shape), dtype)
