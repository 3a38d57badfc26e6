"""Names the likely cause of a mismatch, where the data shows one.

A diagnosis only says what the two arrays prove. Whether an error is rounding takes a rerun.
"""

from collections.abc import Mapping

import numpy as np

from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.diagnosis import causes, conventions, patterns
from pytest_numgold.compare.diagnosis.evidence import Diagnosis, Evidence
from pytest_numgold.compare.differences import Difference
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Source

# The most specific comes first: a flipped bit is also an error confined to one place.
_DETECTORS = (
    conventions.other_convention,
    causes.one_level,
    causes.coarser_type,
    causes.last_printed_digit,
    causes.flipped_bits,
    causes.new_non_finite,
    causes.underflow,
    causes.lost_precision,
    patterns.constant_factor,
    patterns.constant_offset,
    patterns.confined,
    conventions.shifted_rows,
)
# A sketch's sums keep neither bits nor places.
_DETECTORS_FOR_SKETCHES = (causes.new_non_finite, patterns.constant_factor)


@np.errstate(all="ignore")
def diagnose(
    pair: Pair, found: Difference, actual: Mapping[str, Source], reference: Mapping[str, Source]
) -> Diagnosis | None:
    """Return the first diagnosis that fits `pair`, which is one array of the two values."""
    evidence = Evidence(pair, found, actual, reference)
    _count_ulps_as_computed(evidence)
    for detect in _DETECTORS_FOR_SKETCHES if found.sketched else _DETECTORS:
        if diagnosis := detect(evidence):
            return diagnosis
    return None


def _count_ulps_as_computed(evidence: Evidence) -> None:
    """Count ulps in the coarsest type that both arrays fit.

    A float32 loss in a Python float would otherwise be off by a billion ulps.
    """
    found = evidence.found
    if not evidence.limits or found.sketched or not found.worst or not found.worst.ulps:
        return
    found.computed_in = causes.coarsest_fit_of_both(evidence)
    if found.computed_in and (limits := float_format(found.computed_in)):
        found.worst.ulps *= evidence.eps / limits.eps
