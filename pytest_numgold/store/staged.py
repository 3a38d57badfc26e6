"""What a process that ran a test has staged for the controller to commit."""

import pickle

from msgspec import Struct

from pytest_numgold.compare.rule import Rules
from pytest_numgold.environment.fields import Environment
from pytest_numgold.store.manifest import Entry
from pytest_numgold.values.keys import Key


class StagedCapture(Struct):
    """`entry` has no records yet. `digests` are empty where bits aren't expected to repeat."""

    name: str
    entry: Entry
    environment: Environment
    digests: dict[str, str]
    case: str | None = None
    ignore: tuple[Key, ...] = ()
    own_rules: bytes = b""  # the user's functions of `compare=` by path, pickled
    bare_types: tuple[str, ...] = ()  # of which only the numbers are stored
    wants_probes: bool = False
    # The same value by the rules of its golden's older format, where those make other arrays of it.
    former: "StagedCapture | None" = None

    @property
    def bits(self) -> str | None:
        return self.entry.bits(self.digests) if self.digests else None

    @property
    def rules(self) -> Rules:
        rules = self.entry.rules
        own = pickle.loads(self.own_rules) if self.own_rules else {}
        return rules._replace(up_to={**rules.up_to, **own})
