"""How far the widths of one recording lie from its reference, and what follows from that."""

import math
from collections.abc import Sequence
from itertools import combinations

from pytest_numgold.compare.records import Allowance, Difference
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import EXACT, resolve, round_up, widest
from pytest_numgold.environment.matching import matches, width_of
from pytest_numgold.errors import GoldenError
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import Observation
from pytest_numgold.values.dtypes import float_format

SOURCE = "spread between widths"
_MARGIN = 4


def refuse_unrepeatable(runs: Sequence[Observation]) -> None:
    for first, second in combinations(runs, 2):
        repeats = not (first.digests and second.digests) or first.digests == second.digests
        if not repeats and matches(first.environment, second.environment):
            raise GoldenError(
                f"{first.name!r} varies from run to run: two runs in one environment (width "
                f"{width_of(first.environment)}) gave other bits.\n"
                "Steady it with @pytest.mark.deterministic, or pass bitwise=False."
            )


def is_rounding(found: Difference) -> bool:
    """A spread that takes half of the digits is more than another order of summation explains."""
    limits = float_format(found.dtype)
    if found.problem or limits is None or found.allowance == EXACT:
        return False
    return found.largest_error <= math.sqrt(limits.eps) * found.magnitude


def threading_bug(run: Observation, failures: list[Difference], advice: str) -> GoldenError:
    lines = [
        f"{run.name!r} depends on the width by more than rounding explains: a likely threading "
        f"bug. At width {width_of(run.environment)}:",
        *difference_lines(run.name, failures, "reference", traced=run.entry.trace),
        advice,
    ]
    return GoldenError("\n".join(lines))


def widen(array: StoredArray, found: Difference, defaults: Defaults) -> None:
    """Store four times the spread as the array's tolerance, where that is more than it has."""
    current = resolve(array.dtype, array.magnitude, {}, defaults, array.tolerance)
    calibrated = array.tolerance is not None and array.tolerance.source != SOURCE
    if calibrated and found.tolerated:
        return
    if calibrated or _MARGIN * found.largest_error > current.atol:
        atol = max(widest(current), round_up(_MARGIN * found.largest_error))
        array.tolerance = Allowance(SOURCE, atol)
