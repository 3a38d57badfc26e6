"""A GPU computes some float32 work in TF32. This stores the tolerances for where it does."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from pytest_numgold.calibration.probed import ProbeRun
from pytest_numgold.calibration.tolerances import scale_of
from pytest_numgold.compare.differences import TF32_SOURCE, Allowance
from pytest_numgold.compare.rounding import looks_like_rounding
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import loosest, round_up, widest
from pytest_numgold.compare.values import Comparison
from pytest_numgold.environment.fields import Tf32
from pytest_numgold.noise import tolerance
from pytest_numgold.noise.measure import MARGIN_FOR_ONE, Noise, measure
from pytest_numgold.noise.probes import PRECISIONS, Probe
from pytest_numgold.runtime.tf32 import MANTISSA_BITS
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Shape

_EXTENTS: dict[Probe, Tf32] = {Probe.TF32: "products", Probe.TF32_CONVOLUTIONS: "convolutions"}
_HALF_STEP = 2.0 ** -(MANTISSA_BITS + 1)


def calibrate_tf32(
    target: Golden, run: StagedCapture, probes: Sequence[ProbeRun], defaults: Defaults
) -> None:
    """Set an entry's tolerances for TF32, once it has its usual ones."""
    comparison = Comparison(run.rules, defaults)
    plain = target._replace(entry=run.entry).sources
    for array in target.entry.arrays:
        array.tf32 = {}
    for probe, capture, *_ in probes:
        if probe not in PRECISIONS or capture.entry.structure != run.entry.structure:
            continue
        probed = target._replace(entry=capture.entry, at_hand=capture.at_hand).sources
        references = target.references
        for array in target.entry.arrays:
            if array.exact or not float_format(array.dtype) or array.path not in plain:
                continue
            first, reference = comparison.aligned(plain, references, array.path)
            other, _ = comparison.aligned(probed, references, array.path)
            usual = reference.allowance({}, defaults)
            scale = scale_of(reference, array.dtype, defaults)
            noise = measure(first, {probe: [other]}, scale, by_element=bool(usual.growth))
            if not (allowance := _allowance(noise, usual, first.shape)):
                continue
            if probe in _EXTENTS:
                array.tf32[_EXTENTS[probe]] = allowance
            else:  # the reference itself has this noise, wherever it is checked
                array.tolerance = replace(allowance, source=tolerance.SOURCE)


def _allowance(noise: Noise, usual: Allowance, shape: Shape) -> Allowance | None:
    """Return what covers this noise as well as the usual one, or None if TF32 adds nothing."""
    magnitude = noise.scale.magnitude
    if not math.isfinite(noise.lean) or looks_like_rounding(noise.lean, magnitude, "float32"):
        return None
    # One run is a single draw of each error, which for a few elements may be far too small.
    least = _HALF_STEP * magnitude / math.sqrt(noise.moving)
    own = tolerance.widened(noise, least)
    if own.atol <= widest(usual) and usual.cap is None and not usual.growth:
        return None
    allowance = replace(loosest(own, usual), source=TF32_SOURCE, most_shifted=usual.most_shifted)
    if not (growth := usual.growth):
        return allowance
    assert noise.elements is not None
    by_step = np.moveaxis(noise.elements.lean.reshape(shape), growth.axis, 0)
    atols = (
        max(atol, round_up(MARGIN_FOR_ONE * by_step[:stop].max(initial=least)))
        for stop, atol in zip(growth.stops, growth.atols, strict=True)
    )
    return replace(allowance, growth=replace(growth, atols=tuple(atols)))
