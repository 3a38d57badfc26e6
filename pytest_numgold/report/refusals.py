"""Words the reasons for which a recording refuses a value."""

from collections.abc import Sequence

from pytest_numgold.compare.differences import Difference
from pytest_numgold.environment.matching import width_of
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.store.staged import StagedCapture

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
        advice,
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
