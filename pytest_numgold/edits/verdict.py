"""Whether two versions of a value differ only by rounding, from runs in float64 or from probes."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pytest_numgold.compare.tolerance import round_up
from pytest_numgold.results import Verdict
from pytest_numgold.values.dtypes import Array, dtype_name, float_format

# The arrays of one value in one run, by their paths.
Arrays = Mapping[str, Array]

_EPS32 = 2.0**-23
# float64 keeps 29 more bits than float32. Errors there may be this share of float32's, at most.
_FLOAT64_SHARE = 1000 * 2.0**-29
_WORSE = 10
# The error of a few elements may be small by chance.
_FEW_ELEMENTS, _WORSE_FOR_FEW = 16, 100
_WITHIN_NOISE, _BEYOND_NOISE = 3, 100
# From this share of a value, its noise says that nothing is left of it.
_SATURATED = 0.1
_TOLERANCE_MARGIN = 4


class Judgement(NamedTuple):
    verdict: Verdict
    evidence: str
    move: float = 0.0  # relative to the size of the array, as all figures are
    may_be_noise: bool = False  # the move is so small that more noise would account for it

    @property
    def urgency(self) -> tuple[int, float]:
        """The worst sorts first."""
        return self.verdict.rank, -self.move


def worst(judgements: Iterable[Judgement]) -> Judgement:
    return min(judgements, key=lambda each: each.urgency)


def by_float64(old: Arrays, new: Arrays, old64: Arrays, new64: Arrays) -> Judgement | None:
    """None if the runs in float64 didn't widen what has moved."""
    if problem := _other_form(old, new):
        return problem if _other_form(old64, new64) else None
    paths = _moved(old, new)
    if not paths or _other_form(old, old64, paths) or _other_form(new, new64, paths):
        return None
    floats = [path for path in paths if _eps(old[path])]
    is_wide = all(0 < _eps(run[x]) < _EPS32 for run in (old64, new64) for x in floats)
    for plain, wide in ((old, old64), (new, new64)):
        if any(_eps(plain[path]) >= _EPS32 for path in floats) and not _moved(plain, wide):
            return None  # it was only cast, after NumPy or another process had computed it
    if not is_wide or not (_moved(old, old64) or _moved(new, new64)):
        return None
    return worst(_by_float64(x, *_numbers(old[x], new[x], old64[x], new64[x])) for x in paths)


def _by_float64(path: str, old: Array, new: Array, old64: Array, new64: Array) -> Judgement:
    size = _size(old64, new64, old, new)
    move, apart = _distance(new, old) / size, _distance(new64, old64) / size
    before, after = _distance(old, old64) / size, _distance(new, new64) / size
    said = f"{_label(path)} moved by {move:.1e}, and by {apart:.1e} in float64"
    finite_error = max(x for x in (before, after, _EPS32) if math.isfinite(x))
    if not apart <= min(_FLOAT64_SHARE * finite_error, move / 1000) or math.isinf(apart):
        if min(before, after) > _SATURATED and apart < _BEYOND_NOISE * max(before, after):
            text = f"{said}, but its rounding error is as large as its values"
            return Judgement(Verdict.UNDECIDED, text, move)
        return Judgement(Verdict.CHANGED, said, move)
    said += f"; its error against float64 was {before:.1e} and is {after:.1e}"
    growth = after / max(before, _EPS32 / 2)
    if growth > (_WORSE if old.size >= _FEW_ELEMENTS else _WORSE_FOR_FEW):
        return Judgement(Verdict.LESS_ACCURATE, said, move)
    if growth > _WORSE:
        return Judgement(Verdict.UNDECIDED, f"{said}, in too few elements to tell", move)
    return Judgement(Verdict.ROUNDING, said, move)


def by_probes(
    old: Arrays, new: Arrays, old_probes: Sequence[Arrays], new_probes: Sequence[Arrays]
) -> Judgement:
    """Each version has its runs with every operation rounded down and up."""
    if not (paths := _moved(old, new)) and not _other_form(old, new):
        return Judgement(Verdict.UNDECIDED, "its bits moved, but none of the stored numbers did")
    sides = (old, old_probes), (new, new_probes)
    if problem := _other_form(old, new):
        if any(_other_form(plain, probe) for plain, probes in sides for probe in probes):
            return Judgement(Verdict.UNDECIDED, f"{problem.evidence}, but so it has under a probe")
        return problem
    if not (old_probes[1:] and new_probes[1:]):
        return Judgement(Verdict.UNDECIDED, "a probe didn't get as far as the value")
    if any(_other_form(plain, probe, paths) for plain, probes in sides for probe in probes):
        return Judgement(Verdict.UNDECIDED, "a probe flipped a branch, which changed its form")
    runs = (old, *old_probes, new, *new_probes)
    return worst(_by_probes(path, [run[path] for run in runs]) for path in paths)


@np.errstate(all="ignore")
def _by_probes(path: str, runs: list[Array]) -> Judgement:
    """For the whole array, and for each range of sizes, so that large elements hide no others."""
    eps = max(map(_eps, runs))
    precisions = _eps(runs[0]) or eps, eps
    old, old_down, old_up, new, new_down, new_up = _numbers(*runs)
    size, moves = _size(old, new), _gaps(new, old)
    noises, jumps = [], np.zeros(old.size, bool)
    for plain, down, up in ((old, old_down, old_up), (new, new_down, new_up)):
        lesser, greater = np.sort([_gaps(down, plain), _gaps(up, plain)], axis=0)
        # Noise moves an element both ways. A far move in one way alone is a flipped branch.
        jumped = (greater > size * eps**0.25) & (greater > 1000 * lesser) | np.isinf(greater)
        noises.append(np.where(jumped, np.nan_to_num(lesser, posinf=0), greater))
        jumps |= jumped
    judgements = [_against_noise(path, moves, noises, jumps, size, *precisions)]
    scales = np.log2(np.fmax(np.abs(old), np.abs(new))) // 10
    for scale in np.unique(scales[np.isfinite(scales) & (moves > 0)]):
        part = scales == scale
        if not all(noise[part].any() for noise in noises):
            part &= (old != 0) & (new != 0)  # an exact zero may replace a residue, as of sin(pi)
        own, own_size = [noise[part] for noise in noises], _size(old[part], new[part])
        found = _against_noise(path, moves[part], own, jumps[part], own_size, *precisions)
        if found.verdict is Verdict.CHANGED:
            judgements.append(found)
    return worst(judgements)


def _against_noise(
    path: str,
    moves: Array,
    noises: list[Array],
    jumps: Array,
    size: float,
    old_eps: float,
    eps: float,
) -> Judgement:
    """`eps` is that of the less precise version."""
    move, (before, after) = _rms(moves) / size, (_rms(x) / size for x in noises)
    noise, moved = max(before, after, eps), f"{_label(path)} moved by {move:.1e}"
    said = f"{moved}; its rounding noise was {before:.1e} and is {after:.1e}"
    steady_move = _rms(np.where(jumps, 0, moves)) / size
    # Noise larger than this would hide a bug of ordinary size.
    is_small = move <= max(eps**0.5, _WITHIN_NOISE * eps) * _WORSE
    if not (before or after or jumps.any()):
        # Probes reach neither other threads nor XLA, so the noise may be far above eps.
        verdict = Verdict.CHANGED if move > math.sqrt(eps) else Verdict.UNDECIDED
        return Judgement(verdict, f"{moved}, and no probe moved it at all", move, is_small)
    if steady_move > _BEYOND_NOISE * noise:
        return Judgement(Verdict.CHANGED, said, move, is_small)
    if move > _WITHIN_NOISE * noise:
        why = "a probe flipped a branch" if moves[jumps].any() else "that is too near to tell"
        return Judgement(Verdict.UNDECIDED, f"{said}, and {why}", move, is_small)
    # Rounding all one way overstates the noise, so the move itself must show the loss.
    if min(move, after) > _WORSE * max(before, old_eps):
        return Judgement(Verdict.LESS_ACCURATE, said, move)
    if not is_small or noise > _SATURATED:
        return Judgement(Verdict.UNDECIDED, f"{said}, which leaves too little of it to tell", move)
    return Judgement(Verdict.ROUNDING, said, move)


def by_names(old: Arrays, new: Arrays) -> Judgement | None:
    """None unless the two differ only in text, in their containers, or in keys that were renamed,
    added or dropped.
    """
    before, after = (
        {path: (x.shape, x.tobytes()) for path, x in side.items() if x.dtype.kind != "O"}
        for side in (old, new)
    )
    fewer, more = sorted((set(before.values()), set(after.values())), key=len)
    if not fewer or any(before[x] != after[x] for x in before.keys() & after.keys()):
        return None
    # A list of another length is another result.
    has_items = any(re.search(r"\[\d+\]", path) for path in before.keys() ^ after.keys())
    if (has_items or not fewer <= more) and _bytes_of(old, before) != _bytes_of(new, after):
        return None
    return Judgement(Verdict.UNDECIDED, "it has other keys or labels, but the same numbers")


def _bytes_of(arrays: Arrays, paths: Iterable[str]) -> bytes:
    """Of all their numbers in sorted order."""
    numbers = _numbers(*(arrays[path] for path in paths))
    return np.sort(np.concatenate(numbers)).tobytes()


def measured_tolerance(expected: Arrays, pairs: Iterable[tuple[Arrays, Arrays]]) -> str | None:
    """The arguments that allow a few times the largest distance within any of the pairs."""
    errors = dict.fromkeys((x for x in expected if _eps(expected[x])), 0.0)
    if not errors:
        return None
    for first, second in pairs:
        for path in errors.keys() & first.keys() & second.keys():
            if first[path].shape == second[path].shape:
                gaps = _gaps(*_numbers(first[path], second[path]))
                errors[path] = max(errors[path], gaps[np.isfinite(gaps)].max(initial=0))
    sizes = {x: np.abs(_finite(*_numbers(expected[x]))).max(initial=0) for x in errors}
    floor = float(f"{max(sizes.values()):.2g}") or 1.0
    scaled = max(error / max(sizes[x], np.finfo(float).tiny) for x, error in errors.items())
    floored = max(errors.values()) / floor
    # An array that is zero but for rounding would ask for a tolerance that checks nothing.
    if scaled > max(1e-3, _WORSE * floored):
        return f"tol={round_up(_TOLERANCE_MARGIN * floored):g}, floor={floor:g}"
    return f"tol={round_up(_TOLERANCE_MARGIN * scaled):g}"


def _other_form(old: Arrays, new: Arrays, paths: Iterable[str] = ()) -> Judgement | None:
    """A difference that isn't one of numbers."""
    for path in paths or sorted(old.keys() | new.keys()):
        a, b = old.get(path), new.get(path)
        if a is None or b is None or a.shape != b.shape:
            return Judgement(Verdict.CHANGED, f"{_label(path)} has another shape or key", math.inf)
        if not (_is_numeric(a) and _is_numeric(b)) and a.tolist() != b.tolist():
            return Judgement(Verdict.CHANGED, f"{_label(path)} has other contents", math.inf)
    return None


def _moved(old: Arrays, new: Arrays) -> list[str]:
    paths = (x for x in old if x in new and _is_numeric(old[x]) and _is_numeric(new[x]))
    return [
        x for x in paths if old[x].shape != new[x].shape or _distance(*_numbers(old[x], new[x]))
    ]


def _is_numeric(array: Array) -> bool:
    """Integers that no float holds, such as hashes, are contents like text."""
    if array.dtype.kind in "iu":
        return max(int(array.max(initial=0)), -int(array.min(initial=0))) <= 2**53
    return array.dtype.kind not in "OmM"


def _eps(array: Array) -> float:
    limits = float_format(dtype_name(array.dtype)) if _is_numeric(array) else None
    return limits.eps if limits else 0.0


def _numbers(*arrays: Array) -> list[Array]:
    is_complex = any(array.dtype.kind == "c" for array in arrays)
    return [array.astype(complex if is_complex else float).ravel() for array in arrays]


@np.errstate(all="ignore")
def _gaps(first: Array, second: Array) -> Array:
    """Infinite where only one of the two is finite."""
    are_same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(are_same, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))


def _finite(array: Array) -> Array:
    return np.asarray(array[np.isfinite(array)])


def _rms(sizes: Array) -> float:
    largest = float(sizes.max(initial=0))
    return (
        largest * math.sqrt(np.mean((sizes / largest) ** 2)) if 0 < largest < math.inf else largest
    )


def _distance(first: Array, second: Array) -> float:
    return _rms(_gaps(first, second))


def _size(*arrays: Array) -> float:
    return max(_rms(np.abs(_finite(array))) for array in arrays) or 1.0


def _label(path: str) -> str:
    return f"its part {path}" if path else "it"
