"""Describes what changed between two versions of a golden."""

from collections.abc import Iterator

from pytest_numgold.calibration import spread
from pytest_numgold.compare.differences import GONE, NEW, Difference
from pytest_numgold.compare.tolerance import widest
from pytest_numgold.compare.values import Comparison
from pytest_numgold.noise import tolerance
from pytest_numgold.record.weakening import Version, tolerance_changes, tolerance_lines, weakenings
from pytest_numgold.report import words
from pytest_numgold.report.listing import record_labels
from pytest_numgold.report.model import natural
from pytest_numgold.results import Change, ChangeKind, Note
from pytest_numgold.store.arrays import nbytes
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.manifest import Entry, Record, StoredArray
from pytest_numgold.store.names import array_path

# A change is one entry in a long summary, so its lists are cut short.
_MOST_TOLERANCES = 3


def differences(new: Golden, old: Golden, comparison: Comparison) -> list[Difference]:
    """Compare those arrays of two goldens whose bits aren't the same."""
    before, after = (
        {(x.path, x.dtype, x.shape, x.sketch_of, x.pattern, x.digest) for x in version.entry.arrays}
        for version in (old, new)
    )
    same = {path for path, *_ in before & after}
    return comparison._replace(traced=new.entry.trace).run(new.sources, old.references, same=same)


def describe_change(
    test: str,
    name: str,
    old: Golden | None,
    new: Golden | None,
    comparison: Comparison,
    *,
    may_lack_arrays: bool = False,
    moved: list[Difference] | None = None,
    stored: Version | None = None,
) -> Change:
    """Describe how one golden became another. Either may be missing.

    `comparison` has the rules of the new version. A move is judged by the old tolerance.

    `stored` is the old entry, if it had other settings or parts that are now ignored.
    Across two formats, `moved` says how the value differs when it is read by the old one.
    """
    latest = new or old
    assert latest is not None
    size = sum(map(nbytes, latest.entry.arrays))
    change = Change(test, name, "unchanged", nbytes=size, traced=latest.entry.trace)
    if old is None or new is None:
        change.action = "removed" if new is None else "added"
        change.notes = _listed("for", latest, latest.entry.records)
        if new:
            change.add_notes(_tolerance_notes(name, None, new.entry))
        return change
    latest_version = Version(new.entry, comparison.defaults)
    stored = stored or Version(old.entry, comparison.defaults)
    change.weakenings = list(weakenings(name, stored, latest_version))
    comparison = comparison._replace(defaults=stored.defaults)
    was, now = old.entry.rules, new.entry.rules
    if (was.whole, was.parts) != (now.whole, now.parts):
        comparison = comparison._replace(rules=was._replace(up_to=comparison.rules.up_to))
    absent = _absent(old, new) if may_lack_arrays else []
    is_converted = old.entry.format < new.entry.format
    if is_converted and new.entry.converted_from == old.entry.reference:
        absent, moved = [], []
    elif moved is None:
        moved = absent or differences(new, old, comparison._replace(advises=False))
    if is_converted:
        moved = [found for found in moved if found.problem != NEW]
    elif not (change.traced or any(found.problem == NEW for found in moved)):
        moved = [found for found in moved if found.problem != GONE]  # those are weakenings
    change.differences = moved
    if change.traced and change.differences:
        change.points = [x.path for x in new.entry.arrays]
    change.classify("changed" if absent else _action(old.entry, new.entry, change.differences))
    before, after = ({x.name: x for x in each.entry.records} for each in (old, new))
    rerecorded = [x for key, x in after.items() if key in before and before[key].bits != x.bits]
    change.notes = [
        *_listed("added", new, [x for key, x in after.items() if key not in before]),
        *_listed("dropped", old, [x for key, x in before.items() if key not in after]),
    ]
    has_same_parts = old.entry.structure.keys() == new.entry.structure.keys()
    if has_same_parts and not (change.differences or is_converted):
        change.notes += _listed("other bits at", new, rerecorded)
    if (was.whole, was.parts) != (now.whole, now.parts):
        tighter = [x for x in tolerance_changes(stored, latest_version) if not x.is_looser]
        change.notes += tolerance_lines(name, tighter)
    change.add_notes(_tolerance_notes(name, old.entry, new.entry))
    paths = {found.path for found in change.differences if not found.up_to}
    for rule in sorted({str(x.up_to) for x in new.entry.arrays if x.up_to and x.path in paths}):
        change.notes.append(f"compared without the test's own rule {rule}, which only it can run")
    return change


def _absent(old: Golden, new: Golden) -> list[Difference]:
    """Describe the changed arrays by their manifests alone, if any of them isn't in git."""
    before = {x.path: x for x in old.entry.arrays}
    arrays = new.entry.arrays
    pairs = [(before[x.path], x) for x in arrays if before.get(x.path, x).digest != x.digest]
    files = (
        side.folder.files.size(array_path(side.path, array.digest))
        for pair in pairs
        for side, array in zip((old, new), pair, strict=True)
        if array.values is None
    )
    if None not in files:
        return []
    return [
        Difference(
            now.path,
            now.dtype,
            now.whole_shape,
            f"isn't in git: old {_range(was)}, new {_range(now)}",
        )
        for was, now in pairs
    ]


def _range(array: StoredArray) -> str:
    if array.min is None or array.mean is None:
        return words.form(array.dtype, array.whole_shape)
    return f"from {array.min:.6g} to {array.max:.6g} with mean {array.mean:.6g}"


def _action(old: Entry, new: Entry, moved: list[Difference]) -> ChangeKind:
    """Name the most important thing that happened to an entry."""
    if moved:
        within = all(each.tolerated for each in moved)
        return "moved within tolerance" if within else "moved beyond tolerance"
    if old.format < new.format:
        return "converted"
    if new.accepted and old.accepted != new.accepted:
        return "accepted"
    if old.records != new.records:
        return "environments only"
    return "unchanged" if old == new else "tolerance only"


def _listed(verb: str, version: Golden, records: list[Record]) -> list[str]:
    """Return a line that names the environments of some records, if there are any."""
    if not records:
        return []
    labels = record_labels(version.entry.records, version.folder)
    names = sorted((labels[record.name] for record in records), key=natural)
    return [f"{verb} {words.listed(names)}"]


def _tolerance_notes(name: str, old: Entry | None, new: Entry) -> Iterator[Note]:
    """Yield notes on the measured tolerances that were dropped, added or changed."""
    now = {array.path: array.tolerance for array in new.arrays}
    rules = new.rules
    before = {array.path: array.tolerance for array in old.arrays} if old else {}
    cure = {tolerance.SOURCE: "; --calibrate-goldens measures it again"}
    dropped = (before.get(path) for path, x in now.items() if x is None)
    for source in sorted({x.source for x in dropped if x}):
        yield Note(f"dropped the tolerance from {source}{cure.get(source, '')}")
    # A new golden's calibration speaks for itself.
    changed = [
        (path, x)
        for path, x in now.items()
        if x and x != before.get(path) and (old or x.source == spread.SOURCE)
        if not rules.has_tolerance(path)
    ]
    changed.sort(key=lambda pair: pair[1].source != spread.SOURCE)
    for path, measured in changed[:_MOST_TOLERANCES]:
        text = f"{name}{path} now allows {widest(measured):.2g}, from the {measured.source}"
        yield Note(text, is_warning=measured.source == spread.SOURCE)
    if len(changed) > _MOST_TOLERANCES:
        yield Note(f"and {len(changed) - _MOST_TOLERANCES} more tolerances changed")
