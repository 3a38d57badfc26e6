"""The widths of one recording may differ by rounding, and these functions refuse anything more."""

from pytest_numgold.compare.differences import Allowance, Difference, Pattern
from pytest_numgold.compare.rounding import could_be_rounding
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import EXACT, resolve, round_up, widest
from pytest_numgold.environment.matching import width_of
from pytest_numgold.errors import CaseError, GoldenError
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.report.explanations import EXPLAIN_ADVICE
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import float_format

SOURCE = "spread between widths"
EXPECTED_ADVICE = "Next: if the difference is expected, pass tol= or floor= to cover it."
# Other machines split a sum in yet other places, so they get this many times the widths' spread.
_MARGIN = 4
_CONVENTIONS = (
    Pattern.FLIPPED_SIGNS,
    Pattern.PHASES,
    Pattern.MIXED_EIGENVECTORS,
    Pattern.ORDER,
    Pattern.RENUMBERED_LABELS,
    Pattern.WRAPPED_ANGLE,
)


def is_rounding(found: Difference) -> bool:
    """Tell whether another order of summation could explain a difference between widths."""
    limits = float_format(found.dtype)
    if found.problem or limits is None or found.allowance == EXACT:
        return False
    return could_be_rounding(found.largest_error, found.magnitude, found.dtype)


def width_error(run: StagedCapture, failures: list[Difference], advice: str) -> GoldenError:
    verdict = "depends on the width by more than rounding explains: a likely threading bug"
    advice += f" {EXPLAIN_ADVICE}"
    if all(found.cause in _CONVENTIONS for found in failures):
        verdict = "differs between the widths in a way that may be harmless"
        advice = "Next: if it is harmless here, pass the argument above."
    lines = [
        f"{run.name!r} {verdict}. At width {width_of(run.environment)}:",
        *difference_lines(run.name, failures, "reference", traced=run.entry.trace),
        advice,
    ]
    return CaseError(run.case, "\n".join(lines))


def widen(array: StoredArray, found: Difference, defaults: Defaults) -> None:
    """Store four times the spread as the array's tolerance, where that is more than it has."""
    current = resolve(array.dtype, found.magnitude, {}, defaults, array.tolerance)
    calibrated = array.tolerance is not None and array.tolerance.source != SOURCE
    if calibrated and found.tolerated:
        return
    if calibrated or _MARGIN * found.largest_error > current.atol:
        atol = max(widest(current), round_up(_MARGIN * found.largest_error))
        array.tolerance = Allowance(SOURCE, atol)
