"""What a run is asked to do, and what that makes of a stored golden. Imports no NumPy."""

from enum import Enum, auto
from functools import cache
from typing import Literal, NamedTuple

from pytest_numgold.compare.rule import Defaults


class Action(Enum):
    CHECK = auto()
    ADD = auto()
    ACCEPT = auto()
    REGEN = auto()


class Standing(Enum):
    """How a value relates to its golden."""

    ABSENT = auto()  # there is no golden
    DAMAGED = auto()
    KNOWN = auto()  # the golden holds these bits, or they vary and are within tolerance
    CLOSE = auto()  # new bits within tolerance, in an environment that isn't recorded
    MOVED = auto()  # other bits within tolerance, in a recorded environment
    CHANGED = auto()  # beyond tolerance


class Update(Enum):
    FAIL = auto()
    KEEP = auto()
    ADD_RECORD = auto()  # keep the reference, and record this environment's bits
    RENEW_RECORD = auto()  # the same, for a change that may have moved other environments' too
    REPLACE = auto()  # make the value the reference


@cache
def update_for(action: Action, standing: Standing) -> Update:
    """The whole update policy."""
    fail, keep, add, renew, replace = Update
    # One column for each action: check, add, accept, regen.
    table = {
        Standing.ABSENT: (fail, replace, fail, replace),
        Standing.DAMAGED: (fail, fail, fail, replace),
        Standing.KNOWN: (keep, add, add, add),
        Standing.CLOSE: (keep, add, renew, replace),
        Standing.MOVED: (fail, fail, renew, replace),
        Standing.CHANGED: (fail, fail, fail, replace),
    }
    return table[standing][action.value - 1]


class Policy(NamedTuple):
    """What the command line and the ini file ask for."""

    action: Action = Action.CHECK
    mode: Literal["auto", "bitwise", "tolerance"] = "auto"
    defaults: Defaults = Defaults()
    packages: tuple[str, ...] = ()
    calibrate: bool = False  # every test that passes
    calibrate_new: bool = False  # what a recording adds or replaces
    report: bool = False
    strict: bool = False
    explain: bool = False

    def update(self, standing: Standing) -> Update:
        return update_for(self.action, standing)

    def replaces(self, standing: Standing) -> bool:
        return self.update(standing) is Update.REPLACE

    @property
    def records(self) -> bool:
        return self.update(Standing.KNOWN) is not Update.KEEP

    @property
    def accepts_bits(self) -> bool:
        return self.update(Standing.MOVED) is Update.RENEW_RECORD

    @property
    def probes(self) -> bool:
        return self.calibrate or (self.calibrate_new and self.replaces(Standing.ABSENT))

    @property
    def stages(self) -> bool:
        return self.records or self.calibrate
