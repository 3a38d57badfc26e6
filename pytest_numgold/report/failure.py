"""Words the message of a failed `assert_golden`."""

from pytest_numgold.compare.differences import Difference, Pattern
from pytest_numgold.compare.rounding import could_be_rounding, looks_like_rounding
from pytest_numgold.compare.tolerance import EXACT
from pytest_numgold.environment.accelerators import gpu_health
from pytest_numgold.environment.fields import (
    INDUCTOR_AUTOTUNES,
    TUNABLE_OP_TUNES,
    XLA_AUTOTUNES,
    Environment,
)
from pytest_numgold.environment.matching import Drift, on_accelerator, usual_width, width_of
from pytest_numgold.environment.suspects import new_tf32_switches
from pytest_numgold.moved import Judgement
from pytest_numgold.report import words
from pytest_numgold.report.commands import mv_command
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.report.evidence import evidence, gpu_draws_text, within_variation_text
from pytest_numgold.report.explanations import EXPLAIN_ADVICE, VARIATION_CURES, WHY_ADVICE
from pytest_numgold.results import Against, BaseVerdict, Check, Reason, Rename
from pytest_numgold.values.files import UNDECODED

# Each failure names this many changed fields of the environment. The summary lists the rest.
_MOST_FIELDS = 3
# TF32 keeps 10 bits of each of two factors.
_TF32_TOLERANCE = 2e-3
_AUTOTUNER_CURES = {
    INDUCTOR_AUTOTUNES: ("torch.compile", "TORCHINDUCTOR_DETERMINISTIC=1"),
    TUNABLE_OP_TUNES: ("TunableOp", "PYTORCH_TUNABLEOP_TUNING=0"),
    XLA_AUTOTUNES: ("XLA", "XLA_FLAGS=--xla_gpu_autotune_level=0"),
}
_RACE_ADVICE = (
    "If another run gives other bits, they vary as under atomic additions, and can't be bitwise: "
    "use deterministic mode, or pass bitwise=False."
)
# Pixels and audio samples are stored in these types.
_SAMPLE_DTYPES = ("int8", "uint8", "int16", "uint16")


def missing_text(name: str, file: str, move: Rename | None = None) -> str:
    return "\n".join([f"there is no golden {name!r} in {file}", *missing_advice(move)])


def missing_advice(move: Rename | None) -> list[str]:
    """Say how to record a missing golden, or how to move the one that a rename left behind."""
    if move is None:
        return ["Next: record it with --regen-goldens, and commit the goldens folder."]
    if move.is_shift:
        return [_shift_advice(move)]
    command = f"  {mv_command([move])}"
    return ["Next: an unused golden has this value. If the test was renamed, move it:", command]


def _shift_advice(move: Rename) -> str:
    return (
        f"Next: this is the value of the golden of {move.old}, as when numbered ids have shifted. "
        "If so, run the `numgold mv` line of the summary."
    )


def failure_text(check: Check, *, is_explained: bool = False) -> str:
    failures = check.failures
    other = other_value(check)
    lines = [
        headline(check),
        *base_lines(check),
        *_drift_lines(check),
        *difference_lines(check.name, failures, other, traced=check.traced),
        *health_lines(check.environment, failures),
        *device_lines(check),
        *advice(check, is_explained=is_explained),
    ]
    return "\n".join(lines)


def other_width_text(check: Check) -> str:
    """Word a failure briefly, for the card that it shares with another width."""
    lines = difference_lines(check.name, check.failures, other_value(check), traced=check.traced)
    return "\n".join([headline(check), *lines])


def other_value(check: Check) -> str:
    """Return what a message calls the value that this one was compared with."""
    if check.method == "repeat":
        return "in an earlier run"
    return "base" if check.reason is Reason.BASE and check.reference_is_own else "golden"


def headline(check: Check) -> str:
    place = f"width {width_of(check.environment)}, {check.environment['device']}"
    if check.method == "repeat":
        return f"{check.name!r} varies from run to run ({place})"
    if check.method == "missing":
        return f"there is no golden {check.name!r}"
    if check.against and check.against.verdict is BaseVerdict.UNREPEATABLE:
        return (
            f"{check.name!r} varies from run to run: {check.against.base} doesn't repeat its own "
            f"bits, so it says nothing about the code ({place})"
        )
    if check.against and check.reason is Reason.BASE:
        mover = _mover(check.against)
        return f"{mover} moved the bits of {check.name!r} since {check.against.base} ({place})"
    return f"golden {check.name!r} failed the {check.method} check: {check.reason.value} ({place})"


def base_lines(check: Check) -> list[str]:
    """Tell what the base says of a value that failed against its stored golden."""
    if check.against is None or check.reason is Reason.BASE:
        return []
    if check.against.verdict is BaseVerdict.SAME:
        cause = "no library" if check.against.is_python else "no edit since"
        return [f"  {check.against.base} computes the same bits here, so {cause} moved them"]
    if check.against.verdict is BaseVerdict.WITHIN_VARIATION:
        return [f"  {within_variation_text(check.against.base)}"]
    if check.against.verdict is BaseVerdict.MOVED:
        mover = _mover(check.against)
        return [f"  {mover} moved its bits since {check.against.base}, but only within tolerance"]
    return []


def judged_text(found: Judgement) -> str:
    return f"{found.verdict.value}: {evidence(found)}"


def _accepted_advice(against: Against, regen: str) -> list[str]:
    """Say why a move fails although its bits were accepted."""
    reason = against.evidence or "it is larger than is usual, and no probe can run a report"
    return [
        f"Its bits were accepted, but that covers only rounding, and this move isn't shown to be "
        f"that ({reason}).",
        regen,
    ]


def _mover(against: Against) -> str:
    return "other libraries" if against.is_python else "the code"


def _drift_lines(check: Check) -> list[str]:
    fields = [words.change(*change) for change in check.drift[:_MOST_FIELDS]]
    if rest := check.drift[_MOST_FIELDS:]:
        fields[-1] += f"; the summary lists {len(rest)} more"
    return [f"  changed: {field}" for field in fields]


def known_drift(check: Check) -> Drift | None:
    """Return how the environment differs from the record's, or None if there is no record."""
    return None if check.reason is Reason.UNUSABLE_RECORD else check.drift


def health_lines(environment: Environment, failures: list[Difference]) -> list[str]:
    """Give the state of each GPU, if flipped bits point to faulty hardware."""
    suspected = any(each.cause is Pattern.FLIPPED_BITS for each in failures)
    return [f"  {line}" for line in gpu_health(environment)] if suspected else []


def device_lines(check: Check) -> list[str]:
    """Say what a GPU does otherwise, if that may be why a check failed."""
    if check.gpu_draws:
        return [gpu_draws_text(check.gpu_draws)]
    if check.allows_tf32:
        return []
    return tf32_lines(check.environment, check.failures, known_drift(check))


def tf32_lines(
    environment: Environment, failures: list[Difference], drift: Drift | None = None
) -> list[str]:
    """Say that TF32 is on, if it wasn't in the record and a float32 array is beyond tolerance."""
    switches = new_tf32_switches(environment, drift)
    if not switches or not any(x.beyond and x.dtype in ("float32", "complex64") for x in failures):
        return []
    cure = "Turn it off to rule it out"
    if all(map(_is_within_tf32_tolerance, failures)):
        cure = "Turn it off, or pass tol=2e-3"
    return [
        f"TF32 is on for {', '.join(switches)}, which keeps only 10 bits of each float32 factor. "
        f"{cure}."
    ]


def _is_within_tf32_tolerance(found: Difference) -> bool:
    if found.dtype != "float32" or found.problem or found.other_bits:
        return False
    return found.relative_error <= _TF32_TOLERANCE


def advice(check: Check, *, is_explained: bool) -> list[str]:
    """Say what to do next about a failed check. `is_explained` is for `--golden-explain`."""
    failures = check.failures
    why = [] if is_explained else [WHY_ADVICE]
    if check.move or check.method == "missing":
        return missing_advice(check.move)
    if check.method == "repeat" or _has_varied(check):
        return [VARIATION_CURES if is_explained else f"Next: {EXPLAIN_ADVICE} {VARIATION_CURES}"]
    widths = ",".join(map(str, dict.fromkeys(check.recorded_widths)))
    at_widths = f" --widths {widths}" if "," in widths else ""
    regen = f"If the change is intended, record it with --regen-goldens{at_widths}."
    if check.against and check.against.is_accepted and check.reason is Reason.BASE:
        return _accepted_advice(check.against, regen)
    if check.method == "tolerance":
        return [*_integer_advice(failures), *why, regen]
    within = all(each.tolerated for each in failures)
    verdict = "It would fail the tolerance too."
    if within:
        verdict = "It would pass the tolerance, but a real bug can be that small too."
    if not check.reference_is_own:
        verdict += " (Errors are against the reference, which another environment recorded.)"
    if not within:
        return [verdict, *why, regen]
    accept = (
        "If you know why the bits moved, and mean them to, keep the reference and accept them "
        f"with --accept-goldens{at_widths}; or replace the reference with "
        f"--regen-goldens{at_widths}."
    )
    if check.reason is not Reason.RECORDED:
        return [verdict, *why, accept]
    unseen = unseen_cause_advice(check.environment, failures)
    return [verdict, *unseen, *why, accept]


def _has_varied(check: Check) -> bool:
    """Tell whether the runs for `--golden-against` have shown why a check fails."""
    verdict = check.against.verdict if check.against else None
    is_slight = verdict is BaseVerdict.WITHIN_VARIATION and check.method == "bitwise"
    return verdict is BaseVerdict.UNREPEATABLE or (
        is_slight and all(found.tolerated for found in check.failures)
    )


def _integer_advice(failures: list[Difference]) -> list[str]:
    """Point to `atol` where small integers are one level off."""
    for found in failures:
        if found.path.endswith(UNDECODED):
            continue  # no tolerance applies to the bytes of a file
        if found.dtype in _SAMPLE_DTYPES and found.allowance == EXACT and found.largest_error == 1:
            return [
                "Integers are compared exactly. If these are rounded floats, as pixels and audio "
                "samples are, allow for that with atol=."
            ]
    return []


def unseen_cause_advice(environment: Environment, failures: list[Difference]) -> list[str]:
    """Say what else may have moved the last bits, when the environment is a recorded one."""
    if not failures or any(found.problem for found in failures):
        return []
    errors = [(found.largest_error, found.magnitude, found.dtype) for found in failures]
    may_race = on_accelerator(environment) or usual_width(environment) != 1
    race = []
    if may_race and all(could_be_rounding(*error) for error in errors):
        race = [_RACE_ADVICE]
    if not all(looks_like_rounding(*error) for error in errors):
        return race
    advice = [
        f"{tuner} chooses GPU kernels by timing, so its bits can differ between processes. "
        f"Start with {cure}, or pass bitwise=False."
        for field, (tuner, cure) in _AUTOTUNER_CURES.items()
        if environment.get(field)
    ]
    advice.append(
        "If your code hasn't changed, the cause may be missing from the environment: add a package "
        "with golden_packages, or anything else with the hook pytest_numgold_environment."
    )
    return advice + race
