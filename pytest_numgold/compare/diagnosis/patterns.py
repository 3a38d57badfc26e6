"""Causes that show as a pattern over the array: signs, scale and place."""

import math

import numpy as np

from pytest_numgold.compare.diagnosis.conventions import line_axis
from pytest_numgold.compare.diagnosis.evidence import Evidence
from pytest_numgold.compare.diagnosis.picture import spatial_axes
from pytest_numgold.compare.equivalences import Sign
from pytest_numgold.values.dtypes import Array, real_parts

# Fewer elements than this fit too many patterns by chance.
_FEWEST = 3
_FEWEST_FOR_CORRELATION = 32
_MOST_LINES = 1 << 20


def flipped_signs(evidence: Evidence) -> str | None:
    if not evidence.limits or not evidence.noise < evidence.found.largest_error < math.inf:
        return None
    shape = evidence.shape
    axes = {"column": -1, "row": -2} if len(shape) >= 2 else {}
    # A stack of matrices has its own rows and columns in each.
    counts = {kind: math.prod(shape[:-2]) * shape[axis] for kind, axis in axes.items()}
    lines = {kind: np.zeros((2, n), bool) for kind, n in counts.items() if n <= _MOST_LINES}
    any_kept = any_flipped = False
    for offset, actual, expected in evidence.all_blocks():
        flipped = evidence.clearly_wrong(actual, expected)
        kept = evidence.clearly_wrong(actual, -expected)
        if (flipped & kept).any():
            return None
        any_kept |= bool(kept.any())
        any_flipped |= bool(flipped.any())
        for kind, seen in lines.items():
            for state, places in enumerate((flipped, kept)):
                seen[state, _line_numbers(offset + np.flatnonzero(places), shape, kind)] = True
        lines = {kind: seen for kind, seen in lines.items() if not seen.all(axis=0).any()}
        if any_kept and any_flipped and not lines:
            return None
    if not any_flipped:
        return None
    if not any_kept:
        return evidence.curable("a sign flip of the whole array", Sign(None))
    kind, seen = next(iter(lines.items()))
    numbers = np.flatnonzero(seen[0]).tolist()
    listed = ", ".join(map(str, numbers[:6])) + (", ..." if len(numbers) > 6 else "")
    text = f"a sign flip of whole {kind}s ({listed}), as eigenvectors and singular vectors have"
    return evidence.curable(text, Sign(line_axis(evidence, kind)))


def _line_numbers(places: Array, shape: tuple[int, ...], kind: str) -> Array:
    rows, columns = np.divmod(places, shape[-1])
    numbers: Array = rows if kind == "row" else rows // shape[-2] * shape[-1] + columns
    return numbers


def constant_factor(evidence: Evidence) -> str | None:
    factor, fitted = None, 0
    for actual, expected in evidence.finite_blocks():
        if factor is None and expected.any():
            scale = np.abs(expected).max()
            direction = np.conj(expected / scale).astype(np.promote_types(actual.dtype, "f8"))
            factor = ((direction * actual).sum() / (direction * expected).sum()).item()
        misfit = np.abs(actual - (factor or 0) * expected).max()
        if not misfit <= _fit_limit(evidence, max(1, abs(factor or 0))):
            return None
        fitted += int(np.count_nonzero(expected != 0)) if fitted < _FEWEST else 0
    if factor is None or fitted < _FEWEST:
        return None
    if factor == 0:
        return "a constant factor of 0: every value is now zero"
    digits = 4 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)))
    return f"a constant factor: the values are {factor:.{digits}g} times the reference"


def constant_offset(evidence: Evidence) -> str | None:
    offset = None
    for actual, expected in evidence.finite_blocks():
        gaps = actual - expected
        if offset is None:
            offset = gaps.mean().item()
        if not np.abs(gaps - offset).max() <= _fit_limit(evidence, 1) + evidence.eps * abs(offset):
            return None
    if not offset or evidence.size < _FEWEST:
        return None
    return f"a constant offset: the values are the reference plus {offset:.4g}"


def _fit_limit(evidence: Evidence, growth: float) -> float:
    """A fit must leave only rounding, and must explain most of the error."""
    rounding = evidence.noise * growth if evidence.limits else 1e-9 * evidence.found.magnitude
    limit = min(rounding, evidence.found.largest_error / 4)
    return limit if math.isfinite(evidence.found.largest_error) else -1.0


def confined(evidence: Evidence) -> str | None:
    shape = evidence.shape
    # Errors that barely clear the noise are the tail of a spread, wherever they fall.
    if evidence.size < 8 or not 4 * evidence.noise <= evidence.found.largest_error < math.inf:
        return None
    plane = spatial_axes(evidence.pair.actual)
    low, high, only_border, count = list(shape), [-1] * len(shape), len(plane) == 2, 0
    for offset, actual, expected in evidence.changed_blocks():
        places = np.flatnonzero(evidence.clearly_wrong(actual, expected))
        if not places.size:
            continue
        count += places.size
        index = np.unravel_index(offset + places, shape)
        low = [min(old, int(along.min())) for old, along in zip(low, index, strict=True)]
        high = [max(old, int(along.max())) for old, along in zip(high, index, strict=True)]
        if only_border:
            edges = [_is_near_an_end(index[axis], shape[axis]) for axis in plane]
            only_border = min(shape[x] for x in plane) >= 6 and bool((edges[0] | edges[1]).all())
        if not only_border and not _narrow_axes(low, high, shape):
            return None
    if not count:
        return None
    if narrow := _narrow_axes(low, high, shape):
        spans = [
            ":" if 2 * (b - a + 1) > side else _span(a, b)
            for axis, (a, b, side) in enumerate(zip(low, high, shape, strict=True))
        ]
        edge = any(low[axis] == 0 or high[axis] == shape[axis] - 1 for axis in narrow)
        return f"an error confined to {'the edge' if edge else 'one'} slice [{', '.join(spans)}]"
    axes = "the last two axes" if plane[0] == len(shape) - 2 else f"axes {plane[0]} and {plane[1]}"
    return f"an error confined to the edges of {axes}, as from padding"


def _is_near_an_end(places: Array, side: int) -> Array:
    """A wide stencil reaches several cells in."""
    depth = max(1, side // 16)
    return (places < depth) | (places >= side - depth)


def _narrow_axes(low: list[int], high: list[int], shape: tuple[int, ...]) -> list[int]:
    return [
        axis
        for axis, side in enumerate(shape)
        if side > 1 and high[axis] - low[axis] + 1 <= max(1, side // 8)
    ]


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}:{last + 1}"


def unrelated(evidence: Evidence) -> str | None:
    """Judges by the first block, which is sample enough for a correlation."""
    if evidence.found.changed * 4 < evidence.size * 3:
        return None
    for blocks in evidence.finite_blocks():
        actual, expected = (real_parts(block).astype(np.float64) for block in blocks)
        if len(actual) < _FEWEST_FOR_CORRELATION or not (actual.std() and expected.std()):
            return None
        # A shift by one, a conjugate or mixed signs lose the correlation too, but are relations.
        row = evidence.shape[-1] % len(actual)
        views = [(np.roll(actual, lag), expected) for lag in (0, 1, -1, row, -row)]
        views.append((np.abs(actual), np.abs(expected)))
        plain, *others = (np.nan_to_num(np.corrcoef(*view)[0, 1], nan=1) for view in views)
        if abs(plain) < min(0.5, 4 / math.sqrt(len(actual))) and max(others) < 0.8:
            return (
                f"values unrelated to the reference (correlation {plain:.2f}), as from an "
                "unseeded generator, or a result that is all rounding noise"
            )
        break
    return None
