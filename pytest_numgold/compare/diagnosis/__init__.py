"""The likely cause of a mismatch, where the data shows one.

Each test of a cause reads the arrays a block at a time, and stops at the first block against it.
"""

from collections.abc import Mapping

import numpy as np

from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.diagnosis import causes, conventions, patterns, tokens
from pytest_numgold.compare.diagnosis.evidence import Evidence
from pytest_numgold.compare.differences import Difference, Pattern
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Source

# The most specific first: a flipped bit is also an error confined to one place.
_TESTS = {
    Pattern.WRAPPED_ANGLE: conventions.wrapped_angle,
    Pattern.RENUMBERED_LABELS: conventions.renumbered_labels,
    Pattern.OFF_BY_ONE: causes.off_by_one,
    Pattern.COARSER_TYPE: causes.coarser_type,
    Pattern.LAST_DIGIT: causes.last_printed_digit,
    Pattern.FLIPPED_BITS: causes.flipped_bits,
    Pattern.NON_FINITE: causes.new_non_finite,
    Pattern.UNDERFLOW: causes.underflow,
    Pattern.FLIPPED_SIGNS: patterns.flipped_signs,
    Pattern.LOST_PRECISION: causes.lost_precision,
    Pattern.NOISE: causes.last_bit_noise,
    Pattern.PHASES: conventions.turned_phases,
    Pattern.FACTOR: patterns.constant_factor,
    Pattern.OFFSET: patterns.constant_offset,
    Pattern.ORDER: conventions.other_order,
    Pattern.CONFINED: patterns.confined,
    Pattern.ROW_OFFSETS: conventions.shifted_rows,
    Pattern.TF32: causes.tf32_rounding,
    Pattern.UNRELATED: patterns.unrelated,
}
# A sketch's sums keep neither bits nor places.
_SEEN_IN_SKETCHES = (Pattern.NON_FINITE, Pattern.NOISE, Pattern.FACTOR)


@np.errstate(all="ignore")
def diagnose(pair: Pair, found: Difference, *, tf32: bool) -> tuple[Pattern | None, str | None]:
    evidence = Evidence(pair, found, tf32)
    _count_ulps_as_computed(evidence)
    for cause in _SEEN_IN_SKETCHES if found.sketched else _TESTS:
        if text := _TESTS[cause](evidence):
            return cause, text
    return None, None


def _count_ulps_as_computed(evidence: Evidence) -> None:
    """A float32 loss in a Python float would otherwise be off by a billion ulps."""
    found = evidence.found
    if evidence.limits and not found.sketched and found.worst and found.worst.ulps:
        blocks = (block for pair in evidence.finite_blocks() for block in pair)
        found.computed_in = causes.coarsest_fit(blocks, evidence.pair.dtype)
        if limits := found.computed_in and float_format(found.computed_in):
            found.worst.ulps *= evidence.eps / limits.eps


def diagnose_with_neighbours(
    actual: Mapping[str, Source], reference: Mapping[str, Source], found: Difference
) -> None:
    """Amend a diagnosis by the value's other arrays: a token's scores, a vector's eigenvalue."""
    cause, text = tokens.diagnose_fork(actual, reference, found)
    if cause is None and found.cause in (None, Pattern.CONFINED, Pattern.UNRELATED):
        text = conventions.mixed_eigenvectors(actual, reference, found)
        cause = Pattern.MIXED_EIGENVECTORS
    if text:
        found.cause, found.diagnosis = cause, text
