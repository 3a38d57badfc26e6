"""The records of an entry: which environment computed which bits."""

from collections.abc import Mapping, Sequence

from pytest_numgold.environment.fields import Environment, environment_id
from pytest_numgold.environment.matching import is_upgrade, matches, width_of
from pytest_numgold.golden.policy import Policy, Standing
from pytest_numgold.store.manifest import Entry, Record
from pytest_numgold.store.staged import StagedCapture

# Room for a CI matrix of library versions on one kind of machine; older records make way.
MOST_VERSIONS = 4

# By id. It lacks those whose file is missing.
Environments = Mapping[str, Environment]


def knows_bits(stored: Entry, runs: Sequence[StagedCapture], known: Environments) -> bool:
    """Whether the runs bring nothing new but their environments."""
    first = runs[0]
    if (stored.structure, stored.trace) != (first.entry.structure, first.entry.trace):
        return False
    if any(has_moved(stored, run, known) for run in runs):
        return False
    return first.entry.reference_bits == stored.reference_bits or holds_bits(stored, first)


def holds_bits(entry: Entry, run: StagedCapture) -> bool:
    """Whether any environment has recorded the bits of this run."""
    return (bits := run.bits) is not None and any(bits == x.bits for x in entry.records)


def has_moved(entry: Entry, run: StagedCapture, known: Environments) -> bool:
    """Whether the entry has recorded other bits for the environment of this run."""
    own = own_bits(entry, run, known)
    return bool(run.bits and own and run.bits not in own)


def may_calibrate(policy: Policy, entry: Entry | None, run: StagedCapture) -> bool:
    """Whether the recording may want probes of this run. It knows for certain only at its end."""
    if policy.calibrate or not policy.probes:
        return policy.calibrate
    if entry is None or (run.case and run.case not in entry.cases):
        return True
    is_known = holds_bits(entry, run) and entry.structure.keys() == run.entry.structure.keys()
    return policy.replaces(Standing.CHANGED) and not is_known


def own_bits(entry: Entry, run: StagedCapture, known: Environments) -> list[str]:
    """What the entry has recorded for the environment of this run."""
    return [x.bits for x in _own(entry.records, run, known) if x.bits and not x.outdated]


def _own(records: Sequence[Record], run: StagedCapture, known: Environments) -> list[Record]:
    return [
        x
        for x in records
        if x.case == run.case
        and x.environment in known
        and matches(known[x.environment], run.environment)
    ]


def outdate(entry: Entry, case: str | None) -> None:
    for record in entry.records:
        record.outdated |= record.case == case and record.bits is not None


def with_records(
    entry: Entry, runs: Sequence[StagedCapture], known: dict[str, Environment]
) -> list[Record]:
    """The entry's records, and one for each run whose environment they lack.

    New environments join `known`.
    """
    records = list(entry.records)
    added: list[Record] = []
    for run in runs:
        own = _own(added + records, run, known)
        if any((x.bits and not x.outdated) or not run.bits for x in own):
            continue
        new = _record(entry, run)
        versions = [
            x
            for x in records
            if x.case == run.case
            and x.environment in known
            and is_upgrade(known[x.environment], run.environment)
        ]
        superseded = own + versions[MOST_VERSIONS - 1 :]
        records = [x for x in records if x not in superseded and x.name != new.name]
        added = [*(x for x in added if x not in superseded), new]
        known[new.environment] = run.environment
    return added + records


def _record(entry: Entry, run: StagedCapture) -> Record:
    cuda = run.environment.get("cuda.version")
    return Record(
        case=run.case,
        width=width_of(run.environment),
        device=str(run.environment["device"]),
        cuda=str(cuda) if cuda else None,
        environment=environment_id(run.environment),
        reference=entry.reference,
        bits=run.bits,
        parts=entry.parts(run.digests) if run.digests else "",
    )
