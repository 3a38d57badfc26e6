"""These functions say whether two versions of a value differ only by rounding.

`by_form` and `by_last_bits` need no rerun. `by_float64` and `by_probes` hold the move against each
version's `Noise`. Every figure in a `Judgement` is a root mean square, relative to the size of its
array.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pytest_numgold.moved import Ground, Judgement, Unreached, Verdict
from pytest_numgold.noise.backends import rms
from pytest_numgold.noise.gaps import (
    Arrays,
    eps_of,
    flat_numbers,
    format_of,
    gaps_between,
    has_form_of,
    moved_paths,
    relative_move,
    scale_of,
    size_of,
    size_ranges,
)
from pytest_numgold.noise.measure import Method, Noise, Scale, measure
from pytest_numgold.noise.probes import Probe
from pytest_numgold.runtime.float64 import Widening
from pytest_numgold.values.dtypes import EPS32, Array, FloatFormat, dtype_name
from pytest_numgold.values.leaf import Leaf

# float64 keeps 29 more bits than float32. With a margin of 1,000 for chance and for functions that
# are less exact there, two versions of the same mathematics differ by this share of their error.
_FLOAT64_SHARE = 1000 * 2.0**-29
# What is left of a move in float64 must be below this share of it, or rounding didn't cause it.
_LEFT_IN_FLOAT64 = 1e-3
# An error that grows by this factor has lost a digit. 16 bits have only two or three to lose.
_WORSE = 10
_WORSE_IN_16_BITS = 3
# The error of fewer elements is often small by chance, so it has to grow ten times more.
_FEW_ELEMENTS = 16
_WORSE_FOR_FEW = 10
# A move this many times beyond what noise explains is a change. Between the two it is undecided.
# Real commits that only round stay within the first bound, and real changes lie far beyond this.
_CLEAR = 8
# A move stays within this many times the farthest that directed rounding moves either version.
_MOST_LEANS = 3
# Any move of up to so many eps is rounding, since compiled functions that no probe moves err so.
_LEAST_NOISE = 4
# A move is small if it leaves half of the digits but for one.
_SMALL = 10
# An amplified rounding error is anywhere between nothing and its jump, and rarely below 1% of it.
_LIKE_A_JUMP = 100
# From this share of a value, its noise says that nothing is left of it.
_SATURATED = 0.1


class Side(NamedTuple):
    """This is one version of a value, with its runs under the probes."""

    arrays: Arrays
    probed: Mapping[Probe, Sequence[Arrays]] = {}
    unreached: frozenset[Unreached] = frozenset()

    def noise(self, path: str, scale: Scale) -> Noise:
        """Measure one array, from the runs that gave it the same shape."""
        plain = self.arrays[path]

        def fits(run: Arrays) -> bool:
            return has_form_of(run.get(path), plain)

        runs = {probe: list(filter(fits, own)) for probe, own in self.probed.items()}
        # One direction alone would show its bias as noise.
        pairs = zip(self.probed.get(Probe.DOWN, ()), self.probed.get(Probe.UP, ()), strict=True)
        whole_pairs = [pair for pair in pairs if all(map(fits, pair))]
        runs[Probe.DOWN] = [down for down, _ in whole_pairs]
        runs[Probe.UP] = [up for _, up in whole_pairs]
        probed = {
            probe: [_leaf(_finite_like(run[path], plain, scale)) for run in own]
            for probe, own in runs.items()
        }
        return measure(_leaf(plain), probed, scale, unreached=self.unreached, by_element=True)

    @property
    def has_unsteady_form(self) -> bool:
        """Tell whether a probe changed its keys, shapes or text, as with adaptive steps."""
        return any(other_form(self.arrays, run) for runs in self.probed.values() for run in runs)


def worst(judgements: Iterable[Judgement]) -> Judgement:
    return min(judgements, key=lambda each: each.urgency)


def by_form(old: Arrays, new: Arrays, *, may_differ_in_dtype: bool = False) -> Judgement | None:
    """Return the verdict that no noise could alter, or None if it takes probes."""
    for path in sorted(old.keys() & new.keys()):
        first, second = old[path], new[path]
        if not has_form_of(first, second):
            continue
        formats = format_of(first), format_of(second)
        if all(formats) and formats[0] != formats[1] and not may_differ_in_dtype:
            dtypes = dtype_name(first.dtype), dtype_name(second.dtype)
            return Judgement(Verdict.CHANGED, Ground.DTYPE, path, math.inf, dtypes=dtypes)
        if np.isinf(gaps_between(*flat_numbers(first, second))).any():
            return Judgement(Verdict.CHANGED, Ground.NOT_FINITE, path, math.inf)
    if not (other_form(old, new) or moved_paths(old, new)):
        return Judgement(Verdict.ROUNDING, Ground.SAME_NUMBERS)
    return None


def by_float64(old: Side, new: Side, widening: Widening | None = None) -> Judgement | None:
    """Judge by each version's run in float64. Return None if those runs are no evidence."""
    widening = widening or Widening()
    wide = [next(iter(side.probed.get(Probe.FLOAT64, ())), None) for side in (old, new)]
    old64, new64 = wide
    if old64 is None or new64 is None:
        return None
    if problem := other_form(old.arrays, new.arrays):
        return problem if other_form(old64, new64) else None
    paths = moved_paths(old.arrays, new.arrays)
    if not _were_widened(paths, widening, (old.arrays, old64), (new.arrays, new64)):
        return None
    judgements = []
    for path in paths:
        scale = scale_of(old.arrays[path], new.arrays[path])
        first, second = flat_numbers(old.arrays[path], new.arrays[path])
        found = _against_float64(first, second, old.noise(path, scale), new.noise(path, scale))
        if widening.is_partial and found.verdict is Verdict.CHANGED:
            found = _beside_a_kernel(found, scale.limits)
        # A draw in another type gives other numbers, and so an error that no rounding has.
        if widening.has_wide_draws and min(found.before, found.after) > math.sqrt(
            max(scale.limits.eps, EPS32)
        ):
            return None
        judgements.append(replace(found, path=path))
    return worst(judgements)


def _were_widened(paths: list[str], widening: Widening, *sides: tuple[Arrays, Arrays]) -> bool:
    """Tell whether torch or JAX computed the moved arrays, and not NumPy or another program."""
    for plain, wide in sides:
        if not all(has_form_of(wide.get(path), plain[path]) for path in paths):
            return False
        if any(eps_of(wide[path]) >= EPS32 for path in paths):
            return False
        is_narrow_result = any(eps_of(plain[path]) >= EPS32 for path in paths)
        if is_narrow_result and not (widening.has_jax or moved_paths(plain, wide)):
            return False  # it was only cast
    return any(moved_paths(plain, wide) for plain, wide in sides)


@np.errstate(all="ignore")
def _against_float64(old: Array, new: Array, old_noise: Noise, new_noise: Noise) -> Judgement:
    assert old_noise.exact is not None and new_noise.exact is not None
    size = size_of(old, new, old_noise.exact, new_noise.exact)
    move = rms(gaps_between(new, old)) / size
    apart = rms(gaps_between(new_noise.exact, old_noise.exact)) / size
    before, after = old_noise.rms / size, new_noise.rms / size
    found = Judgement(Verdict.CHANGED, Ground.FLOAT64, "", move, before, after, apart)
    if not apart <= min(_FLOAT64_SHARE * max(before, after, EPS32), _LEFT_IN_FLOAT64 * move):
        if min(before, after) > _SATURATED and apart < _CLEAR * _WORSE * max(before, after):
            return replace(found, verdict=Verdict.UNDECIDED, ground=Ground.SATURATED)
        return found
    whole, *ranges = (
        _accuracy(old[part], new[part], old_noise.within(part), new_noise.within(part))
        for part in size_ranges(old, new)
    )
    losses = [each for each in ranges if each.verdict is Verdict.LESS_ACCURATE]
    return replace(_whole_unless_worse(whole, losses), apart=apart)


def _beside_a_kernel(found: Judgement, limits: FloatFormat) -> Judgement:
    """Hold what is left in float64 against the noise of the code around a kernel."""
    assert found.apart is not None
    noise = max(found.before, found.after, limits.eps / 2)
    move = max(found.apart, found.move)
    if move > _CLEAR * _CLEAR * noise or move > _SATURATED:
        return found
    if found.after > _worse(limits) * max(found.before, limits.eps / 2):
        return replace(found, verdict=Verdict.LESS_ACCURATE, ground=Ground.KERNEL)
    verdict = (
        Verdict.ROUNDING
        if move <= (_WORSE_IN_16_BITS if limits.is_narrow else _CLEAR) * noise
        else Verdict.UNDECIDED
    )
    return replace(found, verdict=verdict, ground=Ground.KERNEL)


def _whole_unless_worse(whole: Judgement, ranges: Iterable[Judgement]) -> Judgement:
    return worst([whole, *(each for each in ranges if each.verdict.rank < whole.verdict.rank)])


def _accuracy(old: Array, new: Array, old_noise: Noise, new_noise: Noise) -> Judgement:
    """Compare the errors against float64, in the precision that the result has."""
    limits = old_noise.scale.limits
    size = size_of(old, new)
    before, after = old_noise.rms / size, new_noise.rms / size
    found = Judgement(
        Verdict.ROUNDING, Ground.FLOAT64, "", rms(gaps_between(new, old)) / size, before, after
    )
    # A result that is rounded just once has an error of a quarter of eps, or at most a half.
    growth = after / max(before, limits.eps / (4 if old.size >= _FEW_ELEMENTS else 2))
    if growth > _worse(limits) * (1 if old.size >= _FEW_ELEMENTS else _WORSE_FOR_FEW):
        return replace(found, verdict=Verdict.LESS_ACCURATE)
    if growth > _WORSE:
        return replace(found, verdict=Verdict.UNDECIDED, ground=Ground.FEW_ELEMENTS)
    return found


@np.errstate(all="ignore")
def by_last_bits(old: Arrays, new: Arrays) -> Judgement | None:
    """Return `rounding` if every range of sizes moved by less than any noise, or else None."""
    if other_form(old, new):
        return None
    judgements = []
    for path in moved_paths(old, new):
        if not (format_of(old[path]) or format_of(new[path])):
            return None
        eps = scale_of(old[path], new[path], as_computed=False).limits.eps
        first, second = flat_numbers(old[path], new[path])
        moves = [relative_move(first[part], second[part]) for part in size_ranges(first, second)]
        if max(moves) > _LEAST_NOISE * eps:
            return None
        judgements.append(Judgement(Verdict.ROUNDING, Ground.LAST_BITS, path, moves[0]))
    return worst(judgements)


def by_probes(old: Side, new: Side) -> Judgement:
    """Judge by the noise that the probes show in each version."""
    if problem := other_form(old.arrays, new.arrays):
        if old.has_unsteady_form or new.has_unsteady_form:
            return replace(problem, verdict=Verdict.UNDECIDED, ground=Ground.UNSTEADY_FORM)
        return problem
    judgements = []
    for path in moved_paths(old.arrays, new.arrays):
        first, second = old.arrays[path], new.arrays[path]
        old_noise, new_noise = _noises(old, new, path, scale_of(first, second))
        if not (old_noise.moving or new_noise.moving):
            # Exact numbers, such as 1000000.25, fit a narrower type without having been rounded.
            scale = scale_of(first, second, as_computed=False)
            old_noise, new_noise = _noises(old, new, path, scale)
        rule = judge if format_of(first) or format_of(second) else _of_integers
        first, second = flat_numbers(first, second)
        found = rule(first, second, old_noise, new_noise)
        judgements.append(replace(found, path=path))
    return worst(judgements)


def _noises(old: Side, new: Side, path: str, scale: Scale) -> tuple[Noise, Noise]:
    return old.noise(path, scale), new.noise(path, scale)


def _of_integers(old: Array, new: Array, old_noise: Noise, new_noise: Noise) -> Judgement:
    """Judge counts and labels. They aren't rounded, but rounding may have chosen them."""
    gaps = gaps_between(new, old)
    found = Judgement(Verdict.CHANGED, Ground.INTEGERS, "", rms(gaps) / size_of(old, new))
    if not (old_noise.elements and new_noise.elements):
        return replace(found, verdict=Verdict.UNDECIDED, ground=Ground.NO_PROBE)
    farthest = max(old_noise.elements.farthest.max(), new_noise.elements.farthest.max())
    if gaps.max() <= _MOST_LEANS * farthest:
        return replace(found, verdict=Verdict.UNDECIDED, ground=Ground.FLIPPED)
    return found


@np.errstate(all="ignore")
def judge(old: Array, new: Array, old_noise: Noise, new_noise: Noise) -> Judgement:
    """Judge the move of one flat array by the noise of its two versions.

    Each range of sizes is judged on its own too, so that large elements hide no others.
    """
    if Method.NONE in (old_noise.method, new_noise.method):
        return Judgement(Verdict.UNDECIDED, Ground.NO_PROBE, move=relative_move(old, new))
    old_noise, new_noise = (
        _with_jumps_taken(x, gaps_between(new, old)) for x in (old_noise, new_noise)
    )
    judgements = []
    for part in size_ranges(old, new)[1:]:
        own = _against_noise(old[part], new[part], old_noise.within(part), new_noise.within(part))
        # An exact zero had no digits to lose. And where the probes don't reach, a small element
        # may be the residue of a large one.
        has_lost_digits = own.verdict is Verdict.LESS_ACCURATE and old[part].all()
        is_residue = own.move * size_of(old[part], new[part]) <= _residue_of(old_noise, new_noise)
        if has_lost_digits or (own.verdict is Verdict.CHANGED and not is_residue):
            judgements.append(own)
    return _whole_unless_worse(_against_noise(old, new, old_noise, new_noise), judgements)


def _with_jumps_taken(noise: Noise, gaps: Array) -> Noise:
    """Count a probe's jump as noise where the move is one like it. It explains no smaller move."""
    assert noise.elements is not None
    return noise.with_jumps(gaps * _LIKE_A_JUMP >= noise.elements.farthest)


def _residue_of(old_noise: Noise, new_noise: Noise) -> float:
    """Return the move that code out of the probes' reach may make in any element."""
    if not (old_noise.unreached or new_noise.unreached):
        return 0.0
    return old_noise.scale.tol * old_noise.scale.magnitude


def _against_noise(old: Array, new: Array, old_noise: Noise, new_noise: Noise) -> Judgement:
    limits = old_noise.scale.limits
    size = size_of(old, new)
    move = rms(gaps_between(new, old)) / size
    before, after = _typical(old_noise, size), _typical(new_noise, size)
    found = Judgement(Verdict.UNDECIDED, Ground.NOISE, "", move, before, after)
    noisier = new_noise if after > before else old_noise
    bound = _MOST_LEANS * max(old_noise.lean_rms, new_noise.lean_rms) / size
    explained = max(min(noisier.margin * max(before, after), bound), _LEAST_NOISE * limits.eps)
    # A larger move could be a bug of ordinary size, whatever the noise.
    is_small = move <= _SMALL * math.sqrt(limits.eps)
    if move > explained:
        unreached = old_noise.unreached | new_noise.unreached
        if unreached and is_small:
            return replace(found, ground=Ground.UNREACHED, unreached=sorted(unreached, key=str))
        # One pair of probes may show far too little of a single error, but their lean bounds it.
        if move > _CLEAR * explained and (noisier.samples > 1 or move > bound):
            return replace(found, verdict=Verdict.CHANGED)
        return replace(found, ground=Ground.TOO_NEAR)
    if old_noise.samples < _FEW_ELEMENTS:  # whose noise may be small by chance
        before = max(before, old_noise.lean_rms / size)
    # The move itself must show the loss, since a probe also rounds what is exact in a plain run.
    has_grown = min(move, after) > _worse(limits) * max(before, limits.eps)
    may_be_zero = old_noise.scale.may_be_zero
    if has_grown and (old.any() or not may_be_zero):
        return replace(found, verdict=Verdict.LESS_ACCURATE)
    if is_small or (may_be_zero and max(before, after) > _SATURATED):
        return replace(found, verdict=Verdict.ROUNDING)
    worst_element = gaps_between(new, old).argmax()
    has_jumped = any(x.elements and x.elements.jumps[worst_element] for x in (old_noise, new_noise))
    return replace(found, ground=Ground.FLIPPED if has_jumped else Ground.SATURATED)


def _worse(limits: FloatFormat) -> int:
    return _WORSE_IN_16_BITS if limits.is_narrow else _WORSE


def _typical(noise: Noise, size: float) -> float:
    """Return the error that rounding to nearest makes, relative to `size`."""
    lean = noise.lean_rms / size
    if noise.has_cancelled:
        return lean
    # The lean of n roundings is about n eps, and their real error about the root of n times eps.
    return max(noise.rms / size, min(lean, math.sqrt(lean * noise.scale.limits.eps)))


def by_names(old: Arrays, new: Arrays) -> Judgement | None:
    """Return a verdict if the two differ only in text, in their containers or in their keys."""
    before, after = (
        {path: (x.shape, x.tobytes()) for path, x in side.items() if x.dtype.kind != "O"}
        for side in (old, new)
    )
    fewer, more = sorted((set(before.values()), set(after.values())), key=len)
    if not fewer or any(before[x] != after[x] for x in before.keys() & after.keys()):
        return None
    # A list of another length is another result.
    has_items = any(re.search(r"\[\d+\]", path) for path in before.keys() ^ after.keys())
    if (has_items or not fewer <= more) and _sorted(old, before) != _sorted(new, after):
        return None
    return Judgement(Verdict.UNDECIDED, Ground.NAMES)


def _sorted(arrays: Arrays, paths: Iterable[str]) -> bytes:
    numbers = flat_numbers(*(arrays[path] for path in paths))
    return np.sort(np.concatenate(numbers)).tobytes()


def other_form(old: Arrays, new: Arrays) -> Judgement | None:
    """Return a verdict for a difference that isn't one of numbers."""
    for path in sorted(old.keys() | new.keys()):
        first, second = old.get(path), new.get(path)
        if first is None or second is None or first.shape != second.shape:
            return Judgement(Verdict.CHANGED, Ground.SHAPE, path, math.inf)
        if not has_form_of(first, second) and not _have_same_contents(first, second):
            return Judgement(Verdict.CHANGED, Ground.CONTENTS, path, math.inf)
    return None


def _have_same_contents(first: Array, second: Array) -> bool:
    if first.dtype.kind in "mM" and first.dtype == second.dtype:
        return first.tobytes() == second.tobytes()
    return bool(first.tolist() == second.tolist())


def _leaf(array: Array) -> Leaf:
    [numbers] = flat_numbers(array)
    return Leaf(numbers, dtype_name(numbers.dtype))


def _finite_like(probed: Array, plain: Array, scale: Scale) -> Array:
    """Replace what a probe made NaN or infinite by a far move, which counts as a flipped branch."""
    numbers, start = flat_numbers(probed, plain)
    return np.where(np.isfinite(numbers), numbers, start + (scale.magnitude or 1))
