"""Merging the staged runs of one test into its manifest."""

import copy
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pytest_numgold.calibration import noise, spread
from pytest_numgold.calibration.probes import Calibration
from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.records import Change, Note
from pytest_numgold.environment.matching import usual_width
from pytest_numgold.environment.record import Environment
from pytest_numgold.errors import DamagedGoldenError, GitError, GoldenError
from pytest_numgold.git import git
from pytest_numgold.golden import records, vetting
from pytest_numgold.golden.changes import describe_change, differences
from pytest_numgold.golden.context import Context
from pytest_numgold.golden.policy import Standing, Update
from pytest_numgold.store.arrays import Reader
from pytest_numgold.store.folder import Folder, Version
from pytest_numgold.store.manifest import Entry, Manifest
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.staged import Observation
from pytest_numgold.store.writer import Writer

_LOST_WITH_MANIFEST = Note(
    "its manifest was unreadable, so entries and environments that this run didn't cover are "
    "gone. To keep those, restore it from git instead.",
    is_warning=True,
)


class StagedTest(NamedTuple):
    key: str
    runs: Sequence[Sequence[Observation]]  # of each width, the reference's first
    # The widths that were asked for but deselected; None where only a pasted id or --lf named any.
    left_out: Sequence[int] | None
    probes: Mapping[str, Sequence[Observation]]  # by their kind


class Recording:
    """Use while the writer is locked. It writes nothing before `commit`."""

    def __init__(self, writer: Writer, context: Context, test: StagedTest) -> None:
        self.writer, self.owner, self.asked, self.test = writer, context.owner, context.policy, test
        self.path = manifest_path(test.key)
        self.accepts_changes = self.asked.replaces(Standing.CHANGED)
        self.manifest = Manifest(test.key, {})
        self.known: dict[str, Environment] = {}
        self.damaged: set[str] = set()

    def plan(self) -> list[Change]:
        """A GoldenError means that this test can't be recorded."""
        readable = self._read()
        by_name: dict[str, list[Observation]] = {}
        for observation in (each for run in self.test.runs for each in run):
            by_name.setdefault(observation.name, []).append(observation)
        probed = {kind: {x.name: x for x in each} for kind, each in self.test.probes.items()}
        changes = []
        for name, runs in by_name.items():
            change = self._merge(
                runs, {k: each[name] for k, each in probed.items() if name in each}
            )
            if not readable:
                change.action = "repaired"
                change.add_notes([_LOST_WITH_MANIFEST])
            changes.append(change)
        return changes

    def commit(self) -> None:
        used = {x.environment for entry in self.manifest.entries.values() for x in entry.records}
        environments = {x: self.known[x] for x in sorted(used & self.known.keys())}
        self.writer.commit(self.manifest, environments, self.damaged)

    def _read(self) -> bool:
        try:
            self.manifest = self.writer.folder.manifest_of(self.test.key) or self.manifest
        except DamagedGoldenError:
            if not self.asked.replaces(Standing.DAMAGED):
                raise
            return False
        return True

    def _merge(self, runs: list[Observation], probes: Mapping[str, Observation]) -> Change:
        spread.refuse_unrepeatable(runs)
        name, entries = runs[0].name, self.manifest.entries
        key, stored = self.owner.key_for(name, self.manifest), self.owner.find(name, self.manifest)
        sound = self._sound_part(stored, runs[0].former or runs[0]) if stored else None
        lost = {x.environment for x in sound.records} - self.known.keys() if sound else set()
        update = self.asked.update(self._standing(stored, sound, runs))
        if sound and update is not Update.REPLACE:
            runs = [run.former or run for run in runs]
            probes = {kind: run.former or run for kind, run in probes.items()}
            entry = self._kept(sound, runs[0].entry)
            for record in entry.records if update is Update.RENEW_RECORD else ():
                record.outdated = record.bits is not None
        else:
            if key in entries:
                self._refuse_partial(entries[key], runs)
            entry = self._replaced(sound, runs[0].entry)
        new = self._version(entry)
        if entry.layout is None:
            notes = [*self._measure(new, runs, probes, update)]
        elif any(
            run.entry.arrays != entry.arrays or run.entry.layout != entry.layout for run in runs
        ):
            raise GoldenError("its runs drew different inputs: record it at one width first")
        else:
            notes = []
        # Format 1 is rewritten only for a change.
        if self.asked.accepts_bits and entry.layout is None:
            entry.accepted = _acceptance(self.owner.root, self.writer)
        if entry.format > 1 or entry != entries.get(key):
            self._label(entry, runs, is_copy=key not in entries or update is Update.REPLACE)
        old = self._version(sound) if sound and key in entries else None
        comparison = Comparison({}, self.asked.defaults, pictures=self.asked.report)
        change = describe_change(self.test.key, key, old, new, comparison)
        restored = self.damaged & {x.digest for x in entry.arrays} or lost & self.known.keys()
        if key in entries and (sound != stored or restored):
            change.action = "repaired"
        change.add_notes(notes)
        entries[key] = entry
        return change

    def _version(self, entry: Entry) -> Version:
        """Each array is read from where it is: staged if this run computed it, else in place."""
        return Version(entry, Folder(self.writer.staged_or_stored), self.path)

    def _sound_part(self, stored: Entry, first: Observation) -> Entry | None:
        """The entry without its damage, or None if this run can't make up for that."""
        entry, fresh = copy.deepcopy(stored), {x.path: x for x in first.entry.arrays}
        forgiven = (DamagedGoldenError,) if self.asked.replaces(Standing.DAMAGED) else ()
        whole = True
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
        reference = entry.reference
        entry.records = [record for record in entry.records if record.reference == reference]
        for record in entry.records:
            with suppress(*forgiven):
                if environment := self.writer.folder.environment(record.environment):
                    self.known[record.environment] = environment
        return entry if whole else None

    def _standing(
        self, stored: Entry | None, sound: Entry | None, runs: list[Observation]
    ) -> Standing:
        """Where that makes a difference, the test's own checks have told close from changed."""
        if sound is None:
            return Standing.DAMAGED if stored else Standing.ABSENT
        runs = [run.former or run for run in runs]
        first = runs[0]
        if first.entry.layout is not None or sound.layout is not None:
            known = (sound.layout, sound.reference_bits) == (
                first.entry.layout,
                first.entry.reference_bits,
            )
        elif first.bits:
            known = records.knows_bits(sound, runs, self.known)
        else:
            known = self._tolerates(sound, first) and not records.own_bits(sound, first, self.known)
        # At another width, an environment without a record may hide a change too.
        if known and self.asked.accepts_bits:
            known = all(records.holds_bits(sound, run) for run in runs if run.bits)
        return Standing.KNOWN if known else Standing.CLOSE

    def _tolerates(self, sound: Entry, first: Observation) -> bool:
        """Bits that never repeat would otherwise be replaced at every recording."""
        entry = copy.deepcopy(sound)
        _forget_tolerances(entry, noise.SOURCE if self.asked.calibrate else None)
        _forget_tolerances(entry, spread.SOURCE if self._measures_spread else None)
        comparison = Comparison(first.entry.asked, self.asked.defaults, diagnoses=False)
        moved = differences(self._version(first.entry), self._version(entry), comparison)
        return all(each.tolerated and not each.blindness for each in moved)

    @property
    def _measures_spread(self) -> bool:
        return self.accepts_changes and len(self.test.runs) > 1 and not self.test.left_out

    def _kept(self, sound: Entry, fresh: Entry) -> Entry:
        entry = copy.deepcopy(sound)
        if self.accepts_changes:
            entry.asked = fresh.asked
            # Format 1 let fill values and masks scale the tolerance.
            with_outliers = {(x.path, x.digest): x for x in fresh.arrays if x.has_outliers}
            entry.arrays = [
                x if x.has_outliers else copy.copy(with_outliers.get((x.path, x.digest), x))
                for x in entry.arrays
            ]
        return entry

    def _replaced(self, sound: Entry | None, fresh: Entry) -> Entry:
        """A measurement still holds for an array that didn't change."""
        entry = copy.deepcopy(fresh)
        entry.accepted = sound.accepted if sound else None
        measured = {(x.path, x.dtype, x.digest): x.tolerance for x in (sound or fresh).arrays}
        for array in entry.arrays:
            array.tolerance = measured.get((array.path, array.dtype, array.digest))
        return entry

    def _refuse_partial(self, stored: Entry, runs: list[Observation]) -> None:
        """The width that was left out may be the one that shows the new value to be a bug."""
        left_out = self.test.left_out
        if left_out is None:
            recorded = (self.known.get(record.environment, {}) for record in stored.records)
            ran = {usual_width(run.environment) for run in runs}
            left_out = sorted(filter(None, set(map(usual_width, recorded)) - ran))
        if left_out:
            widths = ", ".join(map(str, left_out))
            raise GoldenError(
                f"{runs[0].name!r} changed, but this run left out width {widths}, so the change "
                "may be a threading bug.\nNext: record the test at all of its widths, with "
                "--widths, and with no --lf, -k width or [width=N] that deselects one."
            )

    def _measure(
        self,
        new: Version,
        runs: list[Observation],
        probes: Mapping[str, Observation],
        update: Update,
    ) -> Iterator[Note]:
        """Settle the entry's tolerances, and add the records of the runs that keep to them."""
        entry, defaults = new.entry, self.asked.defaults
        again = self._measures_spread and _forget_tolerances(entry, spread.SOURCE)
        if self.asked.calibrate:
            calibration = Calibration(new, Folder(self.writer.staging), defaults)
            calibration.apply(runs, probes)
            yield from calibration.notes
        unvetted = [
            (run, self._version(run.entry))
            for run in runs
            if again or run.bits not in records.own_bits(entry, run, self.known)
        ]
        if self.accepts_changes or update is Update.REPLACE:
            yield from vetting.cover_spread(new, unvetted, defaults)
            yield from vetting.scale_notes(runs[0].name, new, defaults)
        else:
            unproven, notes = vetting.hold_to_reference(new, unvetted, self.asked)
            runs = [run for run in runs if run not in unproven]
            yield from notes
        if update is not Update.KEEP:
            entry.records = records.with_records(entry, runs, self.known)

    def _label(self, entry: Entry, runs: list[Observation], *, is_copy: bool) -> None:
        entry.project = self.owner.project if self.owner.shares_folder else None
        entry.rank = self.owner.rank if is_copy else entry.rank
        if len(runs) < len(self.test.runs) or self._measures_spread:
            entry.some_widths = len(runs) < len(self.test.runs)


@lru_cache(maxsize=1)
def _acceptance(root: Path, run: Writer) -> str:
    """Differs from what any older commit holds, and is the same if the command is repeated."""
    try:
        return git(root, "rev-parse", "HEAD")[:8]
    except GitError:
        return secrets.token_hex(4)


def _forget_tolerances(entry: Entry, source: str | None) -> bool:
    """Whether there were any from that source."""
    measured = [x for x in entry.arrays if x.tolerance and x.tolerance.source == source]
    for array in measured:
        array.tolerance = None
    return bool(measured)
