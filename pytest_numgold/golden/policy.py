"""What a run is asked to do, and what that makes of a stored golden. Imports no NumPy."""

from enum import Enum, auto
from typing import Literal, NamedTuple

from pytest_numgold.compare.rule import Defaults


class Action(Enum):
    CHECK = auto()
    ADD = auto()
    REGEN = auto()


class Standing(Enum):
    """How a value relates to its golden."""

    ABSENT = auto()  # there is no golden
    DAMAGED = auto()
    KNOWN = auto()  # the golden holds these bits, or they vary and are within tolerance
    CLOSE = auto()  # new bits within tolerance, in an environment that isn't recorded
    CHANGED = auto()  # other bits in a recorded environment, or beyond tolerance


class Update(Enum):
    FAIL = auto()
    KEEP = auto()
    ADD_RECORD = auto()  # keep the reference, and record this environment's bits
    REPLACE = auto()  # make the value the reference


def update_for(action: Action, standing: Standing) -> Update:
    """The whole update policy."""
    fail, keep, add, replace = Update.FAIL, Update.KEEP, Update.ADD_RECORD, Update.REPLACE
    # One column for each action: check, add, regen.
    table = {
        Standing.ABSENT: (fail, replace, replace),
        Standing.DAMAGED: (fail, fail, replace),
        Standing.KNOWN: (keep, add, add),
        Standing.CLOSE: (keep, add, replace),
        Standing.CHANGED: (fail, fail, replace),
    }
    return table[standing][action.value - 1]


class Policy(NamedTuple):
    """What the command line and the ini file ask for."""

    action: Action = Action.CHECK
    mode: Literal["auto", "bitwise", "tolerance"] = "auto"
    defaults: Defaults = Defaults()
    packages: tuple[str, ...] = ()
    calibrate: bool = False
    report: bool = False
    strict: bool = False

    def update(self, standing: Standing) -> Update:
        return update_for(self.action, standing)

    def replaces(self, standing: Standing) -> bool:
        return self.update(standing) is Update.REPLACE

    @property
    def records(self) -> bool:
        return self.update(Standing.KNOWN) is not Update.KEEP

    @property
    def stages(self) -> bool:
        return self.records or self.calibrate
