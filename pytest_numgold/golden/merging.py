"""What one entry becomes, given what is stored and what a run staged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from pytest_numgold.calibration import noise, spread
from pytest_numgold.calibration.probes import Probe, ProbeRun
from pytest_numgold.calibration.tolerances import Calibration
from pytest_numgold.compare.records import Allowance, Note
from pytest_numgold.compare.tolerance import loosest
from pytest_numgold.environment.fields import Environment
from pytest_numgold.environment.matching import usual_width
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.golden import records, vetting
from pytest_numgold.golden.policy import Policy, Standing, Update
from pytest_numgold.store.arrays import Reader
from pytest_numgold.store.folder import Folder, Golden
from pytest_numgold.store.manifest import Entry, StoredArray
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.store.writer import Writer


class Staged(NamedTuple):
    """One assertion of one case."""

    runs: list[StagedCapture]  # of each width that reached it, the reference's first
    probes: Sequence[ProbeRun]
    width_count: int
    # The widths that were asked for but deselected; None where only a pasted id or --lf named any.
    left_out: Sequence[int] | None
    is_first: bool  # no case comes before it, selected or not

    @property
    def case(self) -> str | None:
        return self.runs[0].case

    @property
    def has_all_widths(self) -> bool:
        return self.width_count > 1 and not self.left_out

    def as_recorded(self) -> "Staged":
        runs = [run.former or run for run in self.runs]
        return self._replace(runs=runs, probes=[(x, run.former or run) for x, run in self.probes])


class Merged(NamedTuple):
    entry: Entry
    old: Entry | None  # without its damage
    notes: list[Note]
    is_replaced: bool
    is_repaired: bool
    some_widths: bool


class Merger:
    """For the entries of one manifest."""

    def __init__(self, writer: Writer, path: str, policy: Policy) -> None:
        self.stored, self.path, self.policy = writer.folder, path, policy
        self.accepts_changes = policy.replaces(Standing.CHANGED)
        self.known: dict[str, Environment] = {}
        self.damaged: set[str] = set()
        self._folder = Folder(writer.staged_or_stored, self.known)

    def version(self, entry: Entry, case: str | None = None) -> Golden:
        """Each array is read from where it is: staged if this run computed it, else in place."""
        return Golden(entry, self._folder, self.path, case)

    def merge(self, stored: Entry | None, cases: list[Staged], *, is_own: bool) -> Merged:
        for case in cases:
            repeats = [run for probe, run in case.probes if probe is Probe.REPEAT]
            spread.refuse_unrepeatable([*case.runs, *repeats])
        first = cases[0].runs[0]
        whole, stored = stored, stored and stored.without(first.ignore)
        sound = self._sound_part(stored, first.former or first) if stored else None
        lost = {x.environment for x in sound.records} - self.known.keys() if sound else set()
        lead = self._lead(sound, cases)
        update = self.policy.update(self._standing(stored, sound, lead))
        notes = [] if whole is stored else [Note("deleted the parts that are now ignored")]
        if sound and update is not Update.REPLACE:
            cases, lead = [x.as_recorded() for x in cases], lead and lead.as_recorded()
            entry = self._kept(sound, lead)
        else:
            assert lead is not None
            if stored and is_own:
                self._refuse_partial(stored, lead)
            entry = self._replaced(sound, lead.runs[0].entry)
            notes += vetting.bare_type_notes(lead.runs[0])
        if entry.layout is not None:
            vetting.require_same_inputs(entry, [run for case in cases for run in case.runs])
        else:
            notes += self._lead_with(entry, lead, update) if lead else ()
            for case in (x for x in cases if not lead or x.case != lead.case):
                notes += self._join(entry, sound, case, has_lead=lead is not None)
        restored = self.damaged & {x.digest for x in entry.arrays} or lost & self.known.keys()
        is_repaired, is_replaced = sound != stored or bool(restored), update is Update.REPLACE
        return Merged(entry, sound, notes, is_replaced, is_repaired, self._some_widths(entry, lead))

    def _sound_part(self, stored: Entry, first: StagedCapture) -> Entry | None:
        """The entry without its damage, or None if this run can't make up for that."""
        entry, fresh = stored.copy(), {x.path: x for x in first.entry.arrays}
        forgiven = (DamagedGoldenError,) if self.policy.replaces(Standing.DAMAGED) else ()
        whole = True
        for index, array in enumerate(stored.arrays):
            try:
                Reader(self.stored.files, self.path, array).verify()
            except forgiven:
                self.damaged.add(array.digest)
                if array.path in fresh and fresh[array.path].digest == array.digest:
                    entry.arrays[index] = fresh[array.path].measured_as(array)
                else:
                    whole = False
        reference = entry.reference
        entry.records = [record for record in entry.records if record.reference == reference]
        for record in entry.records:
            with suppress(*forgiven):
                if environment := self.stored.environment(record.environment):
                    self.known[record.environment] = environment
        return entry if whole else None

    def _lead(self, sound: Entry | None, cases: list[Staged]) -> Staged | None:
        """The case that gives the reference; None if it didn't run."""
        if not (sound and sound.cases) or (self.accepts_changes and cases[0].is_first):
            return cases[0]
        return next((case for case in cases if case.case == sound.first_case), None)

    def _standing(self, stored: Entry | None, sound: Entry | None, lead: Staged | None) -> Standing:
        """Where that makes a difference, the test's own checks have told close from changed."""
        if sound is None:
            return Standing.DAMAGED if stored else Standing.ABSENT
        if lead is None:
            return Standing.KNOWN
        fresh, runs = lead.runs[0].entry, lead.as_recorded().runs
        first = runs[0]
        if first.entry.layout is not None or sound.layout is not None:
            known = (sound.layout, sound.reference_bits) == (fresh.layout, fresh.reference_bits)
        elif first.bits:
            known = records.knows_bits(sound, runs, self.known)
        else:
            known = self._tolerates(sound, lead) and not records.own_bits(sound, first, self.known)
        # At another width, an environment without a record may hide a change too.
        if known and self.policy.accepts_bits:
            known = all(records.holds_bits(sound, run) for run in runs if run.bits)
        # Format 1 lacks some labels, and another case may have come first.
        if known and self.accepts_changes:
            same_parts = fresh.structure.keys() == sound.structure.keys()
            known = same_parts and sound.first_case in (None, lead.case)
        return Standing.KNOWN if known else Standing.CLOSE

    def _tolerates(self, sound: Entry, lead: Staged) -> bool:
        """Bits that never repeat would otherwise be replaced at every recording."""
        entry, first = sound.copy(), lead.as_recorded().runs[0]
        _forget_tolerances(entry, noise.SOURCE if self.policy.calibrate else None)
        _forget_tolerances(entry, spread.SOURCE if self._measures_spread(lead) else None)
        staged, golden = self.version(first.entry), self.version(entry)
        moved = vetting.distance(first, staged, golden, self.policy.defaults)
        return all(each.tolerated and not each.is_blind for each in moved)

    def _measures_spread(self, lead: Staged) -> bool:
        return self.accepts_changes and lead.has_all_widths

    def _some_widths(self, entry: Entry, lead: Staged | None) -> bool:
        if lead and len(lead.runs) < lead.width_count:
            return True
        return entry.some_widths and not (lead and self._measures_spread(lead))

    def _kept(self, sound: Entry, lead: Staged | None) -> Entry:
        entry = sound.copy()
        if lead and self.accepts_changes:
            first = lead.runs[0]
            # Format 1 let fill values and masks scale the tolerance.
            with_outliers = {(x.path, x.digest): x for x in first.entry.arrays if x.has_outliers}
            entry.arrays = [
                x if x.has_outliers else replace(with_outliers.get((x.path, x.digest), x))
                for x in entry.arrays
            ]
            entry.ask(first.rules)
        return entry

    def _replaced(self, sound: Entry | None, fresh: Entry) -> Entry:
        """A measurement still holds for an array that didn't change."""
        entry = fresh.copy()
        if sound:
            same = {(x.path, x.dtype, x.digest): x for x in sound.arrays}
            entry.accepted = sound.accepted
            entry.arrays = [
                x.measured_as(same.get((x.path, x.dtype, x.digest), x)) for x in entry.arrays
            ]
        return entry

    def _refuse_partial(self, stored: Entry, lead: Staged) -> None:
        """The width that was left out may be the one that shows the new value to be a bug."""
        left_out = lead.left_out
        if left_out is None:
            recorded = (self.known.get(record.environment, {}) for record in stored.records)
            ran = {usual_width(run.environment) for run in lead.runs}
            left_out = sorted(filter(None, set(map(usual_width, recorded)) - ran))
        if left_out:
            widths = ", ".join(map(str, left_out))
            raise GoldenError(
                f"{lead.runs[0].name!r} changed, but this run left out width {widths}, so the "
                "change may be a threading bug.\nNext: record the test at all of its widths, with "
                "--widths, and with no --lf, -k width or [width=N] that deselects one."
            )

    def _lead_with(self, entry: Entry, lead: Staged, update: Update) -> Iterator[Note]:
        """Settle the entry's tolerances, and add the records of the runs that keep to them."""
        golden, runs, defaults = self.version(entry), lead.runs, self.policy.defaults
        if lead.case:
            entry.cases[lead.case] = entry.dtypes
        if update is Update.RENEW_RECORD:
            records.outdate(entry, lead.case)
        again = self._measures_spread(lead) and _forget_tolerances(entry, spread.SOURCE)
        if self.policy.calibrate or (lead.probes and update is Update.REPLACE):
            yield from Calibration(golden, defaults).apply(runs, lead.probes)
        unvetted = self._unvetted(entry, runs, again=again)
        if self.accepts_changes or update is Update.REPLACE:
            yield from vetting.cover_spread(golden, unvetted, self.policy)
            yield from vetting.scale_notes(runs[0], golden, defaults)
        else:
            unproven, notes = vetting.hold_to_reference(golden, unvetted, self.policy)
            runs = [run for run in runs if run not in unproven]
            yield from notes
        if update is not Update.KEEP:
            entry.records = records.with_records(entry, runs, self.known)

    def _join(self, entry: Entry, old: Entry | None, case: Staged, *, has_lead: bool) -> list[Note]:
        """A later case has records of its own, once it agrees with the first."""
        name, runs, notes = case.case or "", case.runs, list[Note]()
        moved = any(records.has_moved(entry, run, self.known) for run in runs)
        if self.policy.accepts_bits and not all(records.holds_bits(entry, x) for x in runs):
            records.outdate(entry, name)
        elif moved and self.accepts_changes:
            entry.records = [record for record in entry.records if record.case != name]
        if self.policy.calibrate or (case.probes and (moved or name not in entry.cases)):
            own = runs[0].entry.copy()
            measured = Calibration(self.version(own), self.policy.defaults).apply(runs, case.probes)
            notes += [note._replace(text=f"for {name}, {note.text}") for note in measured]
            _set_case_tolerances(entry, name, own, lambda array: array.tolerance)
        elif old and records.holds_bits(old, runs[0]) and name not in entry.cases:
            _set_case_tolerances(entry, name, old, lambda array: array.case_tolerances.get(name))
        unvetted = self._unvetted(entry, runs, again=False)
        vetting.require_agreement(
            self.version(entry, name), unvetted, self.policy, has_lead=has_lead
        )
        unproven, more = vetting.hold_to_reference(self.version(entry, name), unvetted, self.policy)
        if self.policy.records:
            entry.cases[name] = runs[0].entry.dtypes
            proven = [run for run in runs if run not in unproven]
            entry.records = records.with_records(entry, proven, self.known)
        return notes + more

    def _unvetted(self, entry: Entry, runs: list[StagedCapture], *, again: bool) -> vetting.Runs:
        return [
            (run, self.version(run.entry))
            for run in runs
            if again or run.bits not in records.own_bits(entry, run, self.known)
        ]


def _set_case_tolerances(
    entry: Entry, case: str, source: Entry, measured: Callable[[StoredArray], Allowance | None]
) -> None:
    """The distance between two cases holds the noise of both."""
    noises = {array.path: measured(array) for array in source.arrays}
    for array in entry.arrays:
        array.case_tolerances.pop(case, None)
        if own := noises.get(array.path):
            array.case_tolerances[case] = loosest(own, array.tolerance or own)


def _forget_tolerances(entry: Entry, source: str | None) -> bool:
    """Whether there were any from that source."""
    measured = [x for x in entry.arrays if x.tolerance and x.tolerance.source == source]
    for array in measured:
        array.tolerance = None
    return bool(measured)
