"""This words the failures of `assert_accurate`, and lays out the table of its ratios."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from pytest_numgold.report import words
from pytest_numgold.results import Accuracy, TestRun

SOURCE = "the reference's noise"
NOTHING_COMPUTED = "the reference returns no numbers and changes no input, so nothing is checked"
NO_WIDER_TYPE = (
    "the reference can't be widened, since it has no floats narrower than float64. Pass inputs of "
    "32 bits or fewer, or compare the two with assert_agrees."
)
CHANGED_INPUT = "was changed by the function, but not in this way by the reference"
OTHER_CONTENTS = "has other contents than the reference gives"

# These limits keep a message and the summary within a screen. A report has all rows.
_MOST_ARRAYS = 5
_MOST_SPANS = 6
_MOST_ROWS = 15

Form = tuple[str, tuple[int, ...]]


class Place(NamedTuple):
    """This says where an error lies. With none of its fields, that is everywhere."""

    factor: float | None = None
    elements: Sequence[tuple[int, ...]] = ()
    axis: int | None = None
    slices: Sequence[int] = ()  # along that axis
    scattered: int = 0  # elements


class Table(NamedTuple):
    """This has a row for each test and shape, and a column for each dtype."""

    dtypes: list[str]
    rows: list[tuple[str, str, list[Accuracy | None]]]


def no_float64(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    return (
        f"the reference can't be widened: in float64 it raises {type(error).__name__}: {cause}. "
        "Write it with plain operators that take any float dtype."
    )


def not_widened(label: str, dtype: str) -> str:
    return (
        f"the reference can't be widened: {label} is {dtype} for float64 inputs too. Cast to the "
        "dtype of an input, as in x.dtype, and give the inputs as arrays of NumPy, torch or JAX."
    )


def other_shape_in_float64(label: str) -> str:
    return f"the reference can't be widened: in float64, {label} has another shape or is missing"


def other_form(actual: Form | None, expected: Form | None) -> str:
    own, other = (words.form(*x) if x else "missing" for x in (actual, expected))
    return f"is {own}, but {other} in the reference"


def other_integers(count: int, farthest: float, usual: float) -> str:
    return (
        f"differs from the exact result in {words.count(count, 'element')}, by up to "
        f"{farthest:g}, where the reference differs in {usual:.3g} on average"
    )


def fault_text(fault: str, ratio: float, place: Place, *, is_partial: bool) -> str:
    if fault == "SATURATED":
        return (
            "can't be checked, since the reference's noise is as large as its values. Use inputs "
            "for which it doesn't cancel, or a wider dtype"
        )
    if fault == "NOT_FINITE":
        return f"has NaNs or infinities in other places than the exact result, {_place_text(place)}"
    text = f"has {ratio_text(ratio)} times the reference's error, {_place_text(place)}"
    if is_partial:
        text += ". The reference may be the one that errs, since float64 doesn't reach its kernel"
    return text


def _place_text(place: Place) -> str:
    if place.factor is not None:
        factor = f"1 {'-' if place.factor < 1 else '+'} {abs(place.factor - 1):.2g}"
        return f"as a factor: it is {factor} times the exact result"
    if place.elements:
        listed = ", ".join(map(words.index, place.elements))
        return f"in {words.count(len(place.elements), 'element')}" + (
            f": {listed}" if place.elements[0] else ""
        )
    if place.axis is None:
        return (
            f"in {words.count(place.scattered, 'scattered element')}"
            if place.scattered
            else "everywhere"
        )
    runs = (
        [x for _, x in own] for _, own in groupby(enumerate(place.slices), lambda x: x[1] - x[0])
    )
    spans = [words.span((run[0], run[-1])) for run in runs]
    rest = f" and {len(spans) - _MOST_SPANS:,} more" if spans[_MOST_SPANS:] else ""
    return f"in the rows {', '.join(spans[:_MOST_SPANS])}{rest} along axis {place.axis}"


def ratio_text(ratio: float) -> str:
    if not math.isfinite(ratio):
        return "inf"
    return f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.{1 if ratio >= 10 else 2}f}"


def array_lines(found: Accuracy) -> Iterator[str]:
    yield f"  {found.label}  {words.form(found.dtype, found.shape)} {found.problem}"
    if found.difference and (worst := found.difference.worst):
        place = f"worst at {words.index(worst.index)}: " if worst.index else ""
        text = f"    {place}got {worst.actual}, exact {worst.expected}"
        is_beyond = math.isfinite(worst.error) and worst.error > worst.allowed
        yield text + (
            f"; error {worst.error:.3g}, allowed {worst.allowed:.3g}" if is_beyond else ""
        )


def failure_text(failures: Sequence[Accuracy]) -> str:
    lines = ["the function isn't shown to be as accurate as its reference"]
    lines += [line for found in failures[:_MOST_ARRAYS] for line in array_lines(found)]
    if rest := failures[_MOST_ARRAYS:]:
        lines.append(f"  and {words.count(len(rest), 'more array')}")
    return "\n".join(lines)


def table_of(results: Sequence[TestRun]) -> Table:
    """Put the cases of a parametrized test side by side, with the failures first."""
    cells: dict[tuple[str, tuple[int, ...]], dict[str, Accuracy]] = {}
    for run in results:
        # A test that passes has expected its failures.
        for found in (x for x in run.accuracies if run.has_failed or not x.problem):
            row = cells.setdefault((run.test.partition("[")[0], found.shape), {})
            row[found.dtype] = max(found, row.get(found.dtype, found), key=lambda x: x.severity)
    dtypes = sorted({dtype for row in cells.values() for dtype in row}, reverse=True)
    ordered = sorted(cells, key=lambda key: (not any(x.problem for x in cells[key].values()), key))
    rows = [(x, str(list(y)), [cells[x, y].get(dtype) for dtype in dtypes]) for x, y in ordered]
    return Table(dtypes, rows)


def cell_text(found: Accuracy | None) -> str:
    return "" if found is None else ratio_text(found.ratio) + " failed" * bool(found.problem)


def summary_lines(results: Sequence[TestRun]) -> Iterator[str]:
    dtypes, rows = table_of(results)
    if not rows:
        return
    yield "error of each function over that of its reference:"
    lines = [["", "shape", *dtypes]]
    lines += [[test, shape, *map(cell_text, row)] for test, shape, row in rows[:_MOST_ROWS]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield ("  " + "  ".join(map(str.ljust, line, widths))).rstrip()
    if rest := rows[_MOST_ROWS:]:
        yield f"  and {words.count(len(rest), 'more row')}, which --golden-report lists"
