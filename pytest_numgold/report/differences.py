"""The lines of a message that describe failing arrays."""

import math

from pytest_numgold.compare.differences import Difference, Element
from pytest_numgold.compare.values import MOST_EXPLAINED
from pytest_numgold.report import words

_MOST_NAMED = 12
_GROWTH_POINTS = 7


def difference_lines(
    name: str, failures: list[Difference], other: str, *, traced: bool = False
) -> list[str]:
    """`other` is what the message calls the second value, such as "golden"."""
    if traced:
        return _trace_lines(failures, other)
    lines: list[str] = []
    last_diagnosis = None
    # Where generated tokens fork, that explains all the other arrays.
    failures = sorted(failures, key=lambda found: found.first is None or not found.first.index)
    for found in failures[:MOST_EXPLAINED]:
        is_news = found.diagnosis != last_diagnosis
        lines += array_lines(name + found.path, found, other, with_cause=is_news)
        last_diagnosis = found.diagnosis or last_diagnosis
    if rest := [name + found.path for found in failures[MOST_EXPLAINED:]]:
        listed = ", ".join(rest[:_MOST_NAMED]) + (", ..." if len(rest) > _MOST_NAMED else "")
        lines.append(f"  and {len(rest)} more: {listed}")
    return lines


def array_lines(label: str, found: Difference, other: str, *, with_cause: bool = True) -> list[str]:
    if found.problem:
        lines = [f"  {label} {found.problem}"]
    else:
        form = f"{found.dtype} sketch" if found.sketched else words.form(found.dtype, found.shape)
        aligned = f" under {found.up_to}" if found.up_to else ""
        lines = [f"  {label}  {form}: {_counts(found, other)}{aligned}"]
    if found.first and found.first.index and not found.sketched:
        lines[0] += f"; first at {words.index(found.first.index)}, {_values(found.first, other)}"
    if found.worst:
        lines.append(f"    {_worst(found, found.worst, other)}")
    if found.line:
        lines.append(f"    line {found.line.number:,}:")
        for side, text in ((other, found.line.expected), ("got", found.line.actual)):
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
    total = math.prod(found.shape)
    return f"{found.changed:,} of {total:,} differ, {found.beyond:,} beyond tolerance"


def _values(element: Element, other: str) -> str:
    return f"got {element.actual}, {other} {element.expected}"


def _worst(found: Difference, worst: Element, other: str) -> str:
    place = f"worst at {words.index(worst.index)}: " if worst.index and not found.sketched else ""
    text = place + _values(worst, other)
    if not math.isfinite(worst.error) or found.allowance is None:
        return text
    text += f"; error {worst.error:.3g}, allowed {worst.allowed:.3g} ({found.allowance.source})"
    if worst.ulps is not None:
        text += f", {words.ulps(worst.ulps)}"
    return text


def _trace_lines(failures: list[Difference], other: str) -> list[str]:
    first, *later = failures
    lines = [
        f"The first point that diverges is {point_name(first.path)}:",
        *array_lines(point_name(first.path), first, other),
    ]
    if later:
        lines.append(f"After it, {len(later)} more diverge. Error over each one's magnitude:")
        last = len(later) - 1
        steps = sorted({round(i * last / (_GROWTH_POINTS - 1)) for i in range(_GROWTH_POINTS)})
        for found in [first, *(later[step] for step in steps)]:
            growth = found.problem or f"{found.relative_error:.1e}"
            lines.append(f"  {growth}  {point_name(found.path)}")
    return lines


def point_name(path: str) -> str:
    """`['blocks.0'][1]` as `blocks.0[1]`."""
    name, bracket, rest = path[2:].partition("']")
    return name + rest if bracket and path.startswith("['") else path
