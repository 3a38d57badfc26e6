"""These sentences give the evidence for a verdict, and say what a comparison couldn't do."""

from collections.abc import Sequence

from pytest_numgold.environment.matching import Drift
from pytest_numgold.moved import Example, Ground, Judgement, MovedValue, Unreached, Verdict
from pytest_numgold.report import words

REPORT_FORM = (
    "Next: build the base, run its tests with --golden-report base.json, and then check this "
    "revision on the same machine with --golden-against base.json."
)
UNREACHED = "it didn't reach the assertion"
OTHER_FORMAT = "the two store it in other formats; record it again with --regen-goldens"
VARIATION = "it has other bits in another run"
NO_LINE = "Some values moved in a library alone, or in a line that binds no array or float."
SHALLOW_CLONE = (
    "This clone is shallow, so the golden may be older than its first commit. "
    "Run `git fetch --unshallow`."
)

_LONGEST_DRIFT = 300  # characters, which is about five fields
_LONGEST_ELEMENT = 60
_PLACES = {
    Unreached.IMPORTS: "what its modules compute on import",
    Unreached.PROGRAMS: "the programs that it starts",
    Unreached.XLA: "XLA",
    Unreached.GPU: "the GPU",
    Unreached.NARROW_TYPES: "16-bit types outside torch",
}
_WITHOUT_FIGURES = {
    Ground.SAME_NUMBERS: "it has the same numbers, in another type or with another sign of zero",
    Ground.SHAPE: "{} has another shape or key",
    Ground.CONTENTS: "{} has other contents",
    Ground.NOT_FINITE: "{} has NaNs or infinities in other places",
    Ground.UNSTEADY_FORM: "{} has another shape or other contents, but so it has under a probe",
    Ground.NO_PROBE: "no probe got as far as the value, so its noise is unknown",
    Ground.NAMES: "it has other keys or labels, but the same numbers",
    Ground.STOPPED_REPEATING: "it differs from run to run, but repeats on the base",
    Ground.OUTCOME: "the test ends in another way",
    Ground.UNCOMPARED: "only tests that can't run on the base reach it, so it wasn't compared",
    Ground.UNFINISHED: "the search ended before its verdict",
}
_DOUBTS = {
    Ground.TOO_NEAR: ", which is too near to tell",
    Ground.SATURATED: ", which leaves too little of it to tell",
    Ground.FLIPPED: ", and a probe flipped a branch with a like effect",
    Ground.FEW_ELEMENTS: ", in too few elements to tell",
    Ground.OTHER_INPUTS: ", but the two versions gave the library other rounded inputs",
}


def evidence(found: Judgement) -> str:
    """Return the figures that a verdict rests on, and what stopped it if it is undecided."""
    label = f"its part {found.path}" if found.path else "it"
    if found.ground in _WITHOUT_FIGURES:
        return _WITHOUT_FIGURES[found.ground].format(label)
    if found.ground is Ground.DTYPE:
        return f"{label} was {found.dtypes[0]} and is {found.dtypes[1]}"
    text = f"{label} moved by {found.move:.1e} of its size"
    errors = f"was {found.before:.1e} of that size and is {found.after:.1e}"
    if found.ground is Ground.LAST_BITS:
        return f"{text}, in its last bits only"
    if found.ground is Ground.INTEGERS:
        return f"{text}, in integers that rounding doesn't move so far"
    if found.ground is Ground.UNREACHED:
        places = " or ".join(_PLACES[place] for place in found.unreached)
        return f"{text}, which may be noise, since no probe reaches {places}"
    if found.ground is Ground.KERNEL:
        doubt = _DOUBTS[Ground.TOO_NEAR] * (found.verdict is Verdict.UNDECIDED)
        return f"{text}; float64 doesn't reach a kernel, and the noise around it {errors}{doubt}"
    if found.apart is not None:
        text += f", and by {found.apart:.1e} in float64"
        if found.verdict is not Verdict.CHANGED and found.ground is not Ground.OTHER_INPUTS:
            text += f"; its error against float64 {errors}"
    elif found.before or found.after:
        text += f"; its rounding noise {errors}"
    elif found.verdict is Verdict.CHANGED:
        text += ", and rounding doesn't move it at all"
    return text + _DOUBTS.get(found.ground, "")


def example_text(example: Example | MovedValue) -> str:
    """Return the old and the new value of the element that moved most."""
    place = example.path + (words.index(tuple(example.index)) if example.index else "")
    old, new = (words.clipped(str(x), _LONGEST_ELEMENT) for x in (example.old, example.new))
    return f"{place or 'it'} was {old} and is {new}"


def tolerance_text(tol: float, floor: float | None) -> str:
    return f"tol={tol:g}" + (f", floor={floor:g}" if floor else "")


def library_text(name: str, there: str, here: str) -> str:
    return f"{name} {there} -> {here}" if there != here else f"{name} {here} in both"


def libraries_text(libraries: Sequence[str]) -> str:
    return f"Of the libraries that these tests load, these differ: {', '.join(libraries)}."


def no_mix_text(base: str) -> str:
    return (
        f"No mix of the edits since {base} gives all of the move. Code or data that git ignores, "
        "or a submodule, may have changed."
    )


def broken_mix_text(trouble: str) -> str:
    return f"A mix of the two versions was left out, since {trouble}."


def out_of_time_text(seconds: float) -> str:
    return (
        f"The search stopped at its limit of {seconds:.0f} s, so more may be to blame. Select "
        "fewer tests, or name a nearer base."
    )


def stale_text(staleness: str) -> str:
    return f"The tests didn't run the present source: {staleness}."


def uncommitted_golden_text(test: str) -> str:
    return (
        f"The golden of {test} has changed since its last commit, so edits from before it was "
        "recorded may be named too."
    )


def cant_run_text(base: str, cause: str) -> str:
    return f"--golden-against can't run the code of {base}: {cause}"


def uncompared_text(base: str, problem: str) -> str:
    return f"it wasn't compared with {base}: {problem.splitlines()[-1]}"


def other_environment_text(report: str, changes: Drift) -> str:
    return (
        f"{report} was made in another environment ({_fields(changes)}), so its bits say nothing "
        "about the code. Make it again on this machine, with the same libraries and widths."
    )


def no_rerun_text(details: str) -> str:
    return "it couldn't run again: " + (details or "it didn't get as far")


def not_computed_text(base: str, details: str) -> str:
    return f"{base} doesn't compute it ({details or 'the assertion is new'})"


def base_varies_text(base: str) -> str:
    return f"{base} doesn't repeat its own bits"


def same_bits_text(base: str) -> str:
    return f"{base} computes the same bits here"


def within_variation_text(base: str) -> str:
    return f"{base} computes the same here, but for last bits that vary from run to run"


def beyond_at_base_text(name: str, test: str, base: str) -> str:
    return f"{name!r} of {test} is beyond its tolerance at {base} too."


def passing_width_text(width: int, evidence: str) -> str:
    return f"it passes at width {width}, and {evidence}"


def gpu_draws_text(when: str) -> str:
    subject = {
        "here": "The test draws",
        "perhaps here": "This test or an earlier one draws",
        "in the recording": "At the recording, the test drew",
    }
    return (
        f"{subject[when]} random numbers on a GPU, as dropout does there, and one seed gives other "
        "numbers on each kind of device. Draw them on the CPU and move them, put the model in "
        "eval(), or give each device a golden of its own, with the device as a parameter."
    )


def drift_text(changes: Drift) -> str:
    if not changes:
        return ", so the cause is outside git, and no field of the environment shows it"
    return f", and the nearest record differs in {words.clipped(_fields(changes), _LONGEST_DRIFT)}"


def _fields(changes: Drift) -> str:
    return ", ".join(f"{name} {old or 'unset'} -> {new or 'unset'}" for name, old, new in changes)
