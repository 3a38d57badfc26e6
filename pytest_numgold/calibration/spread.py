"""The widths of one recording may differ by rounding, and these functions refuse anything more."""

from collections.abc import Sequence
from itertools import combinations

from pytest_numgold.compare.differences import Allowance, Difference, Pattern
from pytest_numgold.compare.rounding import could_be_rounding
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import EXACT, resolve, round_up, widest
from pytest_numgold.environment.matching import matches, width_of
from pytest_numgold.errors import CaseError, GoldenError
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.report.explanations import EXPLAIN_ADVICE
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.keys import keys_for

SOURCE = "spread between widths"
EXPECTED_ADVICE = "Next: if the difference is expected, pass tol= or floor= to cover it."
# Other machines split a sum in yet other places, so they get this many times the widths' spread.
_MARGIN = 4
_MOST_KEYS = 10  # where more parts vary, it is the result itself that does
_CONVENTIONS = (
    Pattern.FLIPPED_SIGNS,
    Pattern.PHASES,
    Pattern.MIXED_EIGENVECTORS,
    Pattern.ORDER,
    Pattern.RENUMBERED_LABELS,
    Pattern.WRAPPED_ANGLE,
)


def refuse_unrepeatable(runs: Sequence[StagedCapture]) -> None:
    """Refuse a value of which two runs in one environment gave other bits."""
    for first, second in combinations(runs, 2):
        repeats = not (first.digests and second.digests) or first.digests == second.digests
        if not repeats and matches(first.environment, second.environment):
            raise CaseError(
                first.case,
                f"{first.name!r} varies from run to run: two runs in one environment (width "
                f"{width_of(first.environment)}) gave other bits.\n"
                f"{_varying_parts(first, second)}"
                f"Next: {EXPLAIN_ADVICE} If it draws random numbers, seed them, as the marker "
                "deterministic does. If only its last bits vary, pass bitwise=False.",
            )


def _varying_parts(first: StagedCapture, second: StagedCapture) -> str:
    """Return a line with the `ignore` to paste, where only a few parts of a value vary."""
    paths = first.digests | second.digests
    varying = [path for path in paths if first.digests.get(path) != second.digests.get(path)]
    keys = keys_for(varying, paths)
    if not 0 < len(keys) <= _MOST_KEYS:
        return ""
    return f"If what varies is no result, as a time or an address isn't, add ignore={keys!r}.\n"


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
