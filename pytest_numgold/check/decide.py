"""This module decides how a value's bits relate to its golden, and what follows from that.

The test and the commit of a recording both decide here. It reads no array, and imports no NumPy.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pytest_numgold.environment.fields import Environment
from pytest_numgold.environment.matching import matches

if TYPE_CHECKING:
    from pytest_numgold.store.manifest import Entry, Record


class Decision(Enum):
    """A decision says how the bits of a value relate to the records of its golden."""

    ABSENT = auto()  # there is no golden
    DAMAGED = auto()
    SAME = auto()  # this environment has recorded these bits
    MOVED = auto()  # it has recorded others
    KNOWN = auto()  # they are the reference's, or another environment has recorded them
    NEW = auto()
    VARYING = auto()  # they aren't expected to repeat


class Action(Enum):
    """An action is what the command line asks a run to do with its goldens."""

    CHECK = auto()
    ADD = auto()
    ACCEPT = auto()
    REGEN = auto()


class Update(Enum):
    """An update is what becomes of one golden."""

    FAIL = auto()
    KEEP = auto()
    ADD_RECORD = auto()  # keep the reference, and record an environment that has no record
    RENEW_RECORD = auto()  # record it in any case, and mark the other records as outdated
    REPLACE = auto()  # make the value the reference


class Value(Protocol):
    """A value is a capture, in memory or staged, of which only the bits are asked."""

    @property
    def quick_bits(self) -> str | None:
        """Return its bits, or None where they vary. An unusual NaN may hide a match."""

    def has_bits(self, wanted: Collection[str | None]) -> bool: ...


class Records(NamedTuple):
    """These are the records of one case of an entry, as one environment sees them."""

    entry: Entry
    usable: list[tuple[Record, Environment]]  # made for its present reference
    own: list[Record]  # those of them that hold bits of this environment
    varies: bool  # a recording has found that its bits don't repeat here

    @property
    def is_outdated(self) -> bool:
        return bool(self.own) and all(record.outdated for record in self.own)


def records_for(
    entry: Entry,
    case: str | None,
    environment: Environment,
    look_up: Callable[[str], Environment | None],
) -> Records:
    """Sort the records of one case into those that can be used, and those made here."""
    reference = entry.reference
    usable = [
        (record, other)
        for record in entry.records
        if record.case == case and record.reference == reference
        if (other := look_up(record.environment)) is not None
    ]
    here = [record for record, other in usable if matches(other, environment)]
    own = [record for record in here if record.bits]
    return Records(entry, usable, own, not own and any(record.varies for record in here))


def decide(value: Value, records: Records) -> Decision:
    """Return how the bits of a value relate to the records."""
    if (bits := value.quick_bits) is None:
        return Decision.VARYING
    if records.own and value.has_bits([record.bits for record in records.own]):
        return Decision.SAME
    if records.own and not records.is_outdated:
        return Decision.MOVED
    if bits == records.entry.reference_bits or any(bits == x.bits for x, _ in records.usable):
        return Decision.KNOWN
    return Decision.NEW


def update_for(action: Action, decision: Decision) -> Update:
    """Return what becomes of a golden whose test passed. Only REPLACE may pass its tolerance."""
    fail, keep, add, renew, replace = Update
    # One column for each action: check, add, accept, regen.
    table = {
        Decision.ABSENT: (fail, replace, fail, replace),
        Decision.DAMAGED: (fail, fail, fail, replace),
        Decision.SAME: (keep, add, add, add),
        Decision.MOVED: (keep, add, renew, replace),
        Decision.KNOWN: (keep, add, add, add),
        Decision.NEW: (keep, add, renew, replace),
        Decision.VARYING: (keep, add, add, add),
    }
    return table[decision][action.value - 1]
