"""A recording accepts a value whose last bits vary from run to run, and refuses any other."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pytest_numgold.calibration.probed import VariationCause
from pytest_numgold.compare.findings import Fault
from pytest_numgold.environment.matching import matches
from pytest_numgold.errors import CaseError
from pytest_numgold.noise.variation import Variation, measure_variation
from pytest_numgold.report import refusals
from pytest_numgold.report.calibration import variation_note
from pytest_numgold.results import Note
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.leaf import gather

Opener = Callable[[StagedCapture], Golden]


def settle_variation(
    runs: Sequence[StagedCapture],
    repeats: Sequence[StagedCapture],
    cause: VariationCause,
    staged: Opener,
) -> tuple[list[StagedCapture], Note | None]:
    """Return the runs, without the digests of those that vary, and a note if any does."""
    varying = set()
    note = None
    for run in (run for run in runs if run.digests):
        alike = [
            x for x in (*runs, *repeats) if x.digests and matches(x.environment, run.environment)
        ]
        paths = {x for other in alike for x, _ in run.digests.items() ^ other.digests.items()}
        if not paths:
            continue
        variations = [_measured(path, alike, staged) for path in sorted(paths)]
        # Otherwise each width repeats its own bits, and the environment doesn't show the width.
        has_varied = not {x.bits for x in alike} <= {x.bits for x in runs}
        if run.must_repeat or not (has_varied and _are_rounding(variations, cause)):
            raise CaseError(run.case, refusals.variation_text(run, paths, *cause))
        varying.add(run.bits)
        shares = (x.largest / x.scale.magnitude for x in variations if x and x.may_be_rounding)
        note = note or variation_note(run, max(shares, default=0), *cause)
    # A width with the bits of an earlier one wasn't repeated.
    marked = [replace(x, digests={}, has_variation=True) if x.bits in varying else x for x in runs]
    return marked, note


def _measured(path: str, runs: Sequence[StagedCapture], staged: Opener) -> Variation | None:
    sources = [staged(run).sources.get(path) for run in runs]
    if any(source is None or source.exact for source in sources):
        return None
    return measure_variation(gather(source) for source in sources if source)


def _are_rounding(variations: Sequence[Variation | None], cause: VariationCause) -> bool:
    """Tell whether only the order of sums varies. Training may amplify that, given an operator."""
    has_operator = any(finding.fault is Fault.RUN for finding in cause.findings)
    measured = [variation for variation in variations if variation and variation.is_float]
    rounding = [x for x in measured if x.is_by_order or (has_operator and x.may_be_rounding)]
    # Beside those, a result that is zero but for rounding varies by its whole size.
    zeros = [x for x in measured if x not in rounding and x.scale.may_be_zero]
    return bool(rounding or has_operator) and len(rounding) + len(zeros) == len(variations)
