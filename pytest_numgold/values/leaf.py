"""A leaf is one array of a value. It is read in blocks, so that memory stays flat."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from pytest_numgold.values.dtypes import Array, numpy_dtype

# Two blocks of this many elements, and their difference, fit a level-2 cache.
BLOCK_SIZE = 1 << 16
# A transposed array is put into C order a slab at a time, in tiles that fit a level-1 cache.
_SLAB_BYTES = 2 << 20
_TILE_SIZE = 1 << 13

Shape = tuple[int, ...]


class Outline(NamedTuple):
    """An outline is what is kept exactly of an array that is stored as a sketch."""

    shape: Shape
    pattern: str | None = None  # a digest of all that no tolerance applies to


class Printed(NamedTuple):
    """This says how finely a column of a text was printed."""

    digits: int  # significant ones
    decimals: int


class Axes(NamedTuple):
    """These are the names of an array's first axes, which the other arrays of its table share."""

    table: str  # its path
    names: tuple[str, ...] | None  # None for a part of a row that isn't stored by rows


class Source(Protocol):
    """A source is an array in memory or on disk."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def sketch_of(self) -> Outline | None: ...

    @property
    def exact(self) -> bool:
        """Tell whether no tolerance applies, since it says where or what the numbers are."""

    @property
    def printed(self) -> Printed | None: ...

    def blocks(self, only: Container[int] | None = None) -> Iterator[Array]:
        """Yield flat blocks in C order: all, or those that start at the offsets `only`.

        Equal shapes are cut alike. A block may be overwritten by the next.
        """


def partition(shape: Shape, most: int = BLOCK_SIZE) -> Iterator[tuple[int, int, Any]]:
    """Yield the flat offset, the size and the index of each block of an array.

    With a larger `most`, it yields those of each run of whole blocks.
    """
    size = math.prod(shape)
    if size <= most:
        if size:
            yield 0, size, ...
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= most)
    row = math.prod(shape[axis + 1 :])
    rows_per_block = BLOCK_SIZE // row or 1
    step = most // row // rows_per_block * rows_per_block
    offset = 0
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            size = min(step, shape[axis] - start) * row
            yield offset, size, (*outer, slice(start, start + step))
            offset += size


def paired_blocks(
    first: Source, second: Source, only: Container[int] | None = None
) -> Iterator[tuple[int, Array, Array]]:
    """Yield each block's flat offset, with that block of two equally shaped arrays."""
    offsets = (start for start, _, _ in partition(first.shape) if only is None or start in only)
    # Strict, so that a stored array reaches its end, where it verifies its digest.
    return zip(offsets, first.blocks(only), second.blocks(only), strict=True)


class DeviceArray:
    """This is an array in a GPU's memory, which can be read without a whole copy of it."""

    shape: Shape

    def blocks(self, only: Container[int] | None = None) -> Iterator[Array]:
        """Yield its blocks as a `Source` does."""
        raise NotImplementedError  # An abstract class would slow the check of every leaf.


@dataclass(slots=True)
class Leaf:
    """A leaf is an array in memory, in any layout and byte order, and often the caller's own."""

    data: Array | DeviceArray
    dtype: str
    device: str = "cpu"
    sketch_of: Outline | None = None
    is_point: bool = False  # of a trace
    exact: bool = False
    is_label: bool = False  # exact, unless it is a floating coordinate
    printed: Printed | None = None
    axes: Axes | None = None

    @property
    def array(self) -> Array:
        """Return the whole array. One on a GPU is copied to the host for that."""
        if isinstance(self.data, DeviceArray):
            self.data = gather(self)
        return self.data

    @property
    def shape(self) -> Shape:
        shape: Shape = self.data.shape
        return shape

    @property
    def size(self) -> int:
        return math.prod(self.data.shape)

    @property
    def nbytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize

    def blocks(self, only: Container[int] | None = None) -> Iterator[Array]:
        if isinstance(self.data, DeviceArray):
            yield from self.data.blocks(only)
            return
        native = numpy_dtype(self.dtype)
        if only is None and self.array.size > BLOCK_SIZE and _is_transposed(self.array):
            yield from _tiled_blocks(self.array, native)
            return
        for offset, _, index in partition(self.shape):
            if only is None or offset in only:
                yield np.ascontiguousarray(self.array[index], native).ravel()

    def copy(self) -> "Leaf":
        """Return a copy on the host."""
        data = self.data
        return replace(self, data=gather(self) if isinstance(data, DeviceArray) else data.copy())


def _is_transposed(array: Array) -> bool:
    strides = [abs(x) for x, length in zip(array.strides, array.shape, strict=True) if length > 1]
    return strides[-1] > min(strides)


def _tiled_blocks(array: Array, dtype: np.dtype[Any]) -> Iterator[Array]:
    """Yield the blocks of a transposed array, fetching each cache line only once."""
    most = max(BLOCK_SIZE, _SLAB_BYTES // dtype.itemsize)
    buffer = np.empty(min(most, array.size), dtype)
    for _, size, index in partition(array.shape, most):
        source = array[index]
        slab = buffer[:size].reshape(source.shape)
        length = max(slab.shape)
        before = (slice(None),) * slab.shape.index(length)
        step = _TILE_SIZE * length // size or 1
        for start in range(0, length, step):
            tile = (*before, slice(start, start + step))
            slab[tile] = source[tile]
        yield from (buffer[offset : offset + count] for offset, count, _ in partition(slab.shape))


Leaves = dict[str, Leaf]


@dataclass(frozen=True, slots=True)
class Exact:
    """This marks a part of a value as its structure, such as shapes, indices, labels or codes."""

    part: Any


@dataclass(frozen=True, slots=True)
class Coordinates:
    """This marks labels that may have been computed, so that their floats take a tolerance."""

    part: Any


def snapshot(leaves: Leaves) -> Leaves:
    """Return leaves that later writes to the caller's arrays can't change."""
    return {path: leaf.copy() for path, leaf in leaves.items()}


def has_trace(leaves: Leaves) -> bool:
    return any(leaf.is_point for leaf in leaves.values())


def whole_shape(source: Source) -> Shape:
    return source.sketch_of.shape if source.sketch_of else source.shape


def object_leaf(items: Any, dtype: str) -> Leaf:
    return Leaf(np.array(items, dtype=object), dtype)


def gather(source: Source) -> Array:
    """Return the whole of a source as a new array."""
    flat = np.empty(math.prod(source.shape), numpy_dtype(source.dtype))
    for (offset, size, _), block in zip(partition(source.shape), source.blocks(), strict=True):
        flat[offset : offset + size] = block
    return flat.reshape(source.shape)


class Points:
    """Points are named leaves whose order means something, unlike that of a mapping."""

    def __init__(self) -> None:
        self.points: dict[str, Leaves] = {}
        # By format, the same points for goldens that other rules have recorded.
        self.twins: Mapping[int, Points] = {}
