"""Words what a run says aloud although its tests passed."""

from collections.abc import Iterator, Sequence

from pytest_numgold.compare.differences import Allowance, Blindness, Difference
from pytest_numgold.compare.tolerance import allowed_at
from pytest_numgold.report import words
from pytest_numgold.results import Notice, TestRun, Topic

# The terminal shows this many notices about records, and a report all of them.
_MOST_REMARKS = 10
# A limit of up to this share of the magnitude still counts as a close check.
_TIGHT = 1e-3

_CURES = {
    Blindness.WIDE: (
        "so zeros or unrelated values of that size would pass. Narrow it; or, if the result should "
        "be zero, test its size with a plain assert."
    ),
    Blindness.NEAR_ZERO: (
        "because calibration found them to be zero but for rounding. So zeros pass, and only "
        "their size is checked."
    ),
    Blindness.OUTLIERS: (
        "so the largest elements hide the rest, where zeros would pass. Mask them or assert them "
        "apart, pass rtol= and atol=, or use --calibrate-goldens."
    ),
}


def notices_by_test(results: Sequence[TestRun]) -> list[tuple[str, Notice]]:
    """Return each notice with its test, once, however many widths have it."""
    return list(dict.fromkeys((x.test, notice) for x in results for notice in x.notices))


def notice_lines(results: Sequence[TestRun], *, strict: bool) -> Iterator[str]:
    notices = notices_by_test(results)
    if gaps := [(test, notice) for test, notice in notices if notice.is_gap]:
        tests = words.count(len(dict(gaps)), "test")
        advice = "" if strict else " (golden_strict = false lets this pass)"
        yield f"not checked in full, in {tests}{advice}:"
        for test, notice in gaps:
            yield from _lines(f"  {test}: ", notice)
    if old := [test for test, notice in notices if notice.topic is Topic.OLD_FORMAT]:
        yield (
            f"an earlier release stored only a part of {words.count(len(old), 'value')}, as in "
            f"{old[0]}. --regen-goldens adds the other parts, which doesn't count as a move."
        )
    remarks = [(test, notice) for test, notice in notices if notice.topic is Topic.RECORD]
    for test, notice in remarks[:_MOST_REMARKS]:
        yield from _lines(f"notice for {test}: ", notice)
    if len(remarks) > _MOST_REMARKS:
        yield f"and {len(remarks) - _MOST_REMARKS:,} more notices; --golden-report lists them"


def strict_failure_text(gaps: Sequence[Notice]) -> str:
    lines = (line for notice in gaps for line in _lines("  ", notice))
    return "\n".join(["golden_strict: this test wasn't checked in full", *lines])


def _lines(start: str, notice: Notice) -> Iterator[str]:
    yield start + notice.text
    if notice.command:
        yield f"    {notice.command}"


def blind_text(label: str, blindness: Blindness, allowance: Allowance, magnitude: float) -> str:
    """Say why an allowance would pass unrelated values, and what to do about it."""
    allowed = allowed_at(allowance, magnitude)
    return (
        f"the tolerance of {label} allows {allowed:.2g} ({allowance.source}) in values of up to "
        f"{magnitude:.2g}, {_CURES[blindness]}"
    )


def growth_text(label: str, allowance: Allowance, magnitude: float, shape: tuple[int, ...]) -> str:
    """Say how far along an axis a value with growing noise is still checked closely."""
    growth = allowance.growth
    assert growth is not None
    steps = list(zip(growth.stops, growth.atols, strict=True))
    tight = [(stop, atol) for stop, atol in steps if atol <= _TIGHT * magnitude]
    stop, atol = tight[-1] if tight else steps[0]
    return (
        f"the noise of {label} grows along axis {growth.axis}, so other machines check it to "
        f"within {atol:.2g} up to step {stop - 1:,} of {shape[growth.axis]:,}, and at the end only "
        f"to within {allowance.atol:.2g}"
    )


def blind_check_texts(name: str, differences: Sequence[Difference]) -> Iterator[str]:
    """Yield one text for each kind of blindness, since a value may have hundreds of arrays."""
    for kind in Blindness:
        if blind := [x for x in differences if x.blindness is kind]:
            first, *others = blind
            assert first.allowance is not None
            label = name + first.path + (f" (and {len(others)} more)" if others else "")
            yield blind_text(label, kind, first.allowance, first.magnitude)
