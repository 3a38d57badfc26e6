"""Words the lines of a message that describe failing arrays."""

import math
import re
from collections import Counter

from pytest_numgold.compare.differences import (
    UNPAIRED,
    Difference,
    Element,
    worst_first,
)
from pytest_numgold.compare.pairing import point_to_blame
from pytest_numgold.compare.shifts import SHIFT
from pytest_numgold.compare.values import MOST_EXPLAINED
from pytest_numgold.report import words

# After the arrays that are described, this many more are at least named.
_MOST_NAMED = 12
# This many points of a trace, evenly spread, show how an error grows after the first.
_GROWTH_POINTS = 7
_UNPAIRED = dict(zip(UNPAIRED, ("new", "gone", "renamed"), strict=True))


def difference_lines(
    name: str, failures: list[Difference], other: str, *, traced: bool = False
) -> list[str]:
    """Describe the failing arrays of one value, the worst first.

    `other` is what the message calls the second value, such as "golden".
    """
    if traced:
        return _trace_lines(failures, other)
    lines: list[str] = []
    last_diagnosis = None
    first = next((x for x in failures if not x.tolerated), None)
    failures = worst_first(failures)
    for found in failures[:MOST_EXPLAINED]:
        is_news = found.diagnosis != last_diagnosis
        lines += array_lines(name + found.path, found, other, with_cause=is_news)
        last_diagnosis = found.diagnosis or last_diagnosis
    if rest := [name + found.path for found in failures[MOST_EXPLAINED:]]:
        listed = ", ".join(rest[:_MOST_NAMED]) + (", ..." if len(rest) > _MOST_NAMED else "")
        lines.append(f"  and {len(rest)} more: {listed}")
    if first and first is not failures[0] and re.search(r"\[\d+\]", first.path):
        lines.append(f"  in their order, the first beyond tolerance is {name}{first.path}")
    return lines


def array_lines(label: str, found: Difference, other: str, *, with_cause: bool = True) -> list[str]:
    """Describe how one array differs: its counts, its worst element and the likely cause."""
    if found.problem:
        lines = [f"  {label} {found.problem}"]
    else:
        form = f"{found.dtype} sketch" if found.sketched else words.form(found.dtype, found.shape)
        aligned = f" under {found.up_to}" if found.up_to else ""
        lines = [f"  {label}  {form}: {_counts(found, other)}{aligned}"]
    if found.first and found.first.index and not found.sketched:
        lines[0] += f"; first at {words.index(found.first.index)}, {_values(found.first, other)}"
    if found.paired_with:
        lines.append(f"    paired with {point_name(found.paired_with)} of the other trace")
    if found.worst and found.problem not in UNPAIRED:
        lines.append(f"    {_worst(found, found.worst, other)}")
    onset = found.onset
    if onset and found.worst and onset.index != found.worst.index and not found.sketched:
        lines.append(
            f"    first beyond tolerance at {words.index(onset.index)}: {_values(onset, other)}"
        )
    if found.line:
        lines.append(f"    line {found.line.number:,}:")
        for side, text in ((other, found.line.expected), (_this(other), found.line.actual)):
            lines.append(f"      {side:>{max(len(other), 3)}}: {_line_text(text)}")
    if found.diagnosis and with_cause:
        lines.append(f"    likely cause: {found.diagnosis}")
    return lines


def _line_text(text: str | None) -> str:
    return "(the text has ended)" if text is None else words.clipped(ascii(text)[1:-1], 300)


def _counts(found: Difference, other: str) -> str:
    if not found.changed:
        stored = "the stored sketch" if found.sketched else "the stored reference"
        return f"its bits differ, but it equals {stored if other == 'golden' else 'the other'}"
    if found.sketched:
        return f"it differs {'beyond' if found.beyond else 'within'} tolerance"
    total = math.prod(found.shape)
    if found.shifted:
        return (
            f"{abs(found.shifted) / total:.0%} of its elements are over {SHIFT:.0%} too "
            f"{'large' if found.shifted > 0 else 'small'}, which rounding doesn't explain"
        )
    return f"{found.changed:,} of {total:,} differ, {found.beyond:,} beyond tolerance"


def _values(element: Element, other: str) -> str:
    return f"{_this(other)} {element.actual}, {other} {element.expected}"


def _this(other: str) -> str:
    """Return what a message calls the first value, given what it calls the `other`."""
    return "new" if other == "old" else "got"


def _worst(found: Difference, worst: Element, other: str) -> str:
    """Describe the worst element, with its error and its allowance."""
    if found.sketched:  # whose numbers are no element's values
        source = f" ({found.allowance.source})" if found.allowance else ""
        used = words.share(found.share)
        return f"the sketch uses {used} of the tolerance{source}, and names no element"
    place = f"worst at {words.index(worst.index)}: " if worst.index else ""
    text = place + _values(worst, other)
    if not math.isfinite(worst.error) or found.allowance is None:
        return text
    is_printed = found.line and worst.allowed > found.allowance.atol and not found.allowance.rtol
    source = found.allowance.source + (", and its last digit" if is_printed else "")
    text += f"; error {worst.error:.3g}, allowed {worst.allowed:.3g} ({source})"
    if worst.ulps is not None:
        text += f", {words.ulps(worst.ulps)}"
        if found.computed_in:
            text += f" of {found.computed_in}"
    return text


def _trace_lines(failures: list[Difference], other: str) -> list[str]:
    """Describe the point of a trace that is to blame, and how the error grows after it."""
    first = point_to_blame(failures)
    start = next(place for place, found in enumerate(failures) if found is first)
    earlier = [x for x in failures[:start] if x.problem not in UNPAIRED]
    later = [x for x in failures[start + 1 :] if x.problem not in UNPAIRED]
    lines = [
        f"The first point that diverges is {point_name(first.path)}:",
        *array_lines(point_name(first.path), first, other),
    ]
    if first.is_jump:
        lines.append("Its error jumps there, although it is still within tolerance.")
    if earlier:
        moved = words.count(len(earlier), "earlier point")
        lines.append(f"{moved} moved within tolerance, from {point_name(earlier[0].path)} on.")
    unpaired = Counter(x.problem for x in failures if x.problem in UNPAIRED and x is not first)
    if unpaired:
        counts = ", ".join(f"{number} {_UNPAIRED[str(x)]}" for x, number in unpaired.items())
        lines.append(f"Points that differ in name only, or that one trace lacks: {counts}.")
    if later:
        lines.append(f"After it, {len(later)} more diverge. Error over each one's magnitude:")
        last = len(later) - 1
        steps = sorted({round(i * last / (_GROWTH_POINTS - 1)) for i in range(_GROWTH_POINTS)})
        for found in [first, *(later[step] for step in steps)]:
            growth = found.problem or f"{found.relative_error:.1e}"
            lines.append(f"  {growth}  {point_name(found.path)}")
    return lines


def point_name(path: str) -> str:
    """Write a path such as `['blocks.0'][1]` as `blocks.0[1]`."""
    name, bracket, rest = path[2:].partition("']")
    return name + rest if bracket and path.startswith("['") else path
