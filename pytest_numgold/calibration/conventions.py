"""Rounding may flip signs or swap rows. That is no noise, and a rule of `compare=` accepts it."""

import math
from collections.abc import Mapping, Sequence

from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.diagnosis.conventions import left_unexplained, plausible_rules
from pytest_numgold.compare.equivalences import BuiltIn, Sign
from pytest_numgold.compare.tolerance import EXACT
from pytest_numgold.compare.values import Comparison, Reference
from pytest_numgold.noise.measure import stays_within
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Source

# A flip or a swap moves some element by at least this share of the magnitude.
_LEAST_MOVE = 0.01


def moved_by_convention(
    samples: Sequence[Mapping[str, Source]],
    references: Mapping[str, Reference],
    path: str,
    comparison: Comparison,
) -> BuiltIn | None:
    """Return the rule that accounts for the far moves that the test's own rule leaves."""
    own_rule = comparison.rules.up_to.get(path)
    moved = []
    for sample in samples:
        value, reference = comparison.aligned(sample, references, path)
        least = _LEAST_MOVE * reference.magnitude if float_format(value.dtype) else 0
        if least and stays_within(least, reference.source, [value]):
            continue
        found = Pair(value, reference.source).measure(path, EXACT, reference.magnitude)
        found.sketched = value.sketch_of is not None
        if least < found.largest_error < math.inf:
            moved.append((sample, found))
    if not moved or not isinstance(own_rule, BuiltIn | None):
        return None
    sources = {path: each.source for path, each in references.items()}

    def left(rule: BuiltIn | None) -> int:
        return sum(left_unexplained(rule, sample, sources, found) for sample, found in moved)

    # Where some vectors are noisy as well, a rule for signs still saves the others.
    best = None
    fewest = min(left(own_rule), len(moved) * math.prod(sources[path].shape) // 2)
    for rule in plausible_rules(sources, path):
        count = left(rule)
        if count == 0:
            return None if rule == own_rule else rule
        if not isinstance(rule, Sign) or rule.axis is None:
            continue
        if count <= fewest - sources[path].shape[rule.axis]:
            best = rule
            fewest = count
    return best
