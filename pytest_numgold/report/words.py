"""Writes numbers as people say them."""

import math
from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int = 6) -> str:
    """Join the first of some names, and count the others."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.3g} GiB"


def share(fraction: float) -> str:
    """Write a share of an allowance, as a percentage or as a factor."""
    if fraction < 0.01:
        return "<1%" if fraction else "0%"
    if fraction < 10:
        return f"{fraction:.0%}"
    return f"{fraction:.2g}x" if math.isfinite(fraction) else "all"


def index(place: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, place))}]"


def span(lines: tuple[int, int]) -> str:
    return "-".join(map(str, dict.fromkeys(lines)))


def region(axes: Sequence[Sequence[int] | None]) -> str:
    """Write the indices of a region as slices, where they are contiguous."""

    def side(indices: Sequence[int]) -> str:
        if indices[-1] - indices[0] == len(indices) - 1:
            return f"{indices[0]}:{indices[-1] + 1}" if len(indices) > 1 else str(indices[0])
        return clipped(index(tuple(indices)), 40)

    return f"[{', '.join(side(x) if x else ':' for x in axes)}]"


def form(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype}{index(shape)}" if shape else dtype


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def ulps(number: float) -> str:
    return f"{number:.3g} ulp{'' if number == 1 else 's'}"


def change(name: str, old: str, new: str) -> str:
    """Write the old and the new value of a field of the environment."""
    return f"{name} {clipped(old, 70) or 'unset'} -> {clipped(new, 70) or 'unset'}"
