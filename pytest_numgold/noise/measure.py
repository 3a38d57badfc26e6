"""This is the one measure of rounding noise: how far the probes move each element of an array."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import islice, repeat
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.shifts import SHIFT
from pytest_numgold.compare.tolerance import default_tolerance
from pytest_numgold.moved import Unreached
from pytest_numgold.noise.backends import norm
from pytest_numgold.noise.probes import PRECISIONS, SAMPLES, Probe
from pytest_numgold.values.dtypes import Array, FloatFormat, arithmetic_dtype
from pytest_numgold.values.leaf import Source

# These are the results of one array under each probe. Those of PLAIN ran at other widths.
Probed = Mapping[Probe, Sequence[Source]]

# Real noise is at most so many times what was measured. The largest of many errors varies little
# between environments, but for a single normal error 12 times is passed once in 200.
_MARGIN_FOR_MANY = 4
MARGIN_FOR_ONE = 12
# An element that is tightened on its own has only its own few samples, so it keeps more margin.
MARGIN_BY_ELEMENT = 16
# Errors that correlate so well are one error, amplified, as in a Kalman filter.
_IN_STEP = 0.9
# A move that is so many times the other direction's is a solver that took another path.
_DWARFED = 100
# The two directions of real noise never differ by this factor where they take most digits.
_ONE_SIDED = 1000
# A mean of the two directions below this share of either has cancelled exactly, and is no sample.
_CANCELLED = 1e-5


class Method(Enum):
    """This says what a noise was measured by."""

    FLOAT64 = auto()  # the error against a run in another precision, most often float64
    PROBES = auto()
    SAMPLES = auto()  # the probes, and many more runs of a chaotic result
    NONE = auto()  # no probe gave the array, so nothing is known


class Scale(NamedTuple):
    """These are the sizes that an array's noise is held against."""

    limits: FloatFormat  # elements from its `largest` on are masks or outliers, and are left out
    magnitude: float
    tol: float  # the default for its dtype

    @classmethod
    def of(cls, limits: FloatFormat, magnitude: float) -> "Scale":
        return cls(limits, magnitude, default_tolerance(limits.name, Defaults()))

    @property
    def may_be_zero(self) -> bool:
        """Tell whether it is small enough to be the residue of a result that is exactly zero."""
        return self.magnitude <= min(math.sqrt(self.limits.eps), 1e-3)


class Elements(NamedTuple):
    """These flat arrays give the noise of each element. They are 0 where it is left out."""

    sizes: Array
    centred: Array  # what rounding to nearest loses, without the bias of one direction
    lean: Array  # the farthest move under any probe
    spread: Array  # between the runs that rounded to nearest
    farthest: Array  # from the plain run, in any run at all
    second_farthest: Array
    jumps: Array  # whether a probe flipped a branch. That move is no noise, and is left out
    directed: Array  # the signed moves of the first pair, in two rows


class Errors(NamedTuple):
    """This sums up the errors of several runs against float64."""

    deviation: Array  # of each element, flat
    has_erred: Array  # whether it had an error in every run
    runs: int
    variation: float  # of the runs' mean errors, over their mean
    # These are the mean and the deviation over the runs of each of its `Trends`.
    bias: Array
    scatter: Array


@dataclass(frozen=True, kw_only=True)
class Noise:
    """This is the rounding noise of one array. Its figures are absolute, and peaks unless named."""

    method: Method
    scale: Scale
    unreached: frozenset[Unreached] = frozenset()  # noise from there is missing in the figures
    centred: float = 0.0
    lean: float = 0.0
    spread: float = 0.0
    rms: float = 0.0  # of `centred`
    lean_rms: float = 0.0
    relative: float = 0.0  # any movement, over its element's size
    residue: float = 0.0  # any movement that the default tolerance, taken by element, exceeds
    smallest: float = math.inf  # the least size that isn't zero
    moving: int = 0  # how many elements moved
    jumping: int = 0
    shaky: float = 0.0  # the share of elements that moved by half of a clear change of size
    is_one_mode: bool = False  # all moved in step, so they are a single sample
    pairs: int = 1  # how many pairs of directed runs it rests on
    elements: Elements | None = None  # if they were asked for
    runs: Array | None = None  # with `elements`, the array in each run, a row each
    exact: Array | None = None  # with `elements`, the array in float64
    errors: Errors | None = None  # in place of `elements`, where no run was kept

    @property
    def samples(self) -> int:
        """Return how many independent errors were seen."""
        return self.pairs * (1 if self.is_one_mode else max(1, self.moving))

    @property
    def margin(self) -> float:
        """Return how many times the measured noise another machine may differ by."""
        return max(_MARGIN_FOR_MANY, MARGIN_FOR_ONE / float(self.samples**0.25))

    @property
    def has_cancelled(self) -> bool:
        """Tell whether the two directions gave opposite moves, so that `centred` says nothing."""
        return self.centred <= self.lean * _CANCELLED

    def within(self, chosen: Array) -> "Noise":
        """Return the noise of some elements alone. It needs `elements`."""
        assert self.elements is not None
        part = Elements._make(array[..., chosen] for array in self.elements)
        exact = None if self.exact is None else self.exact[chosen]
        return replace(self._of(part), exact=exact)

    def with_jumps(self, chosen: Array) -> "Noise":
        """Return the noise in which the jumps of some elements count. It needs `elements`."""
        assert self.elements is not None
        jumps = np.where(chosen & self.elements.jumps, self.elements.farthest, 0)
        centred = np.maximum(self.elements.centred, jumps / 2)
        lean = np.maximum(self.elements.lean, jumps)
        return self._of(self.elements._replace(centred=centred, lean=lean))

    @np.errstate(all="ignore")
    def _of(self, elements: Elements) -> "Noise":
        found = _summary([elements], self.method, self.scale)
        return replace(found, unreached=self.unreached, pairs=self.pairs, elements=elements)


@np.errstate(all="ignore")
def measure(
    plain: Source,
    probed: Probed,
    scale: Scale,
    *,
    serial: Source | None = None,
    unreached: Iterable[Unreached] = (),
    by_element: bool = False,
) -> Noise:
    """Return the noise of an array, from its results under the probes.

    `serial` is a plain run on one thread, as the probes are. Unless `by_element` is asked for, the
    arrays are read in blocks, and memory stays flat.
    """
    runs = _runs(plain, probed, serial)
    method = _method(runs)
    if method is Method.NONE:
        return Noise(method=method, scale=scale, unreached=frozenset(Unreached))
    blocks = _blocks(runs)
    if not by_element:
        noise = _summary((_elements(block, scale) for block in blocks), method, scale)
    else:
        whole = _joined(runs, [*blocks])
        elements = _elements(whole, scale)
        noise = replace(
            _summary([elements], method, scale),
            elements=elements,
            runs=np.array([whole.plain, whole.baseline, *whole.all_others]),
            exact=whole.float64[0] if whole.float64 else None,
        )
    if scale.limits.is_narrow and not runs.random:
        unreached = [*unreached, Unreached.NARROW_TYPES]
    return replace(noise, unreached=frozenset(unreached), pairs=max(1, len(runs.down)))


@np.errstate(all="ignore")
def stays_within(limit: float, plain: Source, others: Iterable[Source]) -> bool:
    """Tell whether no run of a float array moves any element further. This is quick to find."""
    wide = arithmetic_dtype(plain.dtype)
    for first, *rest in zip(*(source.blocks() for source in (plain, *others)), strict=True):
        moves = np.array(rest, wide).reshape(-1, len(first)) - first.astype(wide)
        if not np.abs(moves).max(initial=0) <= limit:
            return False
    return True


_Part = TypeVar("_Part")


@dataclass(frozen=True)
class _Runs(Generic[_Part]):
    """This holds one array, or one block of it, from each run."""

    plain: _Part
    baseline: _Part  # rounded to nearest, and on one thread like the probes if any run was
    down: Sequence[_Part]
    up: Sequence[_Part]
    random: Sequence[_Part]
    nearest: Sequence[_Part]  # at other widths, and repeated
    samples: Sequence[_Part]
    float64: Sequence[_Part]
    has_one_direction: bool  # its run stands for both

    @property
    def groups(self) -> tuple[Sequence[_Part], ...]:
        return self.down, self.up, self.random, self.nearest, self.samples, self.float64

    @property
    def all_others(self) -> list[_Part]:
        return [part for group in self.groups for part in group]

    def with_parts(self, parts: Iterable[Array]) -> "_Runs[Array]":
        """Return the same runs with other parts, given as `plain`, `baseline` and `all_others`."""
        rest = iter(parts)
        plain, baseline = islice(rest, 2)
        down, up, random, nearest, samples, wide = ([*islice(rest, len(x))] for x in self.groups)
        return _Runs(
            plain, baseline, down, up, random, nearest, samples, wide, self.has_one_direction
        )


def _runs(plain: Source, probed: Probed, serial: Source | None) -> _Runs[Source]:
    def of(*probes: Probe) -> list[Source]:
        return [source for probe in probes for source in probed.get(probe, ())]

    # One direction alone overstates the noise, but that is better than no measurement.
    down = of(Probe.DOWN) or of(Probe.UP)
    up = of(Probe.UP) or down
    pairs = min(len(down), len(up))
    return _Runs(
        plain=plain,
        baseline=next(iter(of(Probe.PORTABLE)), serial or plain),
        down=down[:pairs],
        up=up[:pairs],
        random=of(Probe.RANDOM),
        nearest=of(Probe.PLAIN, Probe.REPEAT),
        samples=of(*SAMPLES),
        float64=of(Probe.FLOAT64, *PRECISIONS)[:1],
        has_one_direction=not (of(Probe.DOWN) and of(Probe.UP)),
    )


def _method(runs: _Runs[Source]) -> Method:
    if runs.float64:
        return Method.FLOAT64
    if not runs.down and len(runs.random) < 2:
        return Method.NONE
    return Method.SAMPLES if runs.samples else Method.PROBES


def _blocks(runs: _Runs[Source]) -> Iterator[_Runs[Array]]:
    sources = [runs.plain, runs.baseline, *runs.all_others]
    wide = np.result_type(np.float64, *(arithmetic_dtype(source.dtype) for source in sources))
    for blocks in zip(*(source.blocks() for source in sources), strict=True):
        yield runs.with_parts(block.astype(wide) for block in blocks)


def _joined(runs: _Runs[Source], blocks: list[_Runs[Array]]) -> _Runs[Array]:
    if not blocks:
        return runs.with_parts(repeat(np.zeros(0)))
    by_run = zip(*([x.plain, x.baseline, *x.all_others] for x in blocks), strict=True)
    return runs.with_parts(map(np.concatenate, by_run))


def _elements(block: _Runs[Array], scale: Scale) -> Elements:
    is_ordinary = np.abs(block.plain) < scale.limits.largest
    zeros = np.zeros(len(is_ordinary))

    def moves(runs: Sequence[Array], start: Array) -> list[Array]:
        return [np.where(is_ordinary, run - start, 0) for run in runs]

    def largest(signed: Sequence[Array]) -> Array:
        return np.asarray(np.abs([zeros, *signed]).max(axis=0))

    spread = largest(moves([block.baseline, *block.nearest], block.plain))
    downs, ups, random = (moves(x, block.baseline) for x in (block.down, block.up, block.random))
    # Noise moves an element in both runs of a pair. A far move in one alone is a flipped branch,
    # such as int(1 / 0.1) rounded down, and no other machine would take it.
    steady = np.maximum(spread, largest([np.abs(random).min(axis=0)] if random[1:] else []))
    jumps = zeros.astype(bool)
    means = []
    for down, up in zip(downs, ups, strict=True):
        jumped = _has_jumped([down, up], np.maximum(steady, np.fmin(abs(down), abs(up))), scale)
        # Both may also have flipped the same branch, and then they agree with each other.
        if not block.has_one_direction:
            jumped |= _has_jumped(
                [down, up], np.maximum(steady, abs(down - up)), scale, far_only=True
            )
        down[jumped] = up[jumped] = 0
        jumps |= jumped
        # Directed errors all lean one way and add up. Their mean leaves what nearest would lose.
        means.append(np.abs(down + up) / 2)
    if downs:
        steady = np.maximum(steady, np.fmin(abs(downs[0]), abs(ups[0])))
    for move in random:
        jumped = _has_jumped([move], steady, scale)
        move[jumped] = 0
        jumps |= jumped
    unbiased = [*random, *moves(block.float64, block.plain)]
    if means:
        unbiased.append(np.hypot.reduce(means, axis=0) / math.sqrt(len(means)))
    distances = np.sort(np.abs(moves([block.baseline, *block.all_others], block.plain)), axis=0)
    return Elements(
        sizes=np.where(is_ordinary, np.abs(block.plain), 0),
        centred=largest(unbiased),
        lean=largest([*downs, *ups, *unbiased]),
        spread=spread,
        farthest=distances[-1],
        second_farthest=distances[-2],
        jumps=jumps,
        directed=np.array([downs[0], ups[0]] if downs else [zeros, zeros]),
    )


def _has_jumped(
    moves: Sequence[Array], steady: Array, scale: Scale, *, far_only: bool = False
) -> Array:
    """Tell where one of `moves` is far, while the other runs moved by no more than `steady`."""
    eps, magnitude = scale.limits.eps, scale.magnitude
    far = np.abs(moves).max(axis=0)
    # A result near zero may be all noise, and has no half of its digits to lose.
    takes_half_the_digits = far > max(math.sqrt(eps) * magnitude, eps ** (2 / 3))
    is_alone = not far_only and steady <= scale.tol * magnitude
    dwarfs_the_rest = (far > eps**0.25 * magnitude) & (far > _ONE_SIDED * steady)
    return np.asarray(takes_half_the_digits & np.isfinite(far) & (is_alone | dwarfs_the_rest))


def _summary(blocks: Iterable[Elements], method: Method, scale: Scale) -> Noise:
    peaks = np.zeros(5)
    norms = np.zeros(2)
    products = np.zeros((2, 2))
    smallest = math.inf
    count = moving = jumping = shaky = 0
    for block in blocks:
        moved = np.maximum(block.lean, block.spread)
        is_normal = moved > scale.limits.tiny
        relative = moved[is_normal] / block.sizes[is_normal]
        residue = moved[MARGIN_BY_ELEMENT * moved > scale.tol * block.sizes]
        figures = (block.centred, block.lean, block.spread, relative, residue)
        peaks = np.maximum(peaks, [figure.max(initial=0) for figure in figures])
        norms = np.hypot(norms, [norm(block.centred), norm(block.lean)])
        # The mean and the lean of independent errors have nothing to do with each other.
        down, up = block.directed / (scale.magnitude or 1)
        rows = np.array([down + up, down - up])
        products += (rows @ rows.conj().T).real
        smallest = min(smallest, float(block.sizes[block.sizes > 0].min(initial=math.inf)))
        count += len(moved)
        moving += int(np.count_nonzero(moved))
        shaky += int(np.count_nonzero(moved > SHIFT / 2 * block.sizes))
        jumping += int(np.count_nonzero(block.jumps))
    centred, lean, spread, relative, residue = peaks.astype(float).tolist()
    rms, lean_rms = (norms / math.sqrt(count or 1)).tolist()
    return Noise(
        method=method,
        scale=scale,
        centred=centred,
        lean=lean,
        spread=spread,
        rms=rms,
        lean_rms=lean_rms,
        relative=relative,
        residue=residue,
        smallest=smallest,
        moving=moving,
        jumping=jumping,
        shaky=shaky / (count or 1),
        is_one_mode=_are_in_step(products),
    )


def _are_in_step(products: Array) -> bool:
    """Tell from the inner products of the sum and the difference of the two directed moves."""
    (of_sum, mixed), (_, of_difference) = products
    lesser = of_sum + of_difference - 2 * abs(mixed)
    greater = of_sum + of_difference + 2 * abs(mixed)
    # If one move dwarfs the other, the sum and the difference are both that one move.
    if lesser * _DWARFED**2 < greater:
        return False
    return bool(mixed**2 > _IN_STEP**2 * of_sum * of_difference)
