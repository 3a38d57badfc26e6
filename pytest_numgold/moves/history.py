"""The history of a test is its runs on both versions. It tells a move from mere variation."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from pytest_numgold.capture.parts import new_attributes, unpaired
from pytest_numgold.capture.value import Value, ValueId
from pytest_numgold.moved import Judgement
from pytest_numgold.noise.gaps import are_near
from pytest_numgold.rerun.runs import Run
from pytest_numgold.values.dtypes import Array

# Two random draws may be equal by chance if they hold no more numbers, of no more characters.
_FEW_NUMBERS = 8
_FEW_CHARACTERS = 6


class Kind(Enum):
    """This says how a value differs between the versions."""

    MOVED = auto()  # in a part that repeats on both
    VARIES = auto()  # in no part that repeats
    STOPPED_REPEATING = auto()  # the same, but on the base it does, as after the loss of a seed
    ONE_SIDED = auto()  # only one of them computes it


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

    @property
    def is_unsteady(self) -> bool:
        return self.varies_here or self.varies_at_base

    def value_in(self, run: Run) -> Value | None:
        """Return the value in any run, without the parts that are left out."""
        value = run.values.get(self.id.name)
        return value and value.without(self.left_out)

    def is_same_in(self, first: Run, second: Run) -> bool | None:
        """Tell whether two runs agree on the value, or return None if either lacks it."""
        one, other = self.value_in(first), self.value_in(second)
        if one is None or other is None:
            return None
        return not one.differing_parts(other)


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

    @property
    def has_repeated(self) -> bool:
        """Tell whether the first reruns gave what the session and the first look did."""
        pairs = ((self.session, self.news[0]), (self.first_look, self.olds[0]))
        return all(first.signature == again.signature for first, again in pairs)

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
        for name in self.session.values:
            unlike_session = _unsteady_parts(name, [self.session, self.news[0]])
            if unlike_session - _unsteady_parts(name, self.news):
                return True
        return False

    def moves(self) -> Iterator[Move]:
        """Yield each value that doesn't have the same bits in all the runs."""
        old, new = self.olds[0], self.news[0]
        shifted = unpaired(
            _own_names(new), _own_names(old), has_failed=new.status is not old.status
        )
        for name in {**self.session.values, **new.values, **old.values}:
            value_id = ValueId(self.test, name)
            is_in_new = name in new.values or name in self.session.values
            is_in_old = any(name in run.values for run in self.olds)
            if name in shifted or not (is_in_new and is_in_old):
                yield Move(value_id, Kind.ONE_SIDED, old, new)
            elif move := self._move(value_id):
                yield move

    def _move(self, value_id: ValueId) -> Move | None:
        name, news = value_id.name, self.news
        if self.trusts_session and name in self.session.values:
            news = [*news, self.session]
        here, at_base = _unsteady_parts(name, news), _unsteady_parts(name, self.olds)
        old, new = self.olds[0], self.news[0]
        left_out = (
            here | at_base | new_attributes(_watched_parts(name, new), _watched_parts(name, old))
        )
        move = Move(value_id, Kind.MOVED, old, new, frozenset(left_out), bool(here), bool(at_base))
        if move.is_same_in(new, old) is False:
            return move
        if here and self._has_stopped_repeating(name):
            return replace(move, kind=Kind.STOPPED_REPEATING)
        return replace(move, kind=Kind.VARIES) if move.is_unsteady else None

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


def _may_repeat_by_chance(arrays: Iterable[Array]) -> bool:
    # A few integers may be a clock's, which the base has read twice within one tick.
    telling = [x for x in arrays if x.dtype.kind in "fc" or x.size > _FEW_NUMBERS]
    numbers = [x for array in telling for x in array.ravel()[: _FEW_NUMBERS + 1].tolist()]
    return len(numbers) <= _FEW_NUMBERS and all(len(repr(x)) <= _FEW_CHARACTERS for x in numbers)


def _own_names(run: Run) -> list[str]:
    return [name for name, value in run.values.items() if not value.is_shared]


def _watched_parts(name: str, run: Run) -> dict[str, str]:
    """Return the digests of a watched call. Every part of a golden counts, also a new one."""
    value = run.values.get(name)
    return dict(value.digests) if value and value.load else {}


def _unsteady_parts(name: str, runs: Sequence[Run]) -> set[str]:
    """Return the parts of a value that differ between runs of one version, or that some lack."""
    first, *others = (run.values.get(name, Value({})) for run in runs)
    return set[str]().union(*(first.differing_parts(other) for other in others))
