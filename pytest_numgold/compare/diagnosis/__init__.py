"""The likely cause of a mismatch, where the data shows one.

Each test of a cause reads the arrays a block at a time, and stops at the first block against it.
"""

import numpy as np

from pytest_numgold.compare.diagnosis import causes, patterns
from pytest_numgold.compare.diagnosis.evidence import Evidence
from pytest_numgold.compare.measure import Pair
from pytest_numgold.compare.records import Difference

# The most specific first: a flipped bit is also an error confined to one place.
_CAUSES = (
    causes.flipped_bits,
    causes.new_non_finite,
    causes.underflow,
    patterns.flipped_signs,
    causes.lost_precision,
    causes.last_bit_noise,
    patterns.constant_factor,
    patterns.constant_offset,
    patterns.other_order,
    patterns.confined,
    causes.tf32_rounding,
    patterns.unrelated,
)
# A sketch's sums keep neither bits nor places.
_CAUSES_IN_SKETCHES = (causes.new_non_finite, causes.last_bit_noise, patterns.constant_factor)


@np.errstate(all="ignore")
def diagnose(pair: Pair, found: Difference, *, tf32: bool) -> str | None:
    evidence = Evidence(pair, found, tf32)
    candidates = _CAUSES_IN_SKETCHES if found.sketched else _CAUSES
    return next(filter(None, (cause(evidence) for cause in candidates)), None)
