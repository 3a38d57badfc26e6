"""These functions choose the inputs to try. The same calls always give the same ones."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count, cycle, islice, pairwise, zip_longest
from typing import NamedTuple, TypeVar

import numpy as np

from pytest_numgold.inputs.domain import ORDERS, Domain
from pytest_numgold.inputs.slots import Change, Changes, Slot, Slots, role_of
from pytest_numgold.moved import Variety
from pytest_numgold.values.dtypes import Array, float_format

_Item = TypeVar("_Item")

_FAR = 100
_MOST_GROWTH = 4  # of an integer, which may be a size
_BESIDE = 1e-3  # a constant's neighbours lie this share of it away
_MOST_CONSTANTS = 12
_MOST_DRAWN = 12  # slots of one call at once
_MOST_SEEDS = 2  # whose neighbours are tried, so that each gets most of the recipes
_DRAWN_DIGITS = 4  # which are enough to be rounded in any type, and still easy to read
_LARGEST_WHOLE = 2**15  # the fourth power of a larger integer overflows


class Variation(NamedTuple):
    """This is one sample with other numbers in some of its slots."""

    sample: int
    changes: Changes
    varieties: Mapping[str, Variety] = {}  # by the path of each slot that was varied on purpose
    is_near: bool = True
    is_only_unsorted: bool = False  # it is near if the old version doesn't rely on the order


class Hints(NamedTuple):
    """This is what the source of the two versions suggests."""

    constants: Sequence[float] = ()  # the most telling first
    words: Collection[str] = ()


# This is the way in which one slot varies.
_Step = tuple[int, str, Variety, Change]
# This gives changes of a slot, from the least and the largest number that the tests use there.
_Recipe = Callable[[Slot, float, float], Iterator[tuple[Variety, Change]]]


class Planner:
    """This makes variations of the samples of one function, the most promising first."""

    def __init__(self, samples: Mapping[int, Slots], domain: Domain, hints: Hints) -> None:
        self._samples = samples
        self._domain = domain
        self._constants = hints.constants[:_MOST_CONSTANTS]
        self._generator = np.random.default_rng(0)
        self._seen: set[object] = set()
        targets = [(x, path) for x, slots in samples.items() for path in slots]
        targets = [x for x in targets if self._may_vary(*x)]
        # Each argument gets its turn before any gets a second, and the unnamed attributes wait.
        roles: dict[str, list[tuple[int, str]]] = {}
        for target in targets:
            roles.setdefault(role_of(target[1]), []).append(target)
        named = {x: y for x, y in roles.items() if _last_name(x) in hints.words}
        others = [y for x, y in roles.items() if x not in named]
        self._targets = list(_in_turn([*named.values(), _in_turn(others)]))

    def first(self, most: int) -> list[Variation]:
        """Return up to so many variations, of each kind in turn."""
        if not self._targets:
            return []
        singles = (
            self._each(self._forms, self._targets),
            self._each(self._by_constants, self._targets),
            self._each(self._far, self._targets),
            islice(self._draws(), 2 * most),
        )
        streams: list[Iterator[list[_Step]]] = [([step] for step in steps) for steps in singles]
        streams.insert(1, self._all_integers())
        streams.append(self._several() for _ in range(most))
        return self._new((self._variation(steps) for steps in _in_turn(streams)), most)

    def around(self, seeds: Sequence[Variation], most: int) -> list[Variation]:
        """Return variations that keep what some others have changed, and change one more slot."""

        def extended(seed: Variation) -> Iterator[Variation]:
            kept = [(seed.sample, x, seed.varieties[x], y) for x, y in seed.changes.items()]
            targets = [target for target in self._targets if target[0] == seed.sample]
            recipes = self._far, self._forms, self._by_constants
            draws = (self._draw(*target) for target in islice(cycle(targets), most))
            steps = _in_turn([*(self._each(recipe, targets) for recipe in recipes), draws])
            return (self._variation([*kept, step]) for step in steps)

        return self._new(_in_turn(map(extended, seeds[:_MOST_SEEDS])), most)

    def _new(self, variations: Iterable[Variation], most: int) -> list[Variation]:
        found: list[Variation] = []
        for variation in variations:
            changes = sorted(variation.changes.items())
            key = (
                variation.sample,
                *((x, y.numbers.dtype, y.numbers.tobytes(), y.is_strided) for x, y in changes),
            )
            if changes and hash(key) not in self._seen:
                self._seen.add(hash(key))
                found.append(variation)
                if len(found) >= most:
                    break
        return found

    def _may_vary(self, sample: int, path: str) -> bool:
        """Tell a number from a flag, and from the length of another argument."""
        slots = self._samples[sample]
        slot, limits = slots[path], self._domain.range_of(path)
        if not slot.is_integer or slot.numbers.ndim:
            return bool(np.isfinite(slot.numbers).any())
        is_flag = set(limits) <= {0, 1}
        return not is_flag and not all(
            _is_length(own[path], own) for own in self._samples.values() if path in own
        )

    def _variation(self, steps: Sequence[_Step]) -> Variation:
        sample = steps[0][0] if steps else next(iter(self._samples))
        slots = self._samples[sample]
        changes, varieties = {}, {}
        for _, path, variety, change in steps:
            fitted = change._replace(numbers=_fitted(change.numbers, slots[path]))
            if _is_other(fitted, slots[path]):
                changes[path], varieties[path] = fitted, variety
        departures = self._domain.departures(slots, changes)
        kinds = set(varieties.values())
        is_near = not departures and not kinds & {Variety.CONSTANT, Variety.FAR}
        is_unsorted = kinds == {Variety.SHUFFLED} and bool(departures) and departures <= ORDERS
        return Variation(sample, changes, varieties, is_near, is_unsorted)

    def _each(self, recipe: _Recipe, targets: Sequence[tuple[int, str]]) -> Iterator[_Step]:
        """Yield the first result of a recipe for each slot, then the second, and so on."""

        def steps(sample: int, path: str) -> Iterator[_Step]:
            limits = self._domain.range_of(path)
            for variety, change in recipe(self._samples[sample][path], *limits):
                yield sample, path, variety, change

        # A few samples of each argument get all of a recipe before the others get any of it.
        width = 2 * len({role_of(path) for _, path in targets})
        for start in range(0, len(targets), width):
            yield from _in_turn([steps(*x) for x in targets[start : start + width]])

    def _forms(self, slot: Slot, low: float, high: float) -> Iterator[tuple[Variety, Change]]:
        numbers = slot.numbers
        if slot.has_layout:
            yield Variety.LAYOUT, Change(numbers, is_strided=True)
        if not slot.is_integer and numbers.size > 1:
            yield Variety.NAN, Change(_with_element(numbers, numbers.size // 2, math.nan))
        if (whole := _as_integers(slot, low, high)) is not None:
            yield Variety.INTEGERS, Change(whole)
        if numbers.size > 2:
            shuffled = self._generator.permutation(numbers.ravel()).reshape(numbers.shape)
            yield Variety.SHUFFLED, Change(shuffled)
        if not slot.is_integer and numbers.size > 1:
            yield Variety.NAN, Change(_with_element(numbers, 0, math.nan))

    def _all_integers(self) -> Iterator[list[_Step]]:
        """Yield each sample with integers for all its arguments, since one float hides the rest."""
        for sample, slots in self._samples.items():
            steps: list[_Step] = []
            for path in (path for own, path in self._targets if own == sample):
                limits = self._domain.range_of(path)
                whole = _as_integers(slots[path], *limits)
                if whole is not None and limits[0] <= whole.min() and whole.max() <= limits[1]:
                    steps.append((sample, path, Variety.INTEGERS, Change(whole)))
            yield steps

    def _by_constants(
        self, slot: Slot, low: float, high: float
    ) -> Iterator[tuple[Variety, Change]]:
        """Try what lies between two constants, then each of them, and what lies beside it."""

        def at(number: float, variety: Variety) -> tuple[Variety, Change]:
            # The nearest element takes it, so that a sorted array stays sorted.
            place = int(np.nan_to_num(np.abs(slot.numbers - number), nan=np.inf).argmin())
            return variety, Change(_with_element(slot.numbers, place, number))

        constants = self._constants
        for first, second in islice(pairwise(constants), 1):
            yield at(_short((first + second) / 2, 12), Variety.DRAWN)
        for constant in constants:
            yield at(constant, Variety.CONSTANT)
            step = (
                1 if slot.is_integer else _BESIDE * (abs(constant) or _BESIDE * (high - low or 1))
            )
            for beside in (constant + step, constant - step):
                yield at(_short(beside, 12), Variety.DRAWN)

    def _far(self, slot: Slot, low: float, high: float) -> Iterator[tuple[Variety, Change]]:
        numbers = slot.numbers.astype(float)
        others = [-numbers, numbers * _FAR, numbers * 0, numbers / _FAR, numbers * 0 + 1]
        if numbers.size > 1:
            middle = numbers.size // 2
            others += [_with_element(numbers, middle, x) for x in (0, -numbers.flat[middle])]
        for other in (*others, numbers * 2, numbers / 2):
            yield Variety.FAR, Change(other + 0.0)  # which has no negative zero

    def _draws(self) -> Iterator[_Step]:
        ranges = ((x, self._domain.range_of(x[1])) for x in self._targets)
        targets = [x for x, limits in ranges if limits[0] < limits[1]]
        for turn in count() if targets else ():
            yield self._draw(*targets[turn % len(targets)])

    def _draw(self, sample: int, path: str) -> _Step:
        """Draw numbers within the range. Most ways keep the order, the zeros or the symmetry."""
        low, high = self._domain.range_of(path)
        numbers = self._samples[sample][path].numbers.astype(float)
        finite = numbers[np.isfinite(numbers)]
        way = self._generator.integers(4) if finite.size > 1 and np.ptp(finite) else 0
        if way == 0:
            other = self._between(low, high, numbers.shape)
        elif way == 1:
            start, end = np.sort(self._between(low, high, (2,)))
            other = start + (numbers - finite.min()) / np.ptp(finite) * (end - start)
        elif way == 2:
            other = numbers * self._generator.uniform(0.5, 1)
        else:
            ranks = np.unique(numbers, return_inverse=True)[1].reshape(numbers.shape)
            other = np.sort(self._between(low, high, (int(ranks.max()) + 1,)))[ranks]
        other = np.clip(rounded(other, _DRAWN_DIGITS + _shared_digits(low, high)), low, high)
        return sample, path, Variety.DRAWN, Change(np.where(np.isfinite(numbers), other, numbers))

    def _between(self, low: float, high: float, shape: tuple[int, ...]) -> Array:
        shares = self._generator.random(shape)
        if 0 < low * _FAR < high and self._generator.integers(4):
            return np.asarray(low ** (1 - shares) * high**shares)
        return np.asarray(low * (1 - shares) + high * shares)

    def _several(self) -> list[_Step]:
        """Return draws for all the arguments of a sample, or any two changes of it."""
        sample, _ = self._targets[self._generator.integers(len(self._targets))]
        if self._generator.integers(2):
            return [self._any_step(sample), self._any_step(sample)]
        paths = [path for own, path in self._targets if own == sample]
        return [self._draw(sample, path) for path in paths[:_MOST_DRAWN]]

    def _any_step(self, sample: int) -> _Step:
        paths = [path for own, path in self._targets if own == sample]
        path = paths[self._generator.integers(len(paths))]
        limits = self._domain.range_of(path)
        recipe = (self._forms, self._by_constants, self._far, None)[self._generator.integers(4)]
        choices = list(recipe(self._samples[sample][path], *limits)) if recipe else []
        if not choices:
            return self._draw(sample, path)
        return sample, path, *choices[self._generator.integers(len(choices))]


def simplifications(slots: Slots, variation: Variation) -> Iterator[Changes]:
    """Yield simpler inputs: with fewer changes, with shorter arrays, and with fewer digits."""
    changes = dict(variation.changes)
    if len(varied := changes.keys() & variation.varieties.keys()) > 1:
        for path in sorted(varied):
            yield {x: y for x, y in changes.items() if x != path}
    present = {path: changes.get(path, Change(slot.numbers)) for path, slot in slots.items()}
    for length in sorted({n for x in present.values() for n in x.numbers.shape if n > 2})[::-1]:
        kept = (length + 1) // 2
        for part in (slice(kept), slice(-kept, None), slice(None, None, 2)):
            yield changes | {
                path: x._replace(
                    numbers=x.numbers[
                        tuple(part if n == length else slice(None) for n in x.numbers.shape)
                    ]
                )
                for path, x in present.items()
                if length in x.numbers.shape
            }
    for digits in (1, 2, 3):
        shorter = {}
        for path, (numbers, is_strided) in present.items():
            other = _fitted(rounded(numbers, digits), slots[path])
            is_long = path in changes or not np.array_equal(rounded(numbers, 6), numbers)
            if numbers.dtype.kind == "f" and is_long and not np.array_equal(other, numbers, True):
                shorter[path] = Change(other, is_strided)
        if shorter:
            yield changes | shorter


def nudged(slots: Slots, changes: Changes, seed: int, *, all_numbers: bool) -> Changes:
    """Move each float of an input by one step, as the rounding of its caller might.

    This probe reaches any library. Round numbers stay, unless it is to move `all_numbers`.
    """
    found = dict(changes)
    for path, slot in slots.items():
        change = changes.get(path, Change(slot.numbers))
        numbers, limits = change.numbers, float_format(slot.dtype)
        if limits is None or numbers.dtype.kind != "f":
            continue
        mantissas, exponents = np.frexp(numbers)
        # Equal numbers stay equal, so a symmetric matrix stays symmetric.
        values, places = np.unique(np.abs(numbers), return_inverse=True)
        signs = np.random.default_rng(seed // 2).choice([-1, 1], len(values)) * (-1) ** seed
        steps = np.ldexp(limits.eps / 2, exponents) * signs[places].reshape(numbers.shape)
        with np.errstate(invalid="ignore"):
            moves = np.isfinite(numbers) & (all_numbers | (mantissas * 2**12 % 1 != 0))
            other = np.where(moves, numbers + np.sign(numbers) * steps, numbers)
        found[path] = change._replace(numbers=other)
    return found


@np.errstate(all="ignore")
def rounded(numbers: Array, digits: int) -> Array:
    """Round each number to so many significant digits."""
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.abs(numbers, dtype=float))))
    whole = np.round(numbers * scale)
    other = np.where(scale >= 1, whole / scale, whole * np.round(1 / scale))
    return np.where(np.isfinite(other), other, numbers)


def _short(number: float, digits: int) -> float:
    return float(rounded(np.array(number), digits))


def _shared_digits(low: float, high: float) -> int:
    """Return how many leading digits all the numbers of a range have in common."""
    return max(0, int(math.log10(max(abs(low), abs(high)) / (high - low)))) if low < high else 0


def _with_element(numbers: Array, place: int, number: float) -> Array:
    other = numbers.astype(float)
    other.flat[place] = number
    return other


def _as_integers(slot: Slot, low: float, high: float) -> Array | None:
    """Return whole numbers for floats, which lie within the range if it has any."""
    if slot.is_integer or not slot.takes_integers:
        return None
    whole = np.round(slot.numbers)
    if math.ceil(low) <= high:
        whole = np.clip(whole, float(math.ceil(low)), float(math.floor(high)))
    is_safe = np.abs(whole).max() <= _LARGEST_WHOLE or (not whole.ndim and abs(whole) < 2**53)
    return np.array(whole, np.int64) if is_safe else None


@np.errstate(all="ignore")
def _fitted(numbers: Array, slot: Slot) -> Array:
    """Return numbers that a slot can hold. An integer grows by a small factor at most."""
    numbers = np.asarray(numbers)
    if not slot.is_integer:
        return numbers
    if numbers.dtype.kind == "i":
        return numbers
    limits = np.iinfo(slot.dtype)
    most = min(_MOST_GROWTH * max(1.0, float(np.abs(slot.numbers).max())), 2.0**62)
    return np.array(
        np.clip(np.round(numbers), max(-most, limits.min), min(most, limits.max)), np.int64
    )


def _is_other(change: Change, slot: Slot) -> bool:
    if change.is_strided or change.numbers.dtype != slot.numbers.dtype:
        return True
    return not np.array_equal(change.numbers, slot.numbers, equal_nan=True)


def _is_length(slot: Slot, slots: Slots) -> bool:
    return not slot.numbers.ndim and any(
        slot.numbers.item() in x.numbers.shape for x in slots.values()
    )


def _last_name(path: str) -> str:
    return str(re.findall(r"[^\W\d]\w*", path)[-1])


def _in_turn(streams: Iterable[Iterable[_Item]]) -> Iterator[_Item]:
    return (item for items in zip_longest(*streams) for item in items if item is not None)
