"""Words the reasons for which a recording refuses a value."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from pytest_numgold.compare.differences import Difference
from pytest_numgold.compare.findings import Explanation, Finding
from pytest_numgold.environment.matching import width_of
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.report.evidence import gpu_draws_text
from pytest_numgold.report.explanations import explanation_lines
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.keys import keys_for

_MOST_KEYS = 10  # where more parts vary, it is the result itself that does
CALIBRATION_ADVICE = (
    "Next: calibration can tell rounding noise from a bug, so record with --calibrate-goldens. "
    "If the difference is expected, pass tol= or floor= to cover it."
)


def absent_case_advice(first_case: str | None) -> str:
    """Say what to do if a case has moved, and the case that gives the reference didn't run."""
    return (
        f"Next: if the change is intended, record the test where the case {first_case!r} runs too, "
        "or delete its golden with numgold rm."
    )


def disagreement_text(
    run: StagedCapture, first_case: str | None, failures: list[Difference], advice: str
) -> str:
    """Say how a later case differs from the one that gives the reference."""
    lines = [
        f"{run.name!r} of the case {run.case!r} disagrees with the case {first_case!r}, which "
        f"gives the reference. At width {width_of(run.environment)}:",
        *difference_lines(run.name, failures, "reference", traced=run.entry.trace),
        gpu_draws_text("here") if run.entry.has_gpu_draws else advice,
    ]
    return "\n".join(lines)


def variation_text(
    run: StagedCapture, paths: Collection[str], findings: Sequence[Finding], is_cured: bool
) -> str:
    """Say that a value varies from run to run in these parts, and what may cure that."""
    lines = [
        f"{run.name!r} varies from run to run: two runs in one environment (width "
        f"{width_of(run.environment)}) gave other bits."
    ]
    lines += explanation_lines(Explanation([replace(x, cure=None) for x in findings]))
    keys = keys_for(sorted(paths), {*run.digests, *paths})
    if 0 < len(keys) <= _MOST_KEYS:
        lines.append(
            f"If what varies is no result, as a time or an address isn't, add ignore={keys!r}."
        )
    advice = "If it draws random numbers, seed them, as the marker deterministic does."
    if is_cured:
        advice = "Add the marker deterministic, which was tried and worked."
    lines.append(
        f"Next: {advice} If the variation is harmless, pass bitwise=False and a tolerance that "
        "covers it."
    )
    return "\n".join(lines)


def beyond_tolerance_text(run: StagedCapture, failures: list[Difference]) -> str:
    """Say that a value varies from run to run by more than its tolerance allows."""
    lines = [
        f"{run.name!r} varies from run to run by more than its tolerance allows. In another run:",
        *difference_lines(run.name, failures, "reference", traced=run.entry.trace),
        "Next: use deterministic mode, or pass a tolerance that covers the variation. Where the "
        "test gives none, --regen-goldens measures one.",
    ]
    return "\n".join(lines)


def left_out_text(name: str, widths: Sequence[int]) -> str:
    """Say that a value changed in a run which left out some of its test's widths."""
    return (
        f"{name!r} changed, but this run left out width {', '.join(map(str, widths))}, so the "
        "change may be a threading bug.\nNext: record the test at all of its widths, with "
        "--widths, and with no --lf, -k width or [width=N] that deselects one."
    )


def lost_numbers_text(label: str, command: str) -> str:
    """Say that a value isn't finite where its golden is. `command` deletes that golden."""
    return (
        f"{label} has NaNs or infinities in place of its golden's numbers, as after a run that "
        "diverged.\nNext: if they are intended, delete the golden and record it again:\n"
        f"  {command}"
    )
