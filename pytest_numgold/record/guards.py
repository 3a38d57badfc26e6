"""Holds the runs of a recording against the reference, before their bits are recorded."""

from collections.abc import Iterator, Sequence

import numpy as np

from pytest_numgold.calibration import spread
from pytest_numgold.check.context import Settings
from pytest_numgold.check.decide import Decision
from pytest_numgold.compare.differences import Blindness, Difference
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment.matching import width_of
from pytest_numgold.errors import CaseError, GoldenError
from pytest_numgold.record.changes import differences
from pytest_numgold.report import refusals, words
from pytest_numgold.report.notices import blind_check_texts
from pytest_numgold.results import Note
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.manifest import Entry
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Source

# Each run comes with its staged arrays, and with how its bits relate to the golden.
UnvettedRuns = Sequence[tuple[StagedCapture, Golden, Decision]]


class LostNumbersError(GoldenError):
    """A value isn't finite where its golden is. The commit words this, since it knows the test."""

    def __init__(self, label: str) -> None:
        super().__init__(label)
        self.label = label


def distance(
    run: StagedCapture, staged: Golden, golden: Golden, defaults: Defaults
) -> list[Difference]:
    """Compare a run with the reference, and return the arrays that have other bits."""
    comparison = Comparison(run.rules, defaults, mixed_dtypes=golden.case is not None)
    return differences(staged, golden.for_environment(run.environment), comparison)


def _advice(settings: Settings) -> str:
    return spread.EXPECTED_ADVICE if settings.probes else refusals.CALIBRATION_ADVICE


def cover_spread(golden: Golden, runs: UnvettedRuns, settings: Settings) -> Iterator[Note]:
    """Widen the tolerance for runs that differ by rounding, and refuse the others."""
    arrays = {array.path: array for array in golden.entry.arrays}
    defaults = settings.defaults
    for run, staged, _ in runs:
        moved = distance(run, staged, golden, defaults)
        if bugs := [x for x in moved if not x.tolerated and not spread.is_rounding(x)]:
            raise spread.width_error(run, bugs, _advice(settings))
        for found in filter(spread.is_rounding, moved):
            spread.widen(arrays[found.path], found, defaults)
            if not found.tolerated and run.rules.has_tolerance(found.path):
                text = (
                    f"the widths of {run.name}{found.path} differ by {found.share:.2g} times the "
                    "tolerance given, so it may fail on other machines"
                )
                yield Note(text, is_warning=True)


def require_repeats_within(
    golden: Golden, repeats: Sequence[tuple[StagedCapture, Golden]], defaults: Defaults
) -> None:
    """Refuse a value that varies, if one of its other runs would have failed."""
    for run, staged in repeats:
        if failures := [x for x in distance(run, staged, golden, defaults) if not x.tolerated]:
            raise CaseError(run.case, refusals.beyond_tolerance_text(run, failures))


def require_agreement(
    golden: Golden, runs: UnvettedRuns, settings: Settings, *, has_reference: bool
) -> None:
    """Refuse a later case that is beyond the tolerance of the first."""
    first = golden.entry.first_case
    advice = _advice(settings)
    if not has_reference:
        advice = refusals.absent_case_advice(first)
    for run, staged, _ in runs:
        moved = distance(run, staged, golden, settings.defaults)
        if failures := [found for found in moved if not found.tolerated]:
            raise CaseError(run.case, refusals.disagreement_text(run, first, failures, advice))


def refuse_lost_numbers(run: StagedCapture, staged: Golden, old: Golden) -> None:
    """Refuse NaNs or infinities in place of a finite array, and nothing else in place of any."""
    before = {array.path: array for array in old.entry.arrays}
    sources = staged.sources
    for array in staged.entry.arrays:
        was = before.get(array.path)
        if was is None or was.min is None or was.digest == array.digest:
            continue
        if _is_finite(sources[array.path]):
            continue
        if array.min is None or _is_finite(old.sources[array.path]):
            raise LostNumbersError(run.name + array.path)


def _is_finite(source: Source) -> bool:
    return not float_format(source.dtype) or all(np.isfinite(x).all() for x in source.blocks())


def require_same_inputs(entry: Entry, runs: Sequence[StagedCapture]) -> None:
    """Refuse the inputs of `golden_given` if its runs didn't all draw the same."""
    if any(run.entry.arrays != entry.arrays or run.entry.layout != entry.layout for run in runs):
        raise GoldenError("its runs drew different inputs: record it at one width first")


def hold_to_reference(
    golden: Golden, runs: UnvettedRuns, settings: Settings
) -> tuple[list[StagedCapture], list[Note]]:
    """Refuse runs beyond tolerance, in a recording that may change no value.

    Returns the runs that no check vouches for, whose bits must not be recorded, and the notes.
    """
    unproven = []
    notes = []
    places: dict[str, list[str]] = {}  # Widths that lie equally far off share one note.
    for run, staged, decision in runs:
        moved = distance(run, staged, golden, settings.defaults)
        if not all(each.tolerated for each in moved):
            raise GoldenError(
                f"{run.name!r} is beyond its tolerance as that stands now, because it was measured "
                "again or another recording changed the golden. Check it, then use --regen-goldens."
            )
        if not (settings.records and run.bits):
            continue
        width = str(width_of(run.environment))
        of_case = f" of {run.case}" if run.case else ""
        place = f"width {width}{of_case}"
        blind = [] if decision is Decision.KNOWN else [x for x in moved if x.is_blind]
        why = " ".join(blind_check_texts(run.name, blind))
        if any(each.blindness is Blindness.OUTLIERS for each in blind):
            raise GoldenError(f"nothing shows that its new bits at {place} are right: {why}")
        if blind:
            unproven.append(run)
            notes.append(Note(f"the new bits at {place} weren't recorded: {why}", is_warning=True))
        else:
            places.setdefault(f"{of_case} {_distance(moved)}", []).append(width)
    alike = (f"the bits at width {' and '.join(widths)}{text}" for text, widths in places.items())
    return unproven, [*notes, *map(Note, alike)]


def _distance(moved: list[Difference]) -> str:
    """Say how far a run lies from the reference, as the end of a sentence about its bits."""
    if not any(each.largest_error for each in moved):
        return "equal the reference"
    worst = max(moved, key=lambda each: each.share)
    ulps = f", {words.ulps(worst.worst.ulps)}" if worst.worst and worst.worst.ulps else ""
    return (
        f"lie up to {worst.largest_error:.3g} from the reference{ulps} "
        f"(tolerance used: {words.share(worst.share)})"
    )


def scale_notes(run: StagedCapture, golden: Golden, defaults: Defaults) -> Iterator[Note]:
    """Say what the tolerance won't see, while there is still time to change the test."""
    name = run.name
    rules = run.rules
    blind = []
    apart = []
    for path, reference in golden.references.items():
        source = reference.source
        allowance = reference.allowance(rules.of(path), defaults)
        each = Difference(path, source.dtype, source.shape, None, allowance, reference.magnitude)
        each.blindness = reference.blindness(allowance)
        if each.is_blind:
            blind.append(each)
        if allowance.outlier_rtol:
            apart.append(each)
    for text in blind_check_texts(name, blind):
        yield Note(text, is_warning=True)
    if apart:
        others = f" (and {len(apart) - 1} more)" if len(apart) > 1 else ""
        yield Note(
            f"the elements of {name}{apart[0].path}{others} above {apart[0].magnitude:.3g} look "
            "like fill values, masks or counts, so they don't scale the tolerance of the rest"
        )
