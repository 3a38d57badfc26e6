"""The history of a test is its runs on both versions. It tells a move from mere variation."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np

from pytest_numgold.capture import names
from pytest_numgold.capture.listings import is_literal
from pytest_numgold.capture.parts import incidental_parts, unpaired
from pytest_numgold.capture.value import Masks, Value, ValueId
from pytest_numgold.moved import Example, Judgement
from pytest_numgold.noise.gaps import are_near, example_of, format_of
from pytest_numgold.noise.variation import Variation, measure_variation
from pytest_numgold.rerun.protocol import Status
from pytest_numgold.rerun.runs import Run
from pytest_numgold.values.dtypes import Array

# Two random draws may be equal by chance if they hold no more numbers, of no more characters.
_FEW_NUMBERS = 8
_FEW_CHARACTERS = 6
# Where fewer of an array's elements repeat, they may be random draws that agree by chance.
_LEAST_STEADY_SHARE = 0.01


class Kind(Enum):
    """This says how a value differs between the versions."""

    MOVED = auto()  # in a part that repeats on both, or by more than a part varies
    VARIES = auto()  # in no such part
    STOPPED_REPEATING = auto()  # the same, but on the base it does, as after the loss of a seed
    ONE_SIDED = auto()  # only one of them computes it
    ECHO = auto()  # it is an earlier value's move again, as in a variable that holds a result


@dataclass(frozen=True, eq=False)
class Move:
    """This is a value that doesn't simply have the same bits in both versions."""

    id: ValueId
    kind: Kind
    old: Run
    new: Run
    left_out: frozenset[str] = frozenset()  # its parts that say nothing about the code
    varies_here: bool = False  # some part of it varies from run to run in the working tree
    varies_at_base: bool = False
    judgement: Judgement | None = None
    masks: Masks = field(default_factory=dict)  # the elements that vary, in its other parts
    # These are the parts that vary only slightly. Those that moved by no more are left out.
    variations: Mapping[str, Variation] = field(default_factory=dict)
    is_random: bool = False  # some part varies by too much to be compared

    @property
    def is_unsteady(self) -> bool:
        return self.varies_here or self.varies_at_base

    def value_in(self, run: Run) -> Value | None:
        """Return the value in any run, without the parts that are left out."""
        value = run.values.get(self.id.name)
        if value is None or self._is_broken(run):
            return None
        return value.without(self.left_out, self.masks)

    def _is_broken(self, run: Run) -> bool:
        """Tell whether a mix has raised an error that neither version does."""
        name = self.id.name
        if name == names.OUTCOME:
            return outcome_of(run) not in self.outcomes
        has_numbers = [_has_numbers(name, x) for x in (self.old, self.new, run)]
        return has_numbers == [True, True, False] and run.status is not Status.PASSED

    @property
    def outcomes(self) -> tuple[str | None, str | None]:
        return outcome_of(self.old), outcome_of(self.new)

    @property
    def compared(self) -> object:
        """Return a key that is equal for two moves if they compare the same elements."""
        masked = frozenset((path, int(mask.sum())) for path, mask in self.masks.items())
        spreads = frozenset((path, x.rms) for path, x in self.variations.items())
        return self.id, self.kind, self.left_out, masked, spreads

    @cached_property
    def digests(self) -> frozenset[tuple[str | None, str | None]]:
        """Return the old and the new digest of each part that has moved in a watched value."""
        old, new = self.value_in(self.old), self.value_in(self.new)
        if not (old and new and old.load):
            return frozenset()
        return frozenset((old.digests.get(x), new.digests.get(x)) for x in old.differing_parts(new))

    @property
    def twin_key(self) -> object:
        """Return a key that only the same value under another name shares."""
        old, new = self.value_in(self.old), self.value_in(self.new)
        if not (old and new and old.load):
            return self.id
        return self.id.test, *old.digests.items(), None, *new.digests.items()

    def example(self, *, has_arrays: bool = True) -> Example | None:
        """Return an element that has moved, before any probe has run.

        Until both versions have run again to keep their arrays, only single numbers are known.
        """
        old, new = self.value_in(self.old), self.value_in(self.new)
        assert old and new
        if self.id.name == names.OUTCOME:
            return Example("", None, *map(str, self.outcomes))
        differing = old.differing_parts(new)
        path = min(differing)
        if not (has_arrays or all(is_literal(x.digests.get(path, "")) for x in (old, new))):
            return None
        old, new = (x.without(x.digests.keys() - {path}) for x in (old, new))
        return example_of(old.arrays(old), new.arrays(old), path)

    def is_same_in(self, first: Run, second: Run) -> bool | None:
        """Tell whether two runs agree on the value, or return None if either lacks it."""
        one, other = self.value_in(first), self.value_in(second)
        if one is None or other is None:
            return None
        differing = one.differing_parts(other)
        return all(_is_covered(x, self.variations.get(x), one, other) for x in differing)

    @property
    def could_be_variation(self) -> bool:
        """Tell whether it is known to vary, or has moved no more than a rare race might do."""
        old, new = self.value_in(self.old), self.value_in(self.new)
        if not (old and new and self.kind is Kind.MOVED):
            return False
        if self.variations or old.may_vary or new.may_vary:
            return True
        pairs = ((old.array(x, old), new.array(x, old)) for x in old.differing_parts(new))
        return all((found := measure_variation(x)) and found.is_by_order for x in pairs)


@dataclass
class History:
    """These are the runs of one test that differed at the first look."""

    test: int
    session: Run
    first_look: Run  # at the base
    news: list[Run] = field(default_factory=list)
    olds: list[Run] = field(default_factory=list)
    # A review can do without the session's own run, where no rerun computes what that did.
    trusts_session: bool = True
    reruns_both: bool = True  # if not, the session's run stands for the working tree's

    @property
    def has_repeated(self) -> bool:
        """Tell whether the first reruns gave what the session and the first look did."""
        pairs = ((self.session, self.news[0]), (self.first_look, self.olds[0]))
        return all(first.has_bits_of(again) for first, again in pairs)

    @property
    def has_varied(self) -> bool:
        """Tell whether any value differed between two runs of one version."""
        if any(_unsteady_parts(x, [self.session, *self.news]) for x in self.session.values):
            return True
        sides = (self.news, [self.first_look, *self.olds])
        return any(_unsteady_parts(name, runs) for runs in sides for name in runs[0].values)

    @property
    def needs_other_process(self) -> bool:
        """Tell whether the reruns stop early, or agree on what the session didn't give."""
        if any(run.has_stopped(self.session) for run in self.news):
            return True
        if len({run.status for run in self.olds}) > 1:
            return True
        has_varied = False
        for name, value in self.session.values.items():
            if names.is_global(name):  # any test of the session may have changed it
                continue
            varying = _unsteady_parts(name, self.news)
            unlike_session = _unsteady_parts(name, [self.session, self.news[0]]) - varying
            if value.load:
                # What has the base's bits in the order of the session has been compared. And what
                # follows a value that varies may have repeated by chance.
                unlike_session &= _unsteady_parts(name, [self.session, self.first_look])
                has_varied |= bool(varying or _unsteady_parts(name, self.olds))
            if unlike_session and not has_varied:
                return True
        return False

    def moves(self) -> Iterator[Move]:
        """Yield each value that doesn't have the same bits in all the runs."""
        moves = list(self._moves_of_values())
        yield from moves
        # A test that needs new code says nothing of the old, and a moved value explains a failure.
        was, has_moved = outcome_of(self.olds[0]), any(x.kind is Kind.MOVED for x in moves)
        is_telling = was == names.PASSED or (was == names.FAILED and not has_moved)
        if is_telling and (outcome := self._move(ValueId(self.test, names.OUTCOME))):
            yield outcome

    def _moves_of_values(self) -> Iterator[Move]:
        old, new = self.olds[0], self.news[0]
        shifted = unpaired(
            _own_parts(new), _own_parts(old), has_failed=new.status is not old.status
        )
        for name in {**self.session.values, **new.values, **old.values}:
            if name == names.OUTCOME or (name not in shifted and self._is_the_same_in_all(name)):
                continue
            value_id = ValueId(self.test, name)
            is_in_new = name in new.values or name in self.session.values
            # Numbers where there were none are new, but their loss is a move.
            is_in_old = any(_has_numbers(name, run) for run in self.olds)
            if name in shifted or not (is_in_new and is_in_old):
                if is_in_old or _has_numbers(name, new) or _has_numbers(name, self.session):
                    yield Move(value_id, Kind.ONE_SIDED, old, new)
            elif move := self._move(value_id):
                yield move

    def _is_the_same_in_all(self, name: str) -> bool:
        """Tell a value that needs no closer look, as most of a test's do."""
        runs = (self.session, self.first_look, *self.news, *self.olds)
        first, *others = (run.values.get(name) for run in runs)
        if not (first and first.digests):
            return False
        return all(other and other.digests == first.digests for other in others)

    def _move(self, value_id: ValueId) -> Move | None:
        name, news = value_id.name, self.news
        if self.trusts_session and name in self.session.values:
            news = [*news, self.session]
        here, at_base = _unsteady_parts(name, news), _unsteady_parts(name, self._olds_for(name))
        old, new = self.olds[0], self.news[0]
        variations = self._variations(name, here | at_base)
        random = (here | at_base) - variations.keys()
        masks = self._varying_elements(name, random)
        left_out = random - masks.keys()
        for path, variation in variations.items():
            if _is_covered(path, variation, old.values[name], new.values[name]):
                left_out.add(path)
        parts = _watched_parts(name, new), _watched_parts(name, old)
        left_out |= incidental_parts(*parts, is_attribute=names.is_global(name))
        move = Move(value_id, Kind.MOVED, old, new, frozenset(left_out), bool(here), bool(at_base))
        move = replace(move, masks=masks, variations=variations, is_random=bool(random))
        if move.is_same_in(new, old) is False:
            return move
        if here and name != names.OUTCOME and self._has_stopped_repeating(name):
            return replace(move, kind=Kind.STOPPED_REPEATING)
        return replace(move, kind=Kind.VARIES) if move.is_unsteady else None

    def _variations(self, name: str, paths: Iterable[str]) -> dict[str, Variation]:
        """Measure those of the parts that vary so little that they can still be compared."""
        like = self.olds[0].values.get(name)
        if like is None or name == names.OUTCOME:
            return {}

        def measured(path: str, news: Sequence[Run]) -> Variation | None:
            def arrays(runs: Sequence[Run]) -> Iterator[Array | None]:
                return (run.values.get(name, Value({})).array(path, like) for run in runs)

            return measure_variation(arrays(self._olds_for(name)), arrays(news))

        own = self.session.values.get(name)
        # Of a review's values, the session keeps only digests.
        news = [*self.news, self.session] if own and own.asserted else self.news
        may_vary = self._may_vary(name)
        in_reruns = _unsteady_parts(name, self.olds) | _unsteady_parts(name, self.news)
        variations = {}
        for path in paths:
            found = measured(path, news)
            if not (found and (may_vary or found.may_be_rounding)):
                continue
            if not (may_vary or path in in_reruns):
                # Only the session differs, which may be due to its process. The reruns must agree.
                found = measured(path, self.news)
            assert found is not None
            variations[path] = found
        return variations

    def _may_vary(self, name: str) -> bool:
        return any(x.values.get(name, Value({})).may_vary for x in (self.session, self.olds[0]))

    def _olds_for(self, name: str) -> list[Run]:
        """Return the base's runs. The first look may have other bits for its kind of process."""
        counts = self._may_vary(name) and name in self.first_look.values
        return [*self.olds, self.first_look] if counts else self.olds

    def _varying_elements(self, name: str, paths: Iterable[str]) -> Masks:
        """Return the elements that vary, of the watched arrays in which the others repeat."""
        masks = {}
        for path in paths if name != names.OUTCOME else ():
            sides = [[_watched_floats(name, path, x) for x in y] for y in (self.news, self.olds)]
            shapes = {None if array is None else array.shape for side in sides for array in side}
            if None in shapes or len(shapes) > 1:
                continue
            mask = np.zeros(shapes.pop() or (), bool)
            for first, *others in sides:
                for other in others:
                    mask |= (first != other) & ((first == first) | (other == other))
            if mask.any() and 1 - mask.mean() >= _LEAST_STEADY_SHARE:
                masks[path] = mask
        return masks

    def _has_stopped_repeating(self, name: str) -> bool:
        """Tell whether a part that is steady on the base now varies by more than rounding."""
        paths = _unsteady_parts(name, self.news)
        paths -= _unsteady_parts(name, [*self.olds, self.first_look])
        old = self.olds[0].values.get(name)
        if not (paths and old):
            return False
        arrays = {path: array for path, array in old.arrays(old).items() if path in paths}
        if _may_repeat_by_chance(arrays.values()):
            return False
        news = (run.values.get(name) for run in self.news)
        return not all(new and are_near(arrays, new.arrays(old)) for new in news)


def _is_covered(path: str, variation: Variation | None, first: Value, second: Value) -> bool:
    """Tell whether a part differs between two values by no more than it varies."""
    if variation is None:
        return False
    one, other = first.array(path, first), second.array(path, first)
    return one is not None and other is not None and variation.covers(one, other)


def _may_repeat_by_chance(arrays: Iterable[Array]) -> bool:
    # A few integers may be a clock's, which the base has read twice within one tick.
    telling = [x for x in arrays if x.dtype.kind in "fc" or x.size > _FEW_NUMBERS]
    numbers = [x for array in telling for x in array.ravel()[: _FEW_NUMBERS + 1].tolist()]
    return len(numbers) <= _FEW_NUMBERS and all(len(repr(x)) <= _FEW_CHARACTERS for x in numbers)


def echoes(
    moves: Iterable[Move], causes: Callable[[Move], object] = lambda move: None
) -> set[Move]:
    """Return the moves whose arrays have moved earlier in their test, and for the same causes."""
    seen: dict[object, set[object]] = {}
    found = set()
    for move in moves:
        earlier = seen.setdefault((move.id.test, causes(move)), set())
        if move.digests and move.digests <= earlier:
            found.add(move)
        earlier |= move.digests
    return found


def outcome_of(run: Run) -> str | None:
    value = run.values.get(names.OUTCOME)
    return value.digests[""] if value and value.load else None


def _own_parts(run: Run) -> dict[str, Mapping[str, str]]:
    return {name: value.digests for name, value in run.values.items() if not value.is_shared}


def _has_numbers(name: str, run: Run) -> bool:
    value = run.values.get(name)
    return value is not None and bool(value.digests)


def _watched_floats(name: str, path: str, run: Run) -> Any:
    value = run.values.get(name)
    if not (value and value.load and path in value.digests):
        return None
    array = value.load(value.digests[path])
    return array if array.size > 1 and format_of(array) else None


def _watched_parts(name: str, run: Run) -> dict[str, str]:
    """Return the digests of a watched call. Every part of a golden counts, also a new one."""
    value = run.values.get(name)
    return dict(value.digests) if value and value.load else {}


def _unsteady_parts(name: str, runs: Sequence[Run]) -> set[str]:
    """Return the parts of a value that differ between runs of one version, or that some lack."""
    first, *others = (run.values.get(name, Value({})) for run in runs)
    return set[str]().union(*(first.differing_parts(other) for other in others))
