"""The geometry of the HTML page's charts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_numgold.compare.records import Difference, Picture
from pytest_numgold.report.differences import point_name

WIDTH, HEIGHT = 320, 128
_SHADES = 6
_ULP_LABELS = (
    "0",
    "1",
    "4",
    "16",
    "64",
    "256",
    "1k",
    "4k",
    "16k",
    "64k",
    "256k",
    "1M",
    "4M",
    "more",
)


class Bar(NamedTuple):
    x: float
    width: float
    height: float
    label: str
    title: str
    failed: bool = False


def heat_map(picture: Picture) -> list[str]:
    """A path of unit squares for each shade. Shades are a factor of 4 apart, darkest first."""
    top = largest_error(picture)
    paths = [""] * _SHADES
    for y, row in enumerate(picture.errors):
        for x, error in enumerate(row):
            if error:
                shade = int((math.log(top) - math.log(error)) / math.log(4))
                paths[min(_SHADES - 1, shade)] += f"M{x} {y}h1v1h-1z"
    return paths


def largest_error(picture: Picture) -> float:
    return max(map(max, picture.errors))


def error_curve(picture: Picture) -> list[Bar]:
    [errors], top = picture.errors, largest_error(picture)
    return _bars([(error / top, "", f"{error:.3g}", True) for error in errors])


def ulp_histogram(picture: Picture) -> list[Bar]:
    top = math.log1p(max(picture.ulps))
    return _bars(
        [
            (math.log1p(number) / top, label, f"{number:,} elements", label != "0")
            for label, number in zip(_ULP_LABELS, picture.ulps, strict=True)
        ]
    )


def error_by_layer(differences: Sequence[Difference]) -> list[Bar]:
    """On a log scale from 1e-10 to 1 of each point's magnitude."""
    bars = []
    for found in differences:
        error = 1.0 if found.problem else found.relative_error
        height = min(1.0, max(0.02, 1 + math.log10(error) / 10)) if error else 0.0
        bars.append((height, "", f"{point_name(found.path)}: {error:.1e}", found.failed))
    return _bars(bars)


def _bars(values: Sequence[tuple[float, str, str, bool]]) -> list[Bar]:
    step = WIDTH / len(values)
    return [
        Bar(round(i * step, 2), round(step * 0.9, 2), round(height * HEIGHT, 1), label, title, bad)
        for i, (height, label, title, bad) in enumerate(values)
    ]
