"""A staged capture carries a value from the process that asserted it to the controller."""

import pickle
from collections.abc import Collection, Sequence

from msgspec import Struct

from pytest_numgold.compare.differences import Difference
from pytest_numgold.compare.findings import Line
from pytest_numgold.compare.rule import Rules
from pytest_numgold.environment.fields import Environment
from pytest_numgold.store.manifest import Entry
from pytest_numgold.values.keys import Key

# With the first, so many runs give a usable measure of a variation.
MOST_REPEATS = 4


class StagedCapture(Struct, kw_only=True):
    """This is a value whose arrays lie in a staging folder, to be committed or compared."""

    name: str
    entry: Entry  # without records
    environment: Environment
    digests: dict[str, str]  # empty where bits aren't expected to repeat
    # By digest, the numbers of its small arrays, which cost less to send along than to read again.
    at_hand: dict[str, bytes] = {}
    case: str | None = None
    ignore: tuple[Key, ...] = ()
    remarks: Sequence[str] = ()  # on what of the value isn't checked
    own_rules: bytes = b""  # pickled, where they hold functions or arrays
    wants_probes: bool = False
    repeats: int = 0  # how many more runs should show whether its bits repeat
    must_repeat: bool = False  # as in deterministic mode, so that no variation is accepted
    has_variation: bool = False  # it has no digests, since a recording has found that they vary
    line: Line | None = None  # of the assertion
    # Where it replaces a golden that an earlier format read otherwise: what moved by that reading.
    conversion: list[Difference] | None = None

    @property
    def bits(self) -> str | None:
        return self.entry.bits(self.digests) if self.digests else None

    quick_bits = bits

    def has_bits(self, wanted: Collection[str | None]) -> bool:
        return self.bits in wanted

    @property
    def rules(self) -> Rules:
        rules: Rules = pickle.loads(self.own_rules) if self.own_rules else self.entry.rules
        return rules
