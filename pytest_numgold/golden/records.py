"""The records of an entry: which environment computed which bits."""

from collections.abc import Mapping, Sequence

from pytest_numgold.environment.matching import is_upgrade, matches, width_of
from pytest_numgold.environment.record import Environment, environment_id
from pytest_numgold.store.manifest import Entry, Record
from pytest_numgold.store.staged import Observation

# Room for a CI matrix of library versions on one kind of machine; older records make way.
MOST_VERSIONS = 4

Environments = Mapping[str, Environment]


def knows_bits(stored: Entry, runs: Sequence[Observation], known: Environments) -> bool:
    """Whether the runs bring nothing new but their environments."""
    first = runs[0]
    if (stored.structure, stored.trace) != (first.entry.structure, first.entry.trace):
        return False
    for run in runs:
        own = own_bits(stored, run, known)
        if run.digests and own and run.digests not in own:
            return False
    return first.entry.reference_digests == stored.reference_digests or any(
        first.digests and first.digests == record.digests for record in stored.records
    )


def own_bits(entry: Entry, run: Observation, known: Environments) -> list[dict[str, str]]:
    """What the entry has recorded for the environment of this run."""
    return [
        record.digests
        for record in entry.records
        if record.digests and matches(known[record.environment], run.environment)
    ]


def with_records(
    records: Sequence[Record], runs: Sequence[Observation], known: dict[str, Environment]
) -> list[Record]:
    """`records`, and one for each run whose environment they lack. New ones join `known`."""
    records = list(records)
    for run in runs:
        own = [x for x in records if matches(known[x.environment], run.environment)]
        if any(record.digests or not run.digests for record in own):
            continue
        versions = [x for x in records if is_upgrade(known[x.environment], run.environment)]
        superseded = own + versions[: max(0, len(versions) + 1 - MOST_VERSIONS)]
        records = [record for record in records if record not in superseded]
        identifier = environment_id(run.environment)
        known[identifier] = run.environment
        cuda = run.environment.get("cuda.version")
        width, device = width_of(run.environment), str(run.environment["device"])
        records.append(Record(width, device, str(cuda) if cuda else None, identifier, run.digests))
    return records
