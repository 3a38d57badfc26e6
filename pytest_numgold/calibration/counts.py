"""Integers that rounding moves. A count that is off by one is close, and a label that is, isn't."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytest_numgold.compare.measure import Pair
from pytest_numgold.compare.tolerance import EXACT
from pytest_numgold.values.leaf import Source, gather

_LABEL_NAME = re.compile(
    r"(?<![a-z])(label|token|id|class|ind(ex|ices)|idx|arg(m|s)|sequence|pred|cluster|categor"
    r"|segment|mask|status|code|rank|order)",
    re.IGNORECASE,
)
_COUNT_NAME = re.compile(
    r"iter|step|count|eval|calls|hist|(?<![a-z])n(it|[fjh]ev|lu)", re.IGNORECASE
)
_FEWEST_LEVELS = 64
_MOST_PIXEL_STEPS = 2
_MARGIN = 3


class Verdict(NamedTuple):
    moved: float
    allowed: float = 0.0


def measure(
    first: Source, probed: Sequence[Source], others: Sequence[Source], name: str
) -> Verdict:
    """Only what the probes move is noise. `others` ran at other widths, or a second time."""
    by_probes, by_others = (
        max((Pair(x, first).measure("", EXACT, 0.0).largest_error for x in runs), default=0.0)
        for runs in (probed, others)
    )
    if not by_probes or first.sketch_of or _LABEL_NAME.search(name):
        return Verdict(by_probes)
    values, moved = gather(first), max(by_probes, min(by_others, _MARGIN * by_probes))
    is_image = first.dtype in ("uint8", "int8") and len(np.unique(values)) >= _FEWEST_LEVELS
    if is_image and moved <= _MOST_PIXEL_STEPS:
        return Verdict(moved, moved)
    # A near tie has two outcomes, so a third one close by shows a count.
    outcomes = {gather(x).item() for x in (first, *probed, *others)} if values.size == 1 else set()
    if (_COUNT_NAME.search(name) or len(outcomes) > 2) and _MARGIN * moved < values.max():
        return Verdict(moved, _MARGIN * moved)
    return Verdict(moved)
