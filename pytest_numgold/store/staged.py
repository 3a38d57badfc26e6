"""What a process that ran a test has staged for the controller to commit."""

from msgspec import Struct

from pytest_numgold.environment.record import Environment
from pytest_numgold.store.manifest import Entry


class Observation(Struct):
    """`entry` has no records yet. `digests` are empty where bits aren't expected to repeat."""

    name: str
    entry: Entry
    environment: Environment
    digests: dict[str, str]
    # The same value by the rules of its golden's older format, where those make other arrays of it.
    former: "Observation | None" = None

    @property
    def bits(self) -> str | None:
        return self.entry.bits(self.digests) if self.digests else None
