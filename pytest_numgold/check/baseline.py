"""These functions check a value against the bits that a base computes on this machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from pytest_numgold.check.context import Settings
from pytest_numgold.compare.differences import Difference
from pytest_numgold.compare.rounding import looks_like_rounding
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment.fields import Environment
from pytest_numgold.environment.matching import drift
from pytest_numgold.environment.suspects import by_suspicion
from pytest_numgold.results import Against, BaseVerdict, Check, GoldenRevision, Reason
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.staged import StagedCapture


class BaseValue(NamedTuple):
    """This is what a base computes for one assertion."""

    digests: Mapping[str, str]
    environment: Environment
    arrays: Golden  # for a report, which has none, the stored golden stands in


def excuse(
    golden: GoldenRevision | None,
    old_golden: GoldenRevision | None,
    *,
    may_vary: bool,
    is_computed: bool,
    is_expected: bool,
) -> BaseVerdict | None:
    """Return why a value isn't compared with the base, or None if it is.

    `may_vary` is for a report, whose digests say nothing of a value that varies.
    `old_golden` is its golden at the base. `is_computed` says whether the base gave the value, and
    `is_expected` whether it should have.
    """
    if may_vary:
        return BaseVerdict.VARIES
    if old_golden and (golden is None or golden.reference != old_golden.reference):
        return BaseVerdict.RERECORDED
    if not (is_computed or is_expected):
        return BaseVerdict.NEW
    return None


def is_accepted(golden: GoldenRevision | None, old_golden: GoldenRevision | None) -> bool:
    """Tell whether new bits were accepted since the base, so that rounding may have moved them."""
    if golden is None:
        return False
    if old_golden is None:
        return golden.accepted is not None
    has_other_bits = any(old_golden.bits.get(name, x) != x for name, x in golden.bits.items())
    return has_other_bits or golden.accepted != old_golden.accepted


def with_same_bits(check: Check, against: Against) -> Check:
    if not check.passed:
        return replace(check, against=against)
    return replace(
        check, method="bitwise", reason=Reason.BASE, against=against, drift=[], known_bits=False
    )


def with_other_bits(
    check: Check,
    against: Against,
    capture: StagedCapture,
    own: Golden,
    base: BaseValue,
    settings: Settings,
) -> Check:
    """Return the check of a value that has other bits than the base's. `own` has its arrays."""
    same = {x for x, digest in capture.digests.items() if digest == base.digests.get(x)}
    is_report = isinstance(settings.against, Path)
    comparison = Comparison(
        rules=capture.rules,
        defaults=settings.defaults,
        mixed_dtypes=is_report and capture.case is not None,
        pictures=settings.report is not None,
        advises=False,
        traced=check.traced,
    )
    differences = comparison.run(own.sources, base.arrays.references, same=same)
    if against.is_accepted and is_report and all(map(_is_near, differences)):
        return replace(check, against=replace(against, verdict=BaseVerdict.ACCEPTED))
    # Rounding mustn't take the blame for a failure beyond tolerance.
    if not all(x.tolerated for x in check.differences) and all(x.tolerated for x in differences):
        return replace(check, against=against)
    return replace(
        check,
        method="bitwise",
        reason=Reason.BASE,
        passed=False,
        against=against,
        drift=by_suspicion(drift(base.environment, capture.environment)),
        differences=differences,
        reference_is_own=not is_report,
        known_bits=False,
        points=[x.path for x in own.entry.arrays] if check.traced and settings.report else [],
    )


def _is_near(found: Difference) -> bool:
    """Tell whether an array is as near its golden as rounding usually leaves it.

    A report can't be run under the probes, so only the size of the move can speak for it.
    """
    return found.tolerated and looks_like_rounding(
        found.largest_error, found.magnitude, found.dtype
    )
