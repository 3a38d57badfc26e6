"""Pairs the points of two traces, which may come from two implementations of one model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

import numpy as np

from pytest_numgold.compare.differences import GONE, NEW, RENAMED, UNPAIRED, Difference
from pytest_numgold.compare.rounding import clear_of_rounding, looks_like_rounding
from pytest_numgold.values.dtypes import Array, is_number
from pytest_numgold.values.keys import key_of
from pytest_numgold.values.leaf import Leaf, Leaves, Source, whole_shape

_Point = TypeVar("_Point", bound=Source)

# Each point is compared with every point of the other trace, so only by this many numbers.
_SAMPLED = 64
# The table of all pairs must fit in memory. Longer traces are paired by name alone.
_MOST_PAIRS = 1 << 24
# Two points closer than this, relative to their size, are taken for the same layer. Unrelated
# values are about 1 apart.
_RELATED = 0.3
# These add to the score of a pair. Near values score 1.5 to 5, so they outweigh the names.
_SAME_NAME = 1.0
_SAME_ENDING = 0.3
_SAME_SIZE = 0.1
# Rounding grows by a factor of 2 or 3 from one layer to the next.
_JUMP = 8


def paired_points(actual: Mapping[str, Source], expected: Mapping[str, Source]) -> dict[str, str]:
    """Map each point that has a partner to the partner's path, keeping both traces in order.

    Near values count most, so a name that has moved on to another layer isn't followed.
    """
    by_name = {path: path for path in actual if path in expected}
    if not 0 < len(actual) * len(expected) <= _MOST_PAIRS or actual.keys() == expected.keys():
        return by_name
    ours = list(actual)
    theirs = list(expected)
    distances = _distances(list(actual.values()), list(expected.values()))
    scores = np.where(distances < _RELATED, 1 - np.log10(np.fmax(distances, 1e-4)), _SAME_SIZE)
    # A few numbers may be near by chance.
    scores *= np.clip([[math.prod(x.shape) / 8] for x in actual.values()], 0.1, 1)
    scores += _SAME_NAME * np.equal.outer(np.array(ours), np.array(theirs))
    scores += _SAME_ENDING * np.equal.outer(_endings(ours), _endings(theirs))
    pairs = _best_pairs(np.where(np.isnan(distances), -math.inf, scores))
    # A real divergence spreads, so unrelated points before related ones are two other layers.
    last = max((row for row, column in pairs if distances[row, column] < _RELATED), default=0)
    found = {
        ours[row]: theirs[column]
        for row, column in pairs
        if row >= last or distances[row, column] < _RELATED or ours[row] == theirs[column]
    }
    taken = set(found.values())
    return found | {path: path for path in by_name if path not in found and path not in taken}


def _endings(paths: list[str]) -> Array:
    return np.array([key_of(path).rpartition(".")[2] for path in paths])


def as_paired(actual: Leaves, expected: Leaves) -> tuple[Leaves, Leaves]:
    """Return two traces as plain values, with each pair of points under the expected one's name.

    A point without a partner shows in the points after it, so only a last one is kept.
    """
    ours, theirs = ({x: y for x, y in side.items() if y.is_point} for side in (actual, expected))
    partners = paired_points(ours, theirs)
    left = {path: leaf for path, leaf in actual.items() if path not in ours}
    right = {path: leaf for path, leaf in expected.items() if path not in theirs}
    for path, partner in partners.items():
        left[partner] = replace(shaped_like(ours[path], theirs[partner]), is_point=False)
        right[partner] = replace(theirs[partner], is_point=False)
    for side, points, paired in ((left, ours, partners), (right, theirs, partners.values())):
        if (last := next(reversed(points))) not in paired:
            side[f"{last}, unpaired"] = replace(points[last], is_point=False)
    return left, right


def shaped_like(source: _Point, other: Source) -> _Point:
    """Reshape a point like its partner, since one model may drop an axis of length 1."""
    sides = [[side for side in x.shape if side != 1] for x in (source, other)]
    if isinstance(source, Leaf) and not source.sketch_of and sides[0] == sides[1]:
        return replace(source, data=source.array.reshape(other.shape))
    return source


def blame_unpaired(
    differences: list[Difference], actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> None:
    """Blame a layer that one model lacks, if it does something and the next point differs."""
    wrong = {
        x.path for x in differences if not (x.tolerated or x.paired_with or x.problem in UNPAIRED)
    }
    for found in (x for x in differences if x.problem in (NEW, GONE)):
        side, other = (actual, expected) if found.problem == NEW else (expected, actual)
        paths = list(side)
        place = paths.index(found.path)
        following = next((path for path in paths[place:] if path in other), None)
        is_idle = place and np.array_equal(
            _sample(side[paths[place - 1]]), _sample(side[found.path])
        )
        if following in wrong and not is_idle:
            found.problem = f"{found.problem}, and the next point differs"


@np.errstate(all="ignore")
def _distances(ours: list[Source], theirs: list[Source]) -> Array:
    """Return the relative distance of each two points, or NaN where their sizes differ."""
    other_sizes = np.array([math.prod(whole_shape(source)) for source in theirs])
    others = np.array([_sample(source) for source in theirs])
    distances = np.full((len(ours), len(theirs)), np.nan)
    for row, source in enumerate(ours):
        sample = _sample(source)
        columns = np.flatnonzero(other_sizes == math.prod(whole_shape(source)))
        gaps = np.abs(others[columns] - sample).sum(axis=1)
        scale = np.abs(others[columns]).sum(axis=1) + np.abs(sample).sum()
        distances[row, columns] = np.nan_to_num(2 * gaps / scale)
    return distances


def _sample(source: Source) -> Array:
    """Return evenly spread numbers from the first block of an array, with zeros for masks."""
    block = next(source.blocks({0}), None) if is_number(source.dtype) else None
    if block is None:
        return np.zeros(_SAMPLED)
    spread = block[np.linspace(0, len(block) - 1, _SAMPLED).astype(int)].astype(complex).real
    return np.asarray(np.where(np.abs(spread) < 1e30, spread, 0))


def _best_pairs(scores: Array) -> list[tuple[int, int]]:
    """Return the pairs in order with the greatest total, as for a longest common subsequence."""
    totals = np.zeros((scores.shape[0] + 1, scores.shape[1] + 1))
    for row, own in enumerate(scores):
        best = np.maximum(totals[row, 1:], totals[row, :-1] + own)
        totals[row + 1, 1:] = np.maximum.accumulate(best)
    pairs = []
    (row, column) = scores.shape
    while row and column:
        if totals[row, column] == totals[row - 1, column]:
            row -= 1
        elif totals[row, column] == totals[row, column - 1]:
            column -= 1
        else:
            row = row - 1
            column = column - 1
            pairs.append((row, column))
    return pairs[::-1]


def mark_jump(points: Sequence[Difference]) -> None:
    """Mark where the error of a failed trace jumps, if that is before it passes its tolerance.

    A later layer may amplify that error, and would otherwise get the blame. Errors are taken as
    shares of the tolerance, which a calibration has widened where a layer amplifies noise.
    """
    if not any(found.failed for found in points):
        return
    largest = 0.0
    for found in (x for x in points if x.problem not in (NEW, GONE)):
        if found.beyond or found.shifted or found.problem not in (None, RENAMED):
            return
        is_large = found.relative_error > clear_of_rounding(found.dtype)
        if is_large and found.share >= _JUMP * largest:
            found.is_jump = True
            return
        largest = max(largest, found.share)


def point_to_blame(points: Sequence[Difference]) -> Difference:
    """Return the first of a trace's failing points that isn't just rounding."""
    jumps = (x for x in points if x.is_jump)
    beyond_tolerance = (x for x in points if not x.tolerated and x.problem not in UNPAIRED)
    beyond_rounding = (
        x for x in points if not looks_like_rounding(x.largest_error, x.magnitude, x.dtype)
    )
    unpaired = (x for x in points if x.problem in (NEW, GONE))
    return next(chain(jumps, beyond_tolerance, beyond_rounding, unpaired, points))
