"""These remarks say what a calibration measured, and what no tolerance cures."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_numgold.compare.diagnosis import cures
from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.equivalences import BuiltIn
from pytest_numgold.compare.findings import Finding
from pytest_numgold.compare.tolerance import widest
from pytest_numgold.compare.values import Reference
from pytest_numgold.environment.matching import width_of
from pytest_numgold.report import words
from pytest_numgold.report.explanations import culprits_text
from pytest_numgold.report.notices import growth_text
from pytest_numgold.results import Note
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import FloatFormat

# An allowance counts as wider than the default from this factor on, which is beyond rounding it up.
_WIDER = 1.2
# From this share of the magnitude, an allowance checks little.
_BLIND = 0.1
# Half of a 16-bit type's digits are few, and an allowance is several times the noise.
_NARROW_MARGIN = 4


class Remark(NamedTuple):
    """This is one thing to say of an array. Of several of one kind, the largest is said."""

    kind: str
    text: str
    size: float = 0.0
    is_warning: bool = False


UNDER_LAUNCHER = (
    "not calibrated, since a probe can't take a rank's place: the new goldens have the default "
    "tolerance. Check them with another run."
)
TOO_FEW_PROBES = Remark("few", "not calibrated: too few probes ran")
ONE_DIRECTION = Remark("one", "measured with one direction of rounding, which overstates the noise")


def in_one_note(remarks: Sequence[Remark]) -> Iterator[Note]:
    """Join the remarks on a value. A model has hundreds of arrays, so one speaks for its kind."""
    kinds: dict[str, list[Remark]] = {}
    for remark in sorted(remarks, key=lambda x: (not x.is_warning, -x.size)):
        kinds.setdefault(remark.kind, []).append(remark)
    texts = []
    for first, *rest in kinds.values():
        likewise = f" (likewise {words.count(len(rest), 'more array')})" if rest else ""
        texts.append(first.text.rstrip(".") + likewise)
    if texts:
        yield Note("; ".join(texts), is_warning=any(remark.is_warning for remark in remarks))


def _warning(kind: str, text: str, size: float = 0.0) -> Remark:
    return Remark(kind, text, size, is_warning=True)


def unreached_programs(programs: Sequence[str]) -> Remark:
    return _warning(
        "programs",
        f"no probe reaches the program {', '.join(programs)}, so its noise wasn't measured. If it "
        "is larger than the default tolerance, pass tol=",
    )


def with_tf32(switches: Sequence[str]) -> Remark:
    return Remark("tf32", f"the noise was measured with TF32 on ({', '.join(switches)})")


def unsteady_shape(label: str, path: str) -> Remark:
    ignore = f", or pass ignore=[{cures.quoted_key(path)}]" if path else ""
    return _warning(
        "shape",
        f"rounding changes the shape or dtype of {label}, as with adaptive steps, so it will fail "
        f"on other machines. Assert it at fixed points{ignore}.",
    )


def convention(label: str, path: str, rule: BuiltIn) -> Remark:
    return _warning(
        repr(rule),
        f"rounding changes {label} in a way that {rule!r} accepts, so it may fail on other "
        f"machines. Pass {cures.keyword('compare', path, rule)}",
    )


def moved_integers(label: str, path: str, moved: float, magnitude: float) -> Remark:
    text = (
        f"rounding changes {label}, whose integers are compared exactly, so it may fail on other "
        "machines. For tokens or labels, assert the scores that chose them"
    )
    # An allowance that covers much of their range would pass anything.
    if 2 * moved <= max(2, _BLIND * magnitude):
        text += f"; for a count or for pixels, pass {cures.keyword('atol', path, round(2 * moved))}"
    return _warning("integers", text)


def threshold(label: str) -> Remark:
    text = f"{label} sits on a threshold that a probe crossed; that jump is ignored"
    return Remark("threshold", text)


def not_finite(label: str) -> Remark:
    return Remark("not finite", f"{label} not calibrated: a probe gave NaN or infinity")


def unexplained_spread(label: str) -> Remark:
    return Remark("spread", f"{label} not calibrated: its runs differ by more than rounding")


def unmoved(label: str) -> Remark:
    return Remark(
        "unmoved",
        f"{label} not calibrated: no probe moved it, but they don't reach all of its code",
    )


def variation(label: str, width: int | str, error: float) -> Remark:
    return Remark("varies", f"{label} varies from run to run at width {width}, by {error:.2g}")


def variation_note(
    run: StagedCapture, share: float, findings: Sequence[Finding], is_cured: bool
) -> Note:
    """Say that a value can't be bitwise, and why."""
    text = (
        f"{run.name} can't be bitwise at width {width_of(run.environment)} on "
        f"{run.environment['device']}: it varies from run to run by {share:.1g} of its size, so it "
        "is checked by tolerance"
    )
    if findings:
        text += f". The cause is {culprits_text(findings)}"
    if is_cured:
        text += ". With the marker deterministic, which was tried, its bits repeat"
    return Note(text, is_warning=True)


def given_tolerance(label: str, measured: Allowance) -> Remark:
    return Remark(
        "given",
        f"{label} keeps the tolerance that its test gives; without that, calibration would allow "
        f"{widest(measured):.2g}",
    )


def sampled(label: str, atol: float, magnitude: float, samples: int, false_alarms: float) -> Remark:
    return Remark(
        "sampled",
        f"rounding errors grow large in {label}, as in a chaotic run or a solver that stops early. "
        f"From {samples} more samples it may be off by {atol:.2g}, for about 1 false alarm in "
        f"{1 / false_alarms:,.0f} if its noise is normal",
        atol / magnitude,
    )


def on_allowance(
    label: str, measured: Allowance, reference: Reference, usual: float, limits: FloatFormat
) -> Iterator[Remark]:
    """Yield how a measured allowance compares with `usual`, the default one."""
    magnitude = reference.magnitude
    most = widest(measured)
    is_wider = most > _WIDER * usual
    tol = most / magnitude if magnitude else math.inf
    half_the_digits = math.sqrt(limits.eps) * (_NARROW_MARGIN if limits.is_narrow else 1)
    if measured.region:
        yield _warning(
            "region",
            f"{label}{words.region(measured.region)} is far noisier than the rest, and may be off "
            f"by {measured.region_atol:.2g}; the other elements by {most:.2g}",
        )
    elif measured.near_zero:
        yield _warning(
            "zero",
            f"{label} is zero but for rounding, so zeros pass: other machines check only that it "
            f"stays within {most:.2g}",
        )
    elif measured.growth:
        text = growth_text(label, measured, magnitude, reference.source.shape)
        yield Remark("growth", text, tol, is_warning=tol > _BLIND)
    elif is_wider and most >= magnitude:
        yield _warning(
            "chaos",
            f"the noise of {label} is as large as its values, as in a chaotic system, so on other "
            "machines its check is empty but for a size limit. Assert an earlier step, or a "
            "statistic.",
        )
    elif is_wider and tol > half_the_digits:
        yield _warning(
            "digits",
            f"{label} widened to tol={tol:.2g}, which leaves under half of its digits. If it isn't "
            "that ill-conditioned, look for a set's order or a threading bug.",
            tol,
        )
    elif is_wider:
        small = f", with rtol={measured.rtol:g} for small elements" if measured.rtol else ""
        yield Remark("wider", f"{label} widened to tol={tol:.2g}{small}", tol)
    elif measured.cap is not None:
        # An atol near the smallest normal number only allows for flushing to zero.
        atol = f", atol={measured.atol:g}" if measured.atol > 100 * limits.tiny else ""
        yield Remark("tighter", f"{label} tightened to rtol={measured.rtol:g}{atol}")
