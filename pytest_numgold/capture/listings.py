"""A listing holds the digests of a test's values. It lies on disk, so that memory stays flat."""

from __future__ import annotations

import json
import math
import pickle
from collections.abc import Mapping
from typing import TYPE_CHECKING

import xxhash

from pytest_numgold.store.files import Staging

if TYPE_CHECKING:  # the conftests may not have set NumPy's variables yet
    from pytest_numgold.values.dtypes import Array
    from pytest_numgold.values.leaf import Leaf

# These give the digest of each array of a value by its path, and those of many by their names.
Parts = dict[str, str]
Listing = dict[str, Parts]
# This is the only part of a value that was pickled, and has yet to be read.
PICKLED = "<pickled>"

_LITERAL_DTYPES = frozenset({"int64", "float32", "float64"})


def literal_of(leaf: Leaf) -> str | None:
    """Spell a single number, which then serves as its own digest and needs no file."""
    if leaf.data.shape or leaf.dtype not in _LITERAL_DTYPES:
        return None
    array = leaf.array.astype(leaf.dtype, copy=False)
    if math.isnan(array.item()):  # which has many spellings
        return None
    return f"{leaf.dtype}:{array.tobytes().hex()}"


def is_literal(digest: str) -> bool:
    return ":" in digest


class Listings:
    """This stores listings and arrays. Each file is named by its contents."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging

    def put(self, content: bytes, name: str | None = None) -> str:
        name = name or xxhash.xxh3_128_hexdigest(content)
        if self._staging.size(name) is None:
            self._staging.write(name, [content])
        return name

    def get(self, name: str) -> bytes | None:
        return self._staging.read(name, self._staging.size(name) or 0)

    def put_listing(self, listing: Listing, pickles: Mapping[str, bytes]) -> str:
        """Store a listing, with the pickles of those of its values that weren't read."""
        content = json.dumps(listing).encode()
        name = xxhash.xxh3_128_hexdigest(content)
        if pickles:
            self.put(pickle.dumps(pickles), f"pickles of {name}")
        return self.put(content, name)

    def listing(self, name: str) -> Listing:
        return dict(json.loads(self.get(name) or b""))

    def pickles(self, name: str) -> dict[str, bytes]:
        """Return the pickles of a listing, by their digests."""
        content = self.get(f"pickles of {name}")
        return pickle.loads(content) if content else {}

    def put_array(self, digest: str, array: Array) -> None:
        if not is_literal(digest) and self._staging.size(digest) is None:
            self._staging.write(digest, [pickle.dumps(array)])

    def array(self, digest: str) -> Array:
        import numpy as np

        if is_literal(digest):
            dtype, content = digest.split(":")
            return np.ndarray((), dtype, bytearray.fromhex(content))
        array: Array = pickle.loads(self.get(digest) or b"")
        return array
