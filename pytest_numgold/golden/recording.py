"""Merging the staged runs of one test into its manifest."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pytest_numgold.calibration import spread
from pytest_numgold.calibration.probes import Calibration
from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.records import Change, Note
from pytest_numgold.environment.record import Environment
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.golden import records
from pytest_numgold.golden.changes import describe_change, differences
from pytest_numgold.golden.policy import Policy, Standing, Update
from pytest_numgold.store.arrays import Reader
from pytest_numgold.store.folder import Folder, Version
from pytest_numgold.store.manifest import Entry, Manifest
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.staged import Observation
from pytest_numgold.store.writer import Writer

_SPREAD_ADVICE = (
    "If the result is only ill-conditioned or near zero, add --calibrate-goldens, "
    "or pass tol= or floor= to cover it."
)
_LOST_WITH_MANIFEST = Note(
    "its manifest was unreadable, so entries and environments that this run didn't "
    "cover are gone. To keep those, restore it from git instead.",
    is_warning=True,
)


class Recording:
    """Use while the writer is locked. A GoldenError means that nothing was stored."""

    def __init__(self, writer: Writer, asked: Policy, key: str) -> None:
        self.writer, self.asked, self.key = writer, asked, key
        self.path = manifest_path(key)
        self.staging = Folder(writer.staging)
        self.comparison = Comparison({}, asked.defaults, pictures=asked.report)
        self.known: dict[str, Environment] = {}
        self.damaged: set[str] = set()

    def commit(
        self, observations: Sequence[Observation], probes: Mapping[str, Sequence[Observation]]
    ) -> list[Change]:
        """`observations` come with the reference's width first; `probes` by their kind."""
        manifest, unreadable = self._read()
        by_name: dict[str, list[Observation]] = {}
        for observation in observations:
            by_name.setdefault(observation.name, []).append(observation)
        probed = {kind: {x.name: x for x in each} for kind, each in probes.items()}
        changes = []
        for name, runs in by_name.items():
            own_probes = {kind: each[name] for kind, each in probed.items() if name in each}
            manifest.entries[name], change = self._merge(
                manifest.entries.get(name), runs, own_probes
            )
            if unreadable:
                change.action = "repaired"
                change.add_notes([_LOST_WITH_MANIFEST])
            changes.append(change)
        used = {x.environment for name in by_name for x in manifest.entries[name].records}
        self.writer.commit(manifest, {x: self.known[x] for x in sorted(used)}, self.damaged)
        return changes

    def _read(self) -> tuple[Manifest, bool]:
        try:
            return self.writer.folder.manifest_of(self.key) or Manifest(self.key, {}), False
        except DamagedGoldenError:
            if not self.asked.replaces(Standing.DAMAGED):
                raise
            return Manifest(self.key, {}), True

    def _merge(
        self, stored: Entry | None, runs: list[Observation], probes: Mapping[str, Observation]
    ) -> tuple[Entry, Change]:
        first = runs[0]
        spread.refuse_unrepeatable(runs)
        sound = self._sound_part(stored, first) if stored else None
        old = self._version(sound) if sound else None
        standing = Standing.DAMAGED if stored else Standing.ABSENT
        if old:
            standing = Standing.KNOWN if self._is_known(old, runs) else Standing.CLOSE
        update = self.asked.update(standing)
        keep = old is not None and update is not Update.REPLACE
        accepts_changes = self.asked.replaces(Standing.CHANGED)
        entry = copy.deepcopy(sound if sound and keep else first.entry)
        if accepts_changes:
            entry.asked = first.entry.asked
        if sound and not keep:
            _inherit_tolerances(entry, sound, measures_spread=len(runs) > 1)
        new = self._version(entry)
        notes = []
        if entry.layout is not None:
            self._refuse_other_inputs(entry, runs)
        else:
            if self.asked.calibrate:
                calibration = Calibration(new, self.staging, self.asked.defaults)
                calibration.apply(runs, probes)
                notes += calibration.notes
            notes += self._vet(new, runs, may_widen=accepts_changes or not keep)
            if self.asked.records:
                entry.records = records.with_records(entry.records, runs, self.known)
        change = describe_change(self.key, first.name, old, new, self.comparison)
        if stored and (sound != stored or self.damaged & set(stored.reference_digests.values())):
            change.action = "repaired"
        change.add_notes(notes)
        return entry, change

    def _version(self, entry: Entry) -> Version:
        """Each array is read from where it is: staged if this run computed it, else in place."""
        return Version(entry, Folder(self.writer.staged_or_stored), self.path)

    def _sound_part(self, stored: Entry, first: Observation) -> Entry | None:
        """The entry without its damage, or None if this run can't make up for that."""
        entry, fresh = copy.deepcopy(stored), {x.path: x for x in first.entry.arrays}
        forgiven = (DamagedGoldenError,) if self.asked.replaces(Standing.DAMAGED) else ()
        entry.records, whole = [], True
        for record in stored.records:
            with suppress(*forgiven):
                self.known[record.environment] = self.writer.folder.environment(record.environment)
                entry.records.append(record)
        for index, array in enumerate(stored.arrays):
            try:
                Reader(self.writer.folder.files, self.path, array).verify()
            except forgiven:
                self.damaged.add(array.digest)
                if array.path in fresh and fresh[array.path].digest == array.digest:
                    entry.arrays[index] = copy.copy(fresh[array.path])
                    entry.arrays[index].tolerance = array.tolerance
                else:
                    whole = False
        return entry if whole else None

    def _is_known(self, old: Version, runs: list[Observation]) -> bool:
        first = runs[0]
        if first.entry.layout is not None or old.entry.layout is not None:
            return old.entry == first.entry
        if first.digests:
            return records.knows_bits(old.entry, runs, self.known)
        # Bits that never repeat would be replaced at every recording.
        comparison = Comparison(first.entry.asked, self.asked.defaults, diagnoses=False)
        moved = differences(self._version(first.entry), old, comparison)
        stale_bits = records.own_bits(old.entry, first, self.known)
        return all(each.tolerated for each in moved) and not stale_bits

    def _vet(self, new: Version, runs: list[Observation], *, may_widen: bool) -> list[Note]:
        """Hold each run whose bits aren't recorded yet against the reference."""
        arrays, notes = {array.path: array for array in new.entry.arrays}, []
        for run in runs:
            if run.digests in records.own_bits(new.entry, run, self.known):
                continue
            comparison = Comparison(run.entry.asked, self.asked.defaults)
            moved = differences(self._version(run.entry), new, comparison)
            if not may_widen:
                if not all(each.tolerated for each in moved):
                    raise GoldenError("another recording changed its golden meanwhile: run again")
                continue
            if bugs := [x for x in moved if not x.tolerated and not spread.is_rounding(x)]:
                raise spread.threading_bug(run, bugs, _SPREAD_ADVICE)
            for found in filter(spread.is_rounding, moved):
                spread.widen(arrays[found.path], found, self.asked.defaults)
                if not found.tolerated and run.entry.asked.keys() - {"floor"}:
                    text = (
                        f"the widths of {run.name}{found.path} differ by "
                        f"{found.share:.2g} times the tolerance given, so it may fail elsewhere"
                    )
                    notes.append(Note(text, is_warning=True))
        return notes

    def _refuse_other_inputs(self, entry: Entry, runs: list[Observation]) -> None:
        if any(run.entry != entry for run in runs):
            raise GoldenError("its runs drew different inputs: record it at one width first")


def _inherit_tolerances(entry: Entry, old: Entry, *, measures_spread: bool) -> None:
    """A measurement still holds for an array that didn't change."""
    measured = {
        (x.path, x.dtype, x.digest): x.tolerance
        for x in old.arrays
        if x.tolerance and not (measures_spread and x.tolerance.source == spread.SOURCE)
    }
    for array in entry.arrays:
        array.tolerance = measured.get((array.path, array.dtype, array.digest))
