"""Plans what one entry becomes, given what is stored and what a run staged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_numgold.calibration import spread
from pytest_numgold.calibration.probed import ProbeRun, VariationCause
from pytest_numgold.calibration.tf32 import calibrate_tf32
from pytest_numgold.calibration.tolerances import calibrate
from pytest_numgold.calibration.variation import settle_variation
from pytest_numgold.check.context import Settings
from pytest_numgold.check.decide import Decision, Records, Update, decide, records_for, update_for
from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.tolerance import loosest
from pytest_numgold.environment.fields import Environment, environment_id
from pytest_numgold.environment.matching import is_upgrade, matches, usual_width, width_of
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.noise import tolerance
from pytest_numgold.noise.probes import Probe
from pytest_numgold.record import guards
from pytest_numgold.report.refusals import left_out_text
from pytest_numgold.results import Note
from pytest_numgold.store.arrays import Reader
from pytest_numgold.store.files import Files, Overlay
from pytest_numgold.store.folder import Folder, Golden
from pytest_numgold.store.manifest import Entry, Record, StoredArray
from pytest_numgold.store.staged import StagedCapture

# This leaves room for a CI matrix of library versions on one kind of machine. Older records make
# way.
MOST_VERSIONS = 4


_UNCHANGED = (Decision.SAME, Decision.KNOWN)


@dataclass(frozen=True, kw_only=True)
class CaseRuns:
    """Holds all that one assertion staged in one case of a test, at each width and probe."""

    runs: list[StagedCapture]  # of each width that reached it, the reference's first
    probes: Sequence[ProbeRun] = ()
    cause: VariationCause = field(default_factory=VariationCause)
    width_count: int = 1
    # The widths that were asked for but deselected; None where only a pasted id or --lf named any.
    left_out: Sequence[int] | None = ()
    is_first: bool = True  # no case comes before it, selected or not

    @property
    def case(self) -> str | None:
        return self.runs[0].case

    @property
    def repeats(self) -> list[StagedCapture]:
        return [run.capture for run in self.probes if run.probe is Probe.REPEAT]

    @property
    def has_all_widths(self) -> bool:
        return self.width_count > 1 and not self.left_out


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A plan is the new form of one entry, with what the summary should say about it."""

    entry: Entry
    old: Entry | None  # without its damage
    update: Update
    notes: list[Note]
    is_repaired: bool
    some_widths: bool


class Planner:
    """Plans the entries of one manifest. It writes nothing."""

    def __init__(self, stored: Folder, staging: Files, path: str, settings: Settings) -> None:
        self.stored = stored
        self.path = path
        self.settings = settings
        self.known: dict[str, Environment] = {}  # by id, without those whose file is missing
        self.damaged: set[str] = set()
        self._folder = Folder(Overlay(stored.files.root, staging), self.known)

    def golden(self, entry: Entry, case: str | None = None) -> Golden:
        """Open an entry, whose arrays are read from staging if this run computed them."""
        return Golden(entry, self._folder, self.path, case)

    def plan(self, whole: Entry | None, cases: list[CaseRuns], *, is_own: bool = True) -> Plan:
        """Plan one entry from its stored form, if any, and from the cases that ran.

        Raises GoldenError if the entry can't be recorded.
        """
        on_variation = [self._settle_variation(case) for case in cases]
        reference = self._reference_case(whole, cases)
        # A later case may ignore parts that the others still check.
        stored = whole.without(reference.runs[0].ignore) if whole and reference else whole
        old = self._undamaged(stored, cases[0].runs[0]) if stored else None
        lost = {x.environment for x in old.records} - self.known.keys() if old else set()
        if old is None:
            reference = cases[0]
            decision = Decision.DAMAGED if stored else Decision.ABSENT
        elif reference:
            decision = self._decide_reference(old, reference)
        else:
            decision = Decision.SAME
        update = update_for(self.settings.action, decision)
        if update is Update.FAIL:
            raise GoldenError(f"the golden {cases[0].runs[0].name!r} was deleted during this run")
        notes = []
        if old and update is not Update.REPLACE:
            entry = self._kept(old, reference)
        else:
            assert reference is not None
            if stored and is_own:
                self._refuse_partial(stored, reference)
            if old and is_own and old.layout is None:
                first = reference.runs[0]
                guards.refuse_lost_numbers(first, self.golden(first.entry), self.golden(old))
            entry = _replaced(old, reference.runs[0].entry)
            notes += [Note(text, is_warning=True) for text in reference.runs[0].remarks]
        if entry.layout is not None:
            guards.require_same_inputs(entry, [run for case in cases for run in case.runs])
        else:
            if reference:
                notes += self._record_reference(entry, reference, update)
            for case in cases:
                if reference is None or case.case != reference.case:
                    notes += self._record_later(entry, old, case, has_reference=bool(reference))
        if _varying_records(entry) - _varying_records(old):
            notes += filter(None, on_variation)
        restored = self.damaged & {x.digest for x in entry.arrays} or lost & self.known.keys()
        return Plan(
            entry=entry,
            old=old,
            update=update,
            notes=notes,
            is_repaired=old != stored or bool(restored),
            some_widths=self._some_widths(entry, reference),
        )

    def _staged(self, run: StagedCapture) -> Golden:
        return self.golden(run.entry)._replace(at_hand=run.at_hand)

    def _settle_variation(self, case: CaseRuns) -> Note | None:
        """Mark the runs of a case whose last bits vary, and refuse any other variation."""
        case.runs[:], note = settle_variation(case.runs, case.repeats, case.cause, self._staged)
        return note

    def _varying_repeats(self, case: CaseRuns) -> list[tuple[StagedCapture, Golden]]:
        has_variation = any(run.has_variation for run in case.runs)
        return [(run, self._staged(run)) for run in case.repeats if has_variation]

    def _calibrate(self, golden: Golden, case: CaseRuns) -> Iterator[Note]:
        yield from calibrate(golden, case.runs, case.probes, self.settings.defaults)
        calibrate_tf32(golden, case.runs[0], case.probes, self.settings.defaults)

    def _reference_case(self, stored: Entry | None, cases: list[CaseRuns]) -> CaseRuns | None:
        """Return the case that gives the reference, or None if that didn't run."""
        if not (stored and stored.cases) or (self.settings.regenerates and cases[0].is_first):
            return cases[0]
        return next((case for case in cases if case.case == stored.first_case), None)

    def _undamaged(self, stored: Entry, first: StagedCapture) -> Entry | None:
        """Return the entry without its damage, or None if this run can't make up for that."""
        entry = stored.copy()
        fresh = {x.path: x for x in first.entry.arrays}
        forgiven = (DamagedGoldenError,) if self.settings.repairs else ()
        is_whole = True
        for index, array in enumerate(stored.arrays):
            try:
                Reader(self.stored.files, self.path, array).verify()
            except forgiven:
                self.damaged.add(array.digest)
                if array.path in fresh and fresh[array.path].digest == array.digest:
                    entry.arrays[index] = fresh[array.path].measured_as(array)
                else:
                    is_whole = False
        reference = entry.reference
        entry.records = [record for record in entry.records if record.reference == reference]
        for record in entry.records:
            with suppress(*forgiven):
                if environment := self.stored.environment(record.environment):
                    self.known[record.environment] = environment
        return entry if is_whole else None

    def _records(self, entry: Entry, run: StagedCapture) -> Records:
        return records_for(entry.without(run.ignore), run.case, run.environment, self.known.get)

    def _decide(self, entry: Entry, run: StagedCapture) -> Decision:
        return decide(run, self._records(entry, run))

    def _decide_case(self, entry: Entry, runs: list[StagedCapture]) -> Decision:
        """Decide a case by its first width, unless another shows a change."""
        decisions = [self._decide(entry, run) for run in runs]
        if Decision.MOVED in decisions:
            return Decision.MOVED
        # At another width, an environment without a record may hide a change too.
        return Decision.NEW if self.settings.accepts and Decision.NEW in decisions else decisions[0]

    def _decide_reference(self, old: Entry, case: CaseRuns) -> Decision:
        """Decide the case that gives the reference. A value of another form counts as new."""
        fresh = case.runs[0].entry
        runs = case.runs
        if fresh.layout is not None or old.layout is not None:
            are_same = (old.layout, old.reference_bits) == (fresh.layout, fresh.reference_bits)
            return Decision.SAME if are_same else Decision.NEW
        fresh_arrays = {array.path: array for array in fresh.arrays}
        # The same bits may be stored in another way, and another case may have come first.
        if self.settings.regenerates and (
            runs[0].conversion is not None
            or fresh.structure.keys() != old.structure.keys()
            or any(x.exact > fresh_arrays[x.path].exact for x in old.arrays)
            or any(bool(x.sketch_of) != bool(fresh_arrays[x.path].sketch_of) for x in old.arrays)
            or old.first_case not in (None, case.case)
        ):
            return Decision.NEW
        decision = self._decide_case(old, runs)
        if decision is Decision.VARYING:
            records = self._records(old, runs[0])
            had_bits = records.own and not records.is_outdated
            return decision if self._tolerates(old, case) and not had_bits else Decision.NEW
        has_same_form = (old.structure, old.trace) == (runs[0].entry.structure, runs[0].entry.trace)
        return decision if has_same_form else Decision.NEW

    def _tolerates(self, old: Entry, case: CaseRuns) -> bool:
        """Tell whether the old reference can stay for a value that varies.

        Bits that never repeat would otherwise be replaced at every recording.
        """
        entry = old.copy()
        first = case.runs[0]
        if self.settings.calibrate:
            _forget_tolerances(entry, tolerance.SOURCE)
        if self._measures_spread(case):
            _forget_tolerances(entry, spread.SOURCE)
        golden = self.golden(entry)
        moved = [
            found
            for run, staged in [(first, self._staged(first)), *self._varying_repeats(case)]
            for found in guards.distance(run, staged, golden, self.settings.defaults)
        ]
        return all(each.tolerated and not each.is_blind for each in moved)

    def _measures_spread(self, case: CaseRuns) -> bool:
        return self.settings.regenerates and case.has_all_widths

    def _some_widths(self, entry: Entry, reference: CaseRuns | None) -> bool:
        """Tell whether the entry's tolerance has seen only some of its test's widths."""
        if reference and len(reference.runs) < reference.width_count:
            return True
        return entry.some_widths and not (reference and self._measures_spread(reference))

    def _kept(self, old: Entry, reference: CaseRuns | None) -> Entry:
        """Return a copy of an entry whose reference stays, with the rules that its test now has."""
        entry = old.copy()
        if reference and self.settings.regenerates:
            first = reference.runs[0]
            # An older format let fill values and masks scale the tolerance.
            with_outliers = {(x.path, x.digest): x for x in first.entry.arrays if x.has_outliers}
            entry.arrays = [
                x if x.has_outliers else replace(with_outliers.get((x.path, x.digest), x))
                for x in entry.arrays
            ]
            entry.ask(first.rules)
        return entry

    def _refuse_partial(self, stored: Entry, reference: CaseRuns) -> None:
        """Refuse a new value unless the run covered all widths of its test.

        The width that was left out may be the one that shows the new value to be a bug.
        """
        left_out = reference.left_out
        if left_out is None:
            recorded = (self.known.get(record.environment, {}) for record in stored.records)
            ran = {usual_width(run.environment) for run in reference.runs}
            left_out = sorted(filter(None, set(map(usual_width, recorded)) - ran))
        if left_out:
            raise GoldenError(left_out_text(reference.runs[0].name, left_out))

    def _record_reference(self, entry: Entry, case: CaseRuns, update: Update) -> Iterator[Note]:
        """Settle the entry's tolerances, and add the records of the runs that keep to them."""
        golden = self.golden(entry)
        runs = case.runs
        settings = self.settings
        if case.case:
            entry.cases[case.case] = entry.dtypes
        again = self._measures_spread(case) and _forget_tolerances(entry, spread.SOURCE)
        if settings.calibrate or (case.probes and update is Update.REPLACE):
            yield from self._calibrate(golden, case)
        unvetted = self._unvetted(entry, runs, again=again)
        if settings.regenerates or update is Update.REPLACE:
            yield from guards.cover_spread(golden, unvetted, settings)
            yield from guards.scale_notes(runs[0], golden, settings.defaults)
        else:
            unproven, notes = guards.hold_to_reference(golden, unvetted, settings)
            runs = [run for run in runs if run not in unproven]
            yield from notes
        guards.require_repeats_within(golden, self._varying_repeats(case), settings.defaults)
        if update is Update.RENEW_RECORD:
            _outdate(entry, case.case)
        if update is not Update.KEEP:
            add_records(entry, runs, self.known)

    def _record_later(
        self, entry: Entry, old: Entry | None, case: CaseRuns, *, has_reference: bool
    ) -> list[Note]:
        """Add the records of a later case, once it agrees with the first."""
        name = case.case or ""
        runs = case.runs
        notes = list[Note]()
        settings = self.settings
        decision = self._decide_case(entry, runs)
        update = update_for(settings.action, decision)
        moved = decision is Decision.MOVED
        if update is Update.REPLACE and moved:
            entry.records = [record for record in entry.records if record.case != name]
        if settings.calibrate or (case.probes and (moved or name not in entry.cases)):
            own = runs[0].entry.copy()
            measured = self._calibrate(self.golden(own), case)
            notes += [note._replace(text=f"for {name}, {note.text}") for note in measured]
            _set_case_tolerances(entry, name, own, lambda array: array.tolerance)
        elif old and name not in entry.cases and self._decide(old, runs[0]) in _UNCHANGED:
            _set_case_tolerances(entry, name, old, lambda array: array.case_tolerances.get(name))
        golden = self.golden(entry.without(runs[0].ignore), name)
        unvetted = self._unvetted(entry, runs, again=False)
        guards.require_agreement(golden, unvetted, settings, has_reference=has_reference)
        unproven, more = guards.hold_to_reference(golden, unvetted, settings)
        guards.require_repeats_within(golden, self._varying_repeats(case), settings.defaults)
        if update is Update.RENEW_RECORD:
            _outdate(entry, name)
        if update is not Update.KEEP:
            entry.cases[name] = runs[0].entry.dtypes
            add_records(entry, [run for run in runs if run not in unproven], self.known)
        return notes + more

    def _unvetted(
        self, entry: Entry, runs: list[StagedCapture], *, again: bool
    ) -> guards.UnvettedRuns:
        """Return the runs whose bits no record holds yet, or all of them `again`."""
        decided = ((run, self._decide(entry, run)) for run in runs)
        return [
            (run, self.golden(run.entry), decision)
            for run, decision in decided
            if again or decision is not Decision.SAME
        ]


def add_records(entry: Entry, runs: Sequence[StagedCapture], known: dict[str, Environment]) -> None:
    """Add a record for each run whose environment has none in force.

    New environments join `known`.
    """
    added = 0
    for run in runs:
        rest = entry.without(run.ignore)
        here = run.environment
        usable = records_for(rest, run.case, here, known.get).usable
        own = [record for record, other in usable if matches(other, here)]
        if any(_stands_for(record, run) for record in own):
            continue
        new = _record(entry, run)
        older = entry.records[added:]
        older_names = {record.name for record in older}
        versions = [x for x, other in usable if x.name in older_names and is_upgrade(other, here)]
        superseded = {record.name for record in (new, *own, *versions[MOST_VERSIONS - 1 :])}
        newer = [record for record in entry.records[:added] if record.name not in superseded]
        entry.records = [*newer, new, *(x for x in older if x.name not in superseded)]
        added = len(newer) + 1
        known[new.environment] = here


def _stands_for(record: Record, run: StagedCapture) -> bool:
    """Tell whether a record of a run's environment needs no successor."""
    if run.has_variation:
        return record.varies
    return not run.bits or bool(record.bits and not record.outdated)


def _varying_records(entry: Entry | None) -> set[str]:
    return {record.name for record in entry.records if record.varies} if entry else set()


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
        varies=run.has_variation,
        parts=entry.parts(run.digests) if run.digests else "",
    )


def _outdate(entry: Entry, case: str | None) -> None:
    """Mark the bits of a case's records as no longer in force."""
    for record in entry.records_of(case):
        record.outdated = record.bits is not None


def _replaced(old: Entry | None, fresh: Entry) -> Entry:
    """Return the fresh entry, with the old measurements of the arrays that didn't change."""
    entry = fresh.copy()
    if old:
        same = {(x.path, x.dtype, x.digest): x for x in old.arrays}
        entry.accepted = old.accepted
        entry.arrays = [
            x.measured_as(same.get((x.path, x.dtype, x.digest), x)) for x in entry.arrays
        ]
    return entry


def _set_case_tolerances(
    entry: Entry, case: str, source: Entry, measured: Callable[[StoredArray], Allowance | None]
) -> None:
    """Store a case's tolerances, as `measured` reads them from `source`.

    The distance between two cases holds the noise of both.
    """
    noises = {array.path: measured(array) for array in source.arrays}
    for array in entry.arrays:
        array.case_tolerances.pop(case, None)
        if own := noises.get(array.path):
            array.case_tolerances[case] = loosest(own, array.tolerance or own)


def _forget_tolerances(entry: Entry, source: str) -> bool:
    """Drop the tolerances from one source, and tell whether there were any."""
    measured = [x for x in entry.arrays if x.tolerance and x.tolerance.source == source]
    for array in measured:
        array.tolerance = None
    return bool(measured)
