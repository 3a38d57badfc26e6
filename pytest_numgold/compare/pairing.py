"""Pairing the points of two traces, which may come from two implementations of one model."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from pytest_numgold.compare.differences import GONE, NEW, UNPAIRED, Difference
from pytest_numgold.compare.rounding import looks_like_rounding
from pytest_numgold.values.dtypes import Array, is_number
from pytest_numgold.values.keys import key_of
from pytest_numgold.values.leaf import Source, whole_shape

_SAMPLED = 64
_MOST_PAIRS = 1 << 24
_RELATED = 0.3  # a distance, relative to the size of the values
_SAME_NAME, _SAME_ENDING, _SAME_SIZE = 1.0, 0.3, 0.1


def paired_points(actual: Mapping[str, Source], expected: Mapping[str, Source]) -> dict[str, str]:
    """The other trace's path for each that has a partner. Pairs keep the order of both traces.

    Near values count most, so a name that has moved on to another layer isn't followed.
    """
    by_name = {path: path for path in actual if path in expected}
    if not 0 < len(actual) * len(expected) <= _MOST_PAIRS or actual.keys() == expected.keys():
        return by_name
    ours, theirs = list(actual), list(expected)
    distances = _distances(list(actual.values()), list(expected.values()))
    scores = np.where(distances < _RELATED, 1 - np.log10(np.fmax(distances, 1e-4)), _SAME_SIZE)
    # A few numbers may be near by chance.
    scores *= np.clip([[math.prod(x.shape) / 8] for x in actual.values()], 0.1, 1)
    for weight, name in ((_SAME_NAME, str), (_SAME_ENDING, lambda x: key_of(x).rpartition(".")[2])):
        scores += weight * np.equal.outer(*(np.array([*map(name, x)]) for x in (ours, theirs)))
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


def blame_unpaired(
    differences: list[Difference], actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> None:
    """A layer that one model lacks is to blame if it does something and the next point differs."""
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
    """NaN for arrays of other sizes."""
    (sizes, samples), (other_sizes, others) = (
        (np.array([math.prod(whole_shape(x)) for x in side]), np.array([*map(_sample, side)]))
        for side in (ours, theirs)
    )
    distances = np.full((len(ours), len(theirs)), np.nan)
    for row, (size, sample) in enumerate(zip(sizes, samples, strict=True)):
        columns = np.flatnonzero(other_sizes == size)
        gaps = np.abs(others[columns] - sample).sum(axis=1)
        scale = np.abs(others[columns]).sum(axis=1) + np.abs(sample).sum()
        distances[row, columns] = np.nan_to_num(2 * gaps / scale)
    return distances


def _sample(source: Source) -> Array:
    block = next(source.blocks({0}), None) if is_number(source.dtype) else None
    if block is None:
        return np.zeros(_SAMPLED)
    spread = block[np.linspace(0, len(block) - 1, _SAMPLED).astype(int)].astype(complex).real
    return np.asarray(np.where(np.abs(spread) < 1e30, spread, 0))


def _best_pairs(scores: Array) -> list[tuple[int, int]]:
    """Those in order with the greatest total, as for the longest common subsequence."""
    totals = np.zeros((scores.shape[0] + 1, scores.shape[1] + 1))
    for row, own in enumerate(scores):
        best = np.maximum(totals[row, 1:], totals[row, :-1] + own)
        totals[row + 1, 1:] = np.maximum.accumulate(best)
    pairs, (row, column) = [], scores.shape
    while row and column:
        if totals[row, column] == totals[row - 1, column]:
            row -= 1
        elif totals[row, column] == totals[row, column - 1]:
            column -= 1
        else:
            row, column = row - 1, column - 1
            pairs.append((row, column))
    return pairs[::-1]


def point_to_blame(points: Sequence[Difference]) -> Difference:
    """Return the first of a trace's failing points that isn't just rounding."""
    beyond_tolerance = (x for x in points if not x.tolerated and x.problem not in UNPAIRED)
    beyond_rounding = (
        x for x in points if not looks_like_rounding(x.largest_error, x.magnitude, x.dtype)
    )
    unpaired = (x for x in points if x.problem in (NEW, GONE))
    return next(chain(beyond_tolerance, beyond_rounding, unpaired, points))
