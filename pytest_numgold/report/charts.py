"""Lays out the HTML page's charts. Places are fractions of the plot, from its lower left."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from pytest_numgold.compare.differences import UNPAIRED, Difference, Picture
from pytest_numgold.compare.pairing import point_to_blame
from pytest_numgold.report import words
from pytest_numgold.report.differences import point_name

# A heat map has this many shades, each for errors 4 times as small as the last.
_SHADES = 5
# These name the bins of `Picture.ulps`.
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
# A long trace is shown only around the point that is to blame.
_MOST_LAYERS = 40
# One tiny error must not squeeze all the others into the top of a chart.
_MOST_DECADES = 24
# The names of two axes must fit below a chart.
_LONGEST_NAME = 18


class Bar(NamedTuple):
    """Describes one bar of a chart."""

    height: float
    kind: str  # "within" or "beyond" its tolerance, or "nan"
    title: str


class Chart(NamedTuple):
    """Holds all that the template needs to draw a bar chart or a heat map."""

    caption: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    bars: Sequence[Bar] = ()
    limit: float | None = None
    # A heat map has columns and rows, and a path of unit squares for each kind and opacity.
    grid: tuple[int, int] | None = None
    cells: Sequence[tuple[str, float, str]] = ()


class LogScale:
    """Maps values to places on a logarithmic axis that spans whole decades."""

    def __init__(self, values: Sequence[float]) -> None:
        powers = [math.log10(x) for x in values if 0 < x < math.inf] or [0]
        self.high = math.ceil(max(powers) + 0.01)
        self.low = max(math.floor(min(powers) - 0.3), self.high - _MOST_DECADES)

    def place(self, value: float) -> float:
        if not value:
            return 0.0
        return round(min(1, max(0.01, (math.log10(value) - self.low) / (self.high - self.low))), 4)

    def ticks(self) -> list[tuple[float, str]]:
        powers = range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 4))
        return [((x - self.low) / (self.high - self.low), _power(x)) for x in powers]


def _power(exponent: int) -> str:
    return str(10**exponent) if 0 <= exponent < 4 else f"1e{exponent}"


def charts_of(found: Difference) -> list[Chart]:
    """Return a chart of where an array's errors lie, and one of how large they are."""
    if found.picture is None:
        return []
    place = _heat_map if len(found.picture.errors) > 1 else _error_curve
    return [place(found.picture), _ulp_histogram(found.picture, found.computed_in)]


def _index_ticks(length: int) -> list[tuple[float, str]]:
    indices = sorted({0, length // 2, length - 1})
    return [((x + 0.5) / length, f"{x:,}" if x < 10**7 else f"{x / 1e6:,.1f}M") for x in indices]


def _kinds(picture: Picture) -> dict[tuple[int, int], str]:
    """Return the kind of each cell that isn't within tolerance."""
    return dict.fromkeys(picture.beyond, "beyond") | dict.fromkeys(picture.non_finite, "nan")


def _error_curve(picture: Picture) -> Chart:
    [errors] = picture.errors
    kinds = _kinds(picture)
    limit = picture.limit or 0.0
    scale = LogScale([*errors, limit])
    bars = []
    for column, error in enumerate(errors):
        kind = kinds.get((0, column), "within")
        if kind == "nan":
            bars.append(Bar(1, kind, "NaN or infinity"))
        else:
            bars.append(Bar(scale.place(error), kind, f"{error:.3g}"))
    caption = "error by index"
    if picture.limit is None:
        caption += "; each element has its own tolerance"
    name, length = picture.axes[-1]
    title = re.sub(r"^axis \d+$", "index", words.clipped(name, 2 * _LONGEST_NAME))
    line = scale.place(limit) or None
    return Chart(caption, title, _index_ticks(length), scale.ticks(), bars, line)


def _heat_map(picture: Picture) -> Chart:
    """Draw the errors of a plane, in shades that are a factor of 4 apart."""
    top = max(map(max, picture.errors))
    kinds = _kinds(picture)
    paths: dict[tuple[str, float], str] = {}
    for y, row in enumerate(picture.errors):
        for x, error in enumerate(row):
            kind = kinds.get((y, x), "within")
            if kind == "nan":
                style = kind, 1.0
            elif error:
                shade = min(_SHADES - 1, int((math.log(top) - math.log(error)) / math.log(4)))
                style = kind, round(1 - 0.16 * shade, 2)
            else:
                continue
            paths[style] = paths.get(style, "") + f"M{x} {y}h1v1h-1z"
    (down, height), (across, width) = picture.axes
    where = f" at {picture.at}, the worst slice" if picture.at else ""
    if picture.over:
        where += f", the largest along {picture.over}"
    limit = "" if picture.limit is None else f", and the tolerance {picture.limit:.3g}"
    return Chart(
        f"error by place{where}: the strongest colour is {top:.3g}{limit}",
        f"{words.clipped(across, _LONGEST_NAME)} across, {words.clipped(down, _LONGEST_NAME)} down",
        _index_ticks(width),
        [(1 - place, text) for place, text in _index_ticks(height)],
        grid=(len(picture.errors[0]), len(picture.errors)),
        cells=[(*style, path) for style, path in paths.items()],
    )


def _ulp_histogram(picture: Picture, dtype: str | None) -> Chart:
    scale = LogScale([*picture.ulps, 1])
    count = len(_ULP_LABELS)
    bars = [Bar(scale.place(number), "count", f"{number:,} elements") for number in picture.ulps]
    x_ticks = [((i + 0.5) / count, _ULP_LABELS[i]) for i in (0, 2, 4, 6, 8, 10, 13)]
    y_ticks = [(place, text) for place, text in scale.ticks() if "-" not in text]
    caption = "elements by their error in ulps" + (f" of {dtype}" if dtype else "")
    return Chart(caption, "ulps, at most", x_ticks, y_ticks, bars)


class Layer(NamedTuple):
    """Describes the bar of one point of a trace."""

    name: str
    length: float
    limit: float | None
    kind: str
    text: str


class Layers(NamedTuple):
    """Holds the chart of a trace, with a bar for each point."""

    rows: list[Layer]
    ticks: list[tuple[float, str]]
    before: int  # how many points are left out at either end
    after: int


def error_by_layer(points: Sequence[str], differences: Sequence[Difference]) -> Layers:
    """Chart each point's error over its magnitude. A point with no record has the same bits."""
    found = {each.path: each for each in differences}
    paths = list(dict.fromkeys([*points, *found]))
    failed = [each for each in differences if each.failed]
    first, blamed = (paths.index(x.path) for x in (failed[0], point_to_blame(failed)))
    start = max(0, min(first, blamed) - 2, blamed - _MOST_LAYERS // 3)
    shown = paths[start : start + _MOST_LAYERS]
    sizes = [(x.relative_error, _relative_limit(x)) for x in differences]
    scale = LogScale([size for pair in sizes for size in pair])
    rows = [_layer(path, found.get(path), scale) for path in shown]
    return Layers(rows, scale.ticks(), start, len(paths) - start - len(shown))


def _relative_limit(found: Difference) -> float:
    return found.allowance.atol / found.magnitude if found.allowance and found.magnitude else 0.0


def _layer(path: str, found: Difference | None, scale: LogScale) -> Layer:
    name = point_name(path)
    if found is None:
        return Layer(name, 0, None, "within", "same bits")
    if found.problem in UNPAIRED:
        return Layer(
            name, 0, None, "within", found.problem.removeprefix("is ").removeprefix("has ")
        )
    if found.problem or not math.isfinite(found.largest_error):
        return Layer(name, 1, None, "nan", "other form" if found.problem else "not finite")
    error = found.relative_error
    kind = "within" if found.tolerated else "beyond"
    text = "other bits" if found.other_bits else "equal"
    if error:
        text = f"{error:.1e}"
    return Layer(name, scale.place(error), scale.place(_relative_limit(found)) or None, kind, text)
