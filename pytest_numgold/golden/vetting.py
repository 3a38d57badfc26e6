"""Holding the runs of a recording against the reference, before their bits are recorded."""

from collections.abc import Iterator, Sequence

from pytest_numgold.calibration import spread
from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.records import Blindness, Difference, Note
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.environment.matching import width_of
from pytest_numgold.errors import GoldenError
from pytest_numgold.golden.changes import differences
from pytest_numgold.golden.policy import Policy
from pytest_numgold.golden.records import holds_bits
from pytest_numgold.report import words
from pytest_numgold.report.blindness import blind_check_texts
from pytest_numgold.store.folder import Version
from pytest_numgold.store.staged import Observation

# Each with its staged arrays.
Runs = Sequence[tuple[Observation, Version]]

_SPREAD_ADVICE = (
    "If the result is only ill-conditioned or near zero, add --calibrate-goldens, "
    "or pass tol= or floor= to cover it."
)


def cover_spread(golden: Version, runs: Runs, defaults: Defaults) -> Iterator[Note]:
    """Widen the tolerance for runs that differ by rounding, and refuse the others."""
    arrays = {array.path: array for array in golden.entry.arrays}
    for run, staged in runs:
        moved = differences(staged, golden, Comparison(run.entry.asked, defaults))
        if bugs := [x for x in moved if not x.tolerated and not spread.is_rounding(x)]:
            raise spread.threading_bug(run, bugs, _SPREAD_ADVICE)
        for found in filter(spread.is_rounding, moved):
            spread.widen(arrays[found.path], found, defaults)
            if not found.tolerated and run.entry.asked.keys() - {"floor"}:
                text = (
                    f"the widths of {run.name}{found.path} differ by {found.share:.2g} times the "
                    "tolerance given, so it may fail elsewhere"
                )
                yield Note(text, is_warning=True)


def hold_to_reference(
    golden: Version, runs: Runs, policy: Policy
) -> tuple[list[Observation], list[Note]]:
    """For a recording that may change no value. Returns the runs that no check vouches for."""
    unproven, notes = [], []
    for run, staged in runs:
        moved = differences(staged, golden, Comparison(run.entry.asked, policy.defaults))
        if not all(each.tolerated for each in moved):
            raise GoldenError(
                f"{run.name!r} is beyond its tolerance as that stands now, because it was measured "
                "again or another recording changed the golden. Check it, then use --regen-goldens."
            )
        if not (policy.records and run.bits):
            continue
        place = f"width {width_of(run.environment)}"
        blind = [] if holds_bits(golden.entry, run) else [x for x in moved if x.blindness]
        why = " ".join(blind_check_texts(run.name, blind))
        if any(each.blindness is Blindness.OUTLIERS for each in blind):
            raise GoldenError(f"nothing shows that its new bits at {place} are right: {why}")
        if blind:
            unproven.append(run)
            notes.append(Note(f"the new bits at {place} weren't recorded: {why}", is_warning=True))
        else:
            notes.append(Note(f"the bits at {place} {_distance(moved)}"))
    return unproven, notes


def _distance(moved: list[Difference]) -> str:
    if not moved:
        return "equal the reference"
    worst = max(moved, key=lambda each: each.share)
    ulps = f", {worst.worst.ulps:.3g} ulps" if worst.worst and worst.worst.ulps else ""
    return (
        f"lie up to {worst.largest_error:.3g} from the reference{ulps} "
        f"(tolerance used: {words.share(worst.share)})"
    )


def scale_notes(name: str, golden: Version, defaults: Defaults) -> Iterator[Note]:
    """What the tolerance will and won't see, said when there is still time to change the test."""
    found, apart = [], []
    for path, reference in golden.references.items():
        source, allowance = reference.source, reference.allowance(golden.entry.asked, defaults)
        each = Difference(path, source.dtype, source.shape, None, allowance, reference.magnitude)
        each.blindness = reference.blindness(allowance)
        found.append(each)
        apart += [each] if allowance.outlier_rtol else []
    yield from (Note(text, is_warning=True) for text in blind_check_texts(name, found))
    if apart:
        others = f" (and {len(apart) - 1} more)" if apart[1:] else ""
        yield Note(
            f"the elements of {name}{apart[0].path}{others} above {apart[0].magnitude:.3g} look "
            "like fill values, masks or counts, so they don't scale the tolerance of the rest"
        )
