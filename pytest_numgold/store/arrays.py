"""This module describes an array for a manifest, and verifies it as it is read back."""

import json
import math
from collections.abc import Container, Iterator
from typing import Any, BinaryIO, NoReturn

import numpy as np
import xxhash

from pytest_numgold.compare.sketch import has_sizes
from pytest_numgold.compare.statistics import ordinary, outlier_bound, summarize, typical_size
from pytest_numgold.errors import DamagedGoldenError
from pytest_numgold.store import jsontext
from pytest_numgold.store.files import Files
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.names import array_path
from pytest_numgold.values import encoding
from pytest_numgold.values.dtypes import (
    OBJECT_DTYPES,
    Array,
    arithmetic_dtype,
    float_format,
    numpy_dtype,
    real_parts,
)
from pytest_numgold.values.encoding import objects_from_json, objects_to_json
from pytest_numgold.values.leaf import BLOCK_SIZE, Leaf, Outline, Shape, Source, gather, partition

__tracebackhide__ = True

# Verifying an array up to this size costs next to nothing, so even a bitwise pass does.
_ALWAYS_VERIFIED_BYTES = 1 << 20

# Up to these sizes an array lies in its manifest, where a diff can be read at a glance.
_MOST_VALUES = 32
_LONGEST_STRING = 200
_EXACT_IN_JSON = 2**53  # since many JSON tools hold every number as a float64
_RANGE_SLACK = 1e-3  # of the magnitude: too little to loosen a tolerance, and more than rounding


def describe(path: str, leaf: Leaf, whole: Leaf) -> StoredArray:
    """Return the manifest's record of `leaf`, which is `whole` or a sketch of it."""
    whole = whole if has_sizes(leaf) else leaf
    statistics = summarize(whole)
    values = to_values(leaf)
    is_text_file = values is None and leaf.dtype in OBJECT_DTYPES
    needs_typical = values is None and statistics.magnitude and not leaf.exact
    return StoredArray(
        path=path,
        dtype=leaf.dtype,
        shape=leaf.shape,
        sketch_of=leaf.sketch_of and leaf.sketch_of.shape,
        pattern=leaf.sketch_of and leaf.sketch_of.pattern,
        exact=leaf.exact,
        min=statistics.min,
        max=statistics.max,
        mean=statistics.mean,
        typical=typical_size(whole, statistics.magnitude) if needs_typical else None,
        has_outliers=statistics.has_outliers,
        printed=leaf.printed,
        size=sum(map(len, encoding.encode(leaf))) if is_text_file else None,
        digest=encoding.digest(leaf),
        values=values,
    )


def nbytes(array: StoredArray) -> int:
    """Return the size of an array's data."""
    return array.size or math.prod(array.shape) * numpy_dtype(array.dtype).itemsize


def leaf_of(array: StoredArray, numbers: bytes) -> Leaf:
    """Return the array that a manifest describes, given its numbers in C order."""
    return Leaf(
        np.frombuffer(numbers, numpy_dtype(array.dtype)).reshape(array.shape),
        array.dtype,
        sketch_of=Outline(array.sketch_of, array.pattern) if array.sketch_of else None,
        exact=array.exact,
        printed=array.printed,
    )


class Reader:
    """A reader gives a stored array in blocks. Reading all of them verifies the array."""

    def __init__(self, files: Files, manifest: str, array: StoredArray) -> None:
        self.dtype = array.dtype
        self.shape = array.shape
        self.exact = array.exact
        self.sketch_of = Outline(array.sketch_of, array.pattern) if array.sketch_of else None
        self.printed = array.printed
        self._files = files
        self._manifest = manifest
        self._array = array
        self._path = array_path(manifest, array.digest)
        self._verified = False
        try:
            self._held = numpy_dtype(array.dtype)
        except (TypeError, ValueError, SyntaxError):
            self._fail(manifest, f"names the dtype {array.dtype!r}, which this platform lacks")

    def verify(self) -> None:
        """Raise DamagedGoldenError unless the array fits its manifest."""
        if not self._verified:
            for _ in self.blocks():
                pass

    def verify_cheaply(self) -> None:
        """Verify a small array's bytes; of a large one, only that its file has the right size."""
        if self._array.values is not None or self.dtype in OBJECT_DTYPES:
            self._whole()
            return
        size = self._file_size
        content = self._files.read(self._path, size + 1) if size <= _ALWAYS_VERIFIED_BYTES else None
        if content is None or len(content) != size:
            self._check_size()
        else:
            self._check_digest(xxhash.xxh3_128_hexdigest(content))

    def blocks(self, only: Container[int] | None = None) -> Iterator[Array]:
        in_one_piece = self._array.values is not None or self.dtype in OBJECT_DTYPES
        verifying = only is None and not self._verified
        blocks = self._whole().blocks(only) if in_one_piece else self._stream(only, verifying)
        if not verifying:
            yield from blocks
            return
        limits = float_format(self.dtype)
        magnitude = 0.0
        ceiling = outlier_bound(self._array.magnitude, self._array.has_outliers)
        is_sketch = has_sizes(self)
        claimed = self._array.magnitude
        for block in blocks:
            with np.errstate(all="ignore"):
                if is_sketch:
                    # It has only the extremes of its runs, and a NaN hides those of its own.
                    largest = float(np.abs(block.astype(complex)).max())
                    magnitude = max(magnitude, math.inf if math.isnan(largest) else largest)
                elif limits:
                    _, low, high = ordinary(block, self.dtype, ceiling=ceiling)
                    magnitude = max(magnitude, -low, high)
            yield block
        # The statistics scale the tolerance, so an edit of them must not go unseen.
        excess = claimed - magnitude if is_sketch else abs(claimed - magnitude)
        if limits and excess > _RANGE_SLACK * magnitude + limits.tiny:
            self._fail(self._manifest, f"gives {self._label} a range that its values don't have")
        self._verified = True

    def _stream(self, only: Container[int] | None, verifying: bool) -> Iterator[Array]:
        self._check_size()
        start = len(encoding.header(self.dtype, self.shape))
        width = self._held.itemsize
        buffer = np.empty(min(BLOCK_SIZE, math.prod(self.shape)), self._held)
        with self._files.open(self._path) as file:
            head = file.read(start)
            hasher = xxhash.xxh3_128(head)
            for offset, size, _ in partition(self.shape):
                if only is not None and offset not in only:
                    continue
                block = buffer[:size]
                raw = block.view(np.uint8).data
                file.seek(start + offset * width)
                file.readinto(raw)  # type: ignore[attr-defined]
                if verifying:
                    hasher.update(raw)
                yield block
        if verifying:
            self._check_digest(hasher.hexdigest())
            if head != encoding.header(self.dtype, self.shape):
                self._fail(
                    self._manifest, f"gives {self._label} another shape or dtype than its file"
                )

    def _whole(self) -> Leaf:
        """Read an array that lies in its manifest, or that holds strings."""
        array = self._array
        try:
            if array.values is None:
                self._size()
                with self._files.open(self._path) as file:
                    return self._read_objects(file)
            leaf = from_values(array.values, self.dtype, self.shape)
            if encoding.digest(leaf) == array.digest:
                return leaf
        except (ValueError, TypeError, OverflowError, RecursionError):
            pass
        problem = f"has values for {self._label} that don't fit their digest"
        raise DamagedGoldenError(self._files.show(self._manifest), problem)

    def _read_objects(self, file: BinaryIO) -> Leaf:
        content = file.read()
        jsontext.refuse_lfs_pointer(content, self._files.show(self._path))
        self._check_digest(xxhash.xxh3_128_hexdigest(content))
        items = json.loads(content.partition(b"\n")[2])
        return encoding.objects_from_json(items, self.dtype, self.shape)

    def _size(self) -> int:
        size = self._files.size(self._path)
        if size is None:
            self._fail(self._path, "is missing")
        return size

    @property
    def _file_size(self) -> int:
        return len(encoding.header(self.dtype, self.shape)) + nbytes(self._array)

    def _check_size(self) -> None:
        size = self._size()
        expected = self._file_size
        if size != expected:
            with self._files.open(self._path) as file:
                jsontext.refuse_lfs_pointer(file.read(64), self._files.show(self._path))
            state = "truncated" if size < expected else "too long"
            self._fail(self._path, f"is {state}: {size} bytes of {expected}")

    def _check_digest(self, digest: str) -> None:
        if digest != self._array.digest:
            self._fail(self._path, "doesn't fit its digest")

    @property
    def _label(self) -> str:
        return f"the array {self._array.path or self._array.digest[:8]}"

    def _fail(self, path: str, problem: str) -> NoReturn:
        raise DamagedGoldenError(self._files.show(path), problem) from None


def to_numpy(source: Source) -> Array:
    """Return the whole array. Strings get NumPy's own dtype where that loses nothing."""
    array = gather(source)
    if source.dtype in ("str", "bytes") and None not in array.ravel().tolist():
        native = array.astype(str if source.dtype == "str" else bytes)
        if native.tolist() == array.tolist():
            return native
    return array


def to_values(leaf: Leaf) -> list[Any] | None:
    """Return an array as a flat list, or None if it belongs in a file.

    Numbers that JSON tools would mangle are strings: "nan", "inf", "-0.0" and huge integers.
    """
    if leaf.size > _MOST_VALUES:
        return None
    if leaf.dtype in OBJECT_DTYPES:
        items = objects_to_json(leaf)
        short = all(x is None or (len(x) <= _LONGEST_STRING and x.isprintable()) for x in items)
        return items if short else None
    flat = gather(leaf).ravel()
    if float_format(leaf.dtype):
        return _floats(real_parts(flat.astype(arithmetic_dtype(leaf.dtype))))
    if leaf.dtype == "bool":
        return [bool(item) for item in flat]
    numbers = flat.view(np.int64) if flat.dtype.kind in "mM" else flat
    return [x if abs(x) < _EXACT_IN_JSON else str(x) for x in map(int, numbers)]


def _floats(reals: Array) -> list[Any] | None:
    """Return each float in its shortest exact form, or None if JSON can't hold them."""
    if reals.itemsize > 8:
        return None
    # Under flush-to-zero a subnormal wouldn't survive the conversions, so it goes to a file.
    bits = reals.view(f"u{reals.itemsize}") << 1
    if ((bits != 0) & (bits >> (np.finfo(reals.dtype).nmant + 1) == 0)).any():
        return None
    values: list[Any] = []
    for value in reals:
        short = float(np.format_float_scientific(value, unique=True))
        number = short if reals.dtype.type(short) == value else float(value)
        mangled = not math.isfinite(number) or repr(number) == "-0.0"
        values.append(repr(number) if mangled else number)
    return values


def from_values(values: list[Any], dtype: str, shape: Shape) -> Leaf:
    """Rebuild an array. Unfit values raise ValueError, TypeError or OverflowError."""
    if dtype in OBJECT_DTYPES:
        return objects_from_json(values, dtype, shape)
    held = numpy_dtype(dtype)
    with np.errstate(all="ignore"):
        if float_format(dtype):
            flat = np.array([float(value) for value in values], np.float64)
            flat = (flat.view(np.complex128) if "complex" in dtype else flat).astype(held)
        elif held.kind in "mM":
            flat = np.array([int(value) for value in values], np.int64).view(held)
        else:
            flat = np.array([int(value) for value in values], held)
    return Leaf(flat.reshape(shape), dtype)
