"""Checking a value against the bits that a base computes on this machine."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pytest_numgold.check.context import Settings
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment.fields import Environment
from pytest_numgold.environment.matching import Drift, drift
from pytest_numgold.environment.suspects import by_suspicion
from pytest_numgold.results import Against, BaseVerdict, Check, GoldenRevision, Reason
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.staged import StagedCapture

# A base that has given other bits in each of this many runs doesn't repeat.
MOST_RUNS = 3


class BaseValue(Struct, frozen=True, kw_only=True):
    """What one run of the base knows of one assertion."""

    digests: dict[str, str] | None = None  # None if it didn't get there, and empty if they vary
    environment: Environment = {}
    golden: GoldenRevision | None = None  # as the base has it
    problem: str | None = None  # why it didn't get there, although it should have


def verdict_of(
    digests: dict[str, str], golden: GoldenRevision | None, runs: Sequence[BaseValue]
) -> BaseVerdict:
    """Of a value with these digests and this golden, after one or more runs of the base."""
    base, bits = runs[-1], [run.digests for run in runs if run.digests is not None]
    if not digests or not all(bits):
        return BaseVerdict.VARIES
    accepted_there = base.golden.accepted if base.golden else None
    if golden and golden.accepted != accepted_there and (base.golden or bits):
        return BaseVerdict.ACCEPTED
    if base.golden and (golden is None or golden.was_recorded_since(base.golden)):
        return BaseVerdict.RERECORDED
    if not bits:
        return BaseVerdict.CANT_RUN if base.problem else BaseVerdict.NEW
    if digests in bits:
        return BaseVerdict.SAME
    return BaseVerdict.UNREPEATABLE if bits[1:] and bits[-1] != bits[-2] else BaseVerdict.MOVED


def is_settled(verdict: BaseVerdict, runs: Sequence[BaseValue]) -> bool:
    """The code is to blame only once the base has repeated itself."""
    if len(runs) >= MOST_RUNS:
        return True
    if verdict is BaseVerdict.MOVED:
        return len(runs) > 1 and runs[-1].digests in (None, runs[-2].digests)
    if verdict is BaseVerdict.CANT_RUN:
        return len(runs) > 1
    return verdict is not BaseVerdict.UNREPEATABLE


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
    base: BaseValue,
    arrays: tuple[Golden, Golden],
    settings: Settings,
) -> Check:
    """`arrays` are the value's and the base's. For a report's, the stored golden stands in."""
    own, other = arrays
    same = {x for x, digest in capture.digests.items() if digest == (base.digests or {}).get(x)}
    is_report = isinstance(settings.against, Path)
    comparison = Comparison(
        rules=capture.rules,
        defaults=settings.defaults,
        mixed_dtypes=is_report and capture.case is not None,
        pictures=settings.report is not None,
        advises=False,
        traced=check.traced,
    )
    differences = comparison.run(own.sources, other.references, same=same)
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


def other_environment_text(label: str, changes: Drift) -> str:
    fields = ", ".join(f"{name} {old or 'unset'} -> {new or 'unset'}" for name, old, new in changes)
    return (
        f"{label} was made in another environment ({fields}), so its bits say nothing about the "
        "code. Make it again on this machine, with the same libraries and widths."
    )
