"""What to say of a tolerance that would pass nearly anything."""

from collections.abc import Iterator, Sequence

from pytest_numgold.compare.records import Allowance, Blindness, Difference
from pytest_numgold.compare.tolerance import allowed_at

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


def blind_text(label: str, blindness: Blindness, allowance: Allowance, magnitude: float) -> str:
    allowed = allowed_at(allowance, magnitude)
    return (
        f"the tolerance of {label} allows {allowed:.2g} ({allowance.source}) in values of up to "
        f"{magnitude:.2g}, {_CURES[blindness]}"
    )


def blind_check_texts(name: str, differences: Sequence[Difference]) -> Iterator[str]:
    """One for each kind of blindness, since a value may have hundreds of arrays."""
    for kind in Blindness:
        if blind := [x for x in differences if x.blindness is kind]:
            first, *others = blind
            assert first.allowance is not None
            label = name + first.path + (f" (and {len(others)} more)" if others else "")
            yield blind_text(label, kind, first.allowance, first.magnitude)
