"""Putting the differences of a text's arrays in terms of its lines."""

from collections.abc import Mapping

import numpy as np

from pytest_numgold.compare.differences import Difference, TextLine
from pytest_numgold.values.leaf import Source, gather
from pytest_numgold.values.text import LINES, WORDS, StoredText

_MOST_SHOWN = 5


def with_lines(
    differences: list[Difference], actual: Mapping[str, Source], expected: Mapping[str, Source]
) -> list[Difference]:
    """Other words shift all the tables of a text, so they become its only difference."""
    for path in (x.removesuffix(LINES) for x in actual if x.endswith(LINES)):
        own = [found for found in differences if found.path.startswith(path) and found.failed]
        parts = (side.get(path + x) for side in (actual, expected) for x in (WORDS, LINES))
        if not own or not all(x and x.exact and not x.sketch_of for x in parts):
            continue
        now, was = StoredText(actual, path), StoredText(expected, path)
        if (index := now.first_other_line(was)) is not None:
            line = TextLine(index + 1, now.line(index), was.line(index))
            whole = Difference(path, "str", (), "has other words or lines", line=line)
            differences = [whole, *(x for x in differences if not x.path.startswith(path))]
            continue
        for found in sorted(own, key=lambda x: x.severity, reverse=True)[:_MOST_SHOWN]:
            row = _row_of(found, actual.get(found.path), expected.get(found.path))
            if (
                row is not None
                and not found.up_to
                and (index := now.line_of(found.path, row)) is not None
            ):
                found.line = TextLine(index + 1, now.line(index), was.line(index))
    return differences


def _row_of(found: Difference, actual: Source | None, expected: Source | None) -> int | None:
    if not (actual and expected) or actual.sketch_of or expected.sketch_of:
        return None
    if found.worst:
        return found.worst.index[0]
    return int(np.argwhere(gather(actual) != gather(expected))[:1, 0].sum())  # an integer no more
