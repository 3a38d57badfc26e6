"""Compares two arrays, a block at a time. Every check of the plugin comes down to this."""

import math
import operator
import sys
from itertools import takewhile
from typing import Any

import numpy as np

from pytest_numgold.compare.differences import Allowance, Difference, Element, Region
from pytest_numgold.compare.shifts import Shifts
from pytest_numgold.compare.sketch import has_sizes
from pytest_numgold.values.dtypes import (
    Array,
    arithmetic_dtype,
    float_format,
    is_integer,
    is_number,
    largest_value,
    real_parts,
)
from pytest_numgold.values.encoding import canonical
from pytest_numgold.values.leaf import Shape, Source, paired_blocks
from pytest_numgold.values.text import last_digit

# An element is cut to this many characters, so that it fits a line of a message.
_LONGEST_TEXT = 60


class Pair:
    """A pair is two arrays of one shape. After `measure`, it knows which blocks differ."""

    def __init__(self, actual: Source, expected: Source, error_bars: Array | None = None) -> None:
        self.actual = actual
        self.expected = expected
        self.error_bars = error_bars
        self.dtype = coarser(actual.dtype, expected.dtype)
        self.exact = actual.exact or expected.exact
        self.changed_blocks: set[int] = set()

    def widen(self, actual: Array, expected: Array) -> tuple[Array, Array]:
        """Return two blocks in a common dtype that NumPy computes in."""
        if not is_number(self.dtype):
            return actual, expected
        dtypes = arithmetic_dtype(self.actual.dtype), arithmetic_dtype(self.expected.dtype)
        common = np.promote_types(*dtypes)
        if common.kind == "f" and not float_format(self.dtype):
            common = np.dtype(object)  # no NumPy integer holds both int64 and uint64
        actual, expected = actual.astype(common, copy=False), expected.astype(common, copy=False)
        if self.actual.dtype != self.expected.dtype and common.kind == "f":
            # Each side may mask with the extreme of its own dtype.
            narrow, wide = sorted(largest_value(x.dtype) for x in (self.actual, self.expected))
            if wide < math.inf:
                actual, expected = (
                    np.where(np.abs(x) == wide, np.copysign(narrow, x), x)
                    for x in (actual, expected)
                )
        return actual, expected

    @np.errstate(all="ignore")
    def measure(self, path: str, allowance: Allowance, magnitude: float) -> Difference:
        """Count the elements that differ or are beyond an allowance, and find the worst one."""
        found = Difference(path, self.actual.dtype, self.actual.shape, None, allowance, magnitude)
        worst_rank = (0.0, 0.0)
        limits = float_format(self.dtype)
        shifts = (
            Shifts(limits, magnitude)
            if limits and allowance.most_shifted and not self.expected.sketch_of
            else None
        )
        for offset, *blocks in paired_blocks(self.actual, self.expected):
            actual, expected = self.widen(*blocks)
            errors, at = block_errors(actual, expected, self.dtype)
            if not errors[at]:
                continue
            self.changed_blocks.add(offset)
            if shifts:
                shifts.add(actual, expected, errors)
            changed = errors != 0
            found.changed += int(np.count_nonzero(changed))
            found.largest_error = max(found.largest_error, float(errors[at]))
            limit = self.limits(allowance, offset, expected)
            if limit.ndim:
                at = int(np.where(changed, errors / limit, 0).argmax())
            if limit.ndim or errors[at] > limit:
                found.beyond += int(np.count_nonzero(errors > _narrowed(limit, errors)))
            error = float(errors[at])
            here = float(limit[at] if limit.ndim else limit)
            rank = (error / here if here else math.inf, error)
            if rank > worst_rank:
                worst_rank = rank
                found.worst = self.element(offset, at, blocks, error, here)
            if found.first is None and is_integer(self.dtype):
                at = int(changed.argmax())
                found.first = self.element(offset, at, blocks, float(errors[at]), here)
            elif found.onset is None and found.beyond and float_format(self.dtype):
                at = int((errors > _narrowed(limit, errors)).argmax())
                here = float(limit[at] if limit.ndim else limit)
                found.onset = self.element(offset, at, blocks, float(errors[at]), here)
        found.share = worst_rank[0]
        if shifts and not found.beyond:
            size = math.prod(self.actual.shape)
            found.shifted = shifts.excess(size, allowance.most_shifted)
            found.share = max(found.share, abs(found.shifted) / (allowance.most_shifted * size))
        return found

    def limits(self, allowance: Allowance, offset: int, expected: Array) -> Any:
        """Return a finite float64 limit for a block of the reference, or one for each element."""
        shape = self.actual.shape
        count = len(expected)
        atol: Any = allowance.atol
        if self.error_bars is not None and not self.exact:
            atol = np.broadcast_to(self.error_bars, shape).flat[offset : offset + count]
        if not has_sizes(self.expected):
            limit = _allowed(allowance, atol, expected)
        else:  # A sketch has each number beside its size, and storing them has rounded them.
            sizes = np.abs(expected[1::2]).repeat(2).astype(float)
            rounding = np.nan_to_num(ulp(np.abs(expected), self.dtype) + 2.0**-48 * sizes, posinf=0)
            limit = _allowed(allowance, atol, sizes)
            limit = limit + rounding * (limit > 0)
        if allowance.region:
            noisy = in_region(allowance.region, shape, offset, count)
            limit = np.where(noisy, np.maximum(limit, allowance.region_atol), limit)
        growth = allowance.growth
        if growth and growth.axis < len(shape):
            steps = np.unravel_index(np.arange(offset, offset + count), shape)[growth.axis]
            stages = np.searchsorted(growth.stops, steps, "right")
            limit = np.minimum(limit, np.array([*growth.atols, math.inf])[stages])
        if allowance.atols and len(allowance.atols) == count:
            limit = np.minimum(limit, allowance.atols)
        is_tolerant = allowance.atol or allowance.rtol or self.error_bars is not None
        if self.expected.printed and is_tolerant:
            # Printing may tip the last digit over. The factor covers the parser's own rounding.
            limit = limit + 1.000001 * last_digit(expected, self.expected.printed)
        return limit

    def find_signed_zeros(self, found: Difference) -> None:
        """Fill in where arrays of equal numbers differ in their bits."""
        for offset, *blocks in paired_blocks(self.actual, self.expected):
            signs = [np.signbit(real_parts(canonical(block, self.dtype))) for block in blocks]
            flipped = (signs[0] != signs[1]).reshape(len(blocks[0]), -1).any(axis=1)
            found.changed += int(np.count_nonzero(flipped))
            if found.worst is None and flipped.any() and found.allowance:
                at = int(flipped.argmax())
                found.worst = self.element(offset, at, blocks, 0.0, found.allowance.atol)

    def element(
        self, offset: int, at: int, blocks: list[Array], error: float, allowed: float
    ) -> Element:
        """Describe the element at position `at` of the block that starts at `offset`."""
        index = tuple(map(int, np.unravel_index(offset + at, self.actual.shape)))
        actual, expected = (block[at] for block in blocks)
        ulps = None
        if float_format(self.dtype) and math.isfinite(error):
            ulps = error / float(ulp(np.abs(np.complex128(expected)), self.dtype))
        start = _common_start(actual, expected)
        return Element(index, _text(actual, start), _text(expected, start), error, allowed, ulps)


def coarser(first: str, second: str) -> str:
    """Return the dtype whose tolerance governs a comparison of the two."""
    if first == second:
        return first
    return max(first, second, key=lambda x: (getattr(float_format(x), "eps", 0), x != "bool"))


def ulp(sizes: Any, dtype: str) -> Any:
    """Return the spacing of `dtype` at each size."""
    limits = float_format(dtype)
    assert limits is not None
    floor = max(limits.tiny, sys.float_info.min)
    _, exponents = np.frexp(np.maximum(np.asarray(sizes, np.float64), floor))
    return np.maximum(np.ldexp(limits.eps, exponents - 1), math.ulp(0.0))


def block_errors(actual: Array, expected: Array, dtype: str) -> tuple[Array, int]:
    """Return each element's absolute error, and where the largest is.

    A NaN or an infinity has error 0 against its like, and an infinite error against all else.
    """
    if not is_number(dtype):
        if actual.dtype.kind in "mM":
            actual, expected = actual.view(np.int64), expected.view(np.int64)
        errors = np.where(actual != expected, np.inf, 0.0)
    elif actual.dtype.kind in "iu":
        # The difference may wrap in a signed type, but always fits the unsigned one.
        spans = np.maximum(actual, expected) - np.minimum(actual, expected)
        errors = spans.view(f"u{spans.itemsize}")
    elif actual.dtype.kind == "O":
        errors = np.abs(actual - expected).astype(np.float64)
    else:
        errors = actual - expected
        errors = np.abs(errors, out=None if errors.dtype.kind == "c" else errors)
    at = int(errors.argmax())
    if actual.dtype.kind in "fc" and not math.isfinite(errors[at]):
        errors = _errors_around_non_finite(actual, expected)
        at = int(errors.argmax())
    return errors, at


def _errors_around_non_finite(actual: Array, expected: Array) -> Array:
    """Compute the errors of a block with NaNs or infinities, which is slower."""
    # Widen first, because the subtraction itself may be what overflowed.
    wide = np.promote_types(actual.dtype, np.float64)
    left, right = real_parts(actual.astype(wide)), real_parts(expected.astype(wide))
    gaps = np.abs(left - right)
    gaps[np.isnan(gaps)] = np.inf
    gaps[(left == right) | (np.isnan(left) & np.isnan(right))] = 0
    errors: Array = np.hypot(gaps[::2], gaps[1::2]) if wide.kind == "c" else gaps
    return errors


def _allowed(allowance: Allowance, atol: Any, expected: Array) -> Any:
    """Return the limit for a block, as one number unless it depends on the elements' sizes."""
    cap = sys.float_info.max if allowance.cap is None else allowance.cap
    if not (allowance.rtol or allowance.outlier_rtol):
        return np.minimum(atol, cap)
    sizes = np.abs(expected.astype(np.complex128 if expected.dtype.kind == "c" else np.float64))
    sizes = np.fmin(sizes, sys.float_info.max)
    limits = np.fmin(atol + allowance.rtol * sizes, cap)
    return np.fmax(limits, allowance.outlier_rtol * sizes) if allowance.outlier_rtol else limits


def in_region(region: Region, shape: Shape, offset: int, size: int) -> Array:
    """Mark the elements of a block that lie in a region."""
    inside = np.ones(size, bool)
    places = np.unravel_index(np.arange(offset, offset + size), shape)
    for indices, along in zip(region, places, strict=False):
        if indices is not None:
            inside &= np.isin(along, indices)
    return inside


def _narrowed(limit: Any, errors: Array) -> Any:
    """Return a limit that float32 errors exceed just when they exceed `limit`, with no cast."""
    if limit.ndim or errors.dtype != np.float32:
        return limit
    narrow = np.float32(limit)
    return narrow if narrow <= limit else np.nextafter(narrow, np.float32(0))


def _common_start(first: object, second: object) -> int:
    """Return how much of two long strings to leave out, to show where they differ."""
    if not (isinstance(first, str | bytes) and isinstance(second, str | bytes)):
        return 0
    length = sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))
    return length - _LONGEST_TEXT // 3 if length > _LONGEST_TEXT // 2 else 0


def _text(value: object, start: int) -> str:
    """Write an element for a message. A long string is shown from the character `start`."""
    if start and isinstance(value, str | bytes):
        return f"...{_text(value[start:][: 2 * _LONGEST_TEXT], 0)} (from character {start:,})"
    if isinstance(value, int) and value.bit_length() > 128:
        text = hex(value)
    else:
        text = ascii(value) if isinstance(value, str | bytes) else str(value)
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."
