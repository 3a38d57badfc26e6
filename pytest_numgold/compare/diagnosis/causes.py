"""Causes that lie in the number format or the hardware."""

import math
from collections.abc import Iterable
from itertools import islice

import numpy as np

from pytest_numgold.compare.diagnosis.evidence import Evidence
from pytest_numgold.compare.rule import DEFAULT_TOLERANCES
from pytest_numgold.values.dtypes import Array, float_format, numpy_dtype, real_parts
from pytest_numgold.values.encoding import canonical
from pytest_numgold.values.text import last_digit, printed_as

_MOST_FLIPS = 8
_LOW_BITS = 4
_NARROWER_EPS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
_TF32_EPS = 2.0**-10
_FEWEST_LEVELS = 16
_QUANTISED = {"int8": ("8-bit", "an image is rounded"), "int16": ("16-bit", "audio is rounded")}
_PRINTED_SAMPLE, _MOST_PRINTED = 200, 12


def flipped_bits(evidence: Evidence) -> str | None:
    changed, dtype = evidence.found.changed, evidence.pair.dtype
    width = real_parts(np.zeros(1, numpy_dtype(dtype))).itemsize
    if changed > _MOST_FLIPS or not evidence.same_dtype or dtype == "bool" or width > 8:
        return None
    if not evidence.limits and evidence.found.largest_error == 1:  # as any rounding may give
        return None
    flips = []
    for _, *blocks in evidence.raw_blocks():
        now, was = (real_parts(canonical(block, dtype)).view(f"u{width}") for block in blocks)
        flips += [(int(was[at]), int(now[at])) for at in np.flatnonzero(now != was)[:32]]
    if len(flips) != changed or any((was ^ now).bit_count() != 1 for was, now in flips):
        return None
    bits = sorted({(was ^ now).bit_length() - 1 for was, now in flips})
    # Ordinary changes flip single bits too, so those count only among many intact elements.
    small_step = bits[-1] < _LOW_BITS or not evidence.limits
    ordinary = small_step or changed > 1 or _is_arithmetic(*flips[0], width, evidence.eps)
    are_signs = changed > 1 and bits == [8 * width - 1]
    if are_signs or (ordinary and evidence.size < changed * (64 if small_step else 4)):
        return None
    before, after = flips[0]
    digits, numbers = 2 * width + 2, ", ".join(f"bit {bit}" for bit in bits)
    return (
        f"possible silent corruption: {_elements(changed)} off by a single bit, "
        f"{numbers} ({before:#0{digits}x} became {after:#0{digits}x})"
    )


def _is_arithmetic(before: int, after: int, width: int, eps: float) -> bool:
    """Whether a flip is also a negation, a small power of two, or a step between round numbers."""
    bit, mantissa = (before ^ after).bit_length() - 1, round(-math.log2(eps))
    both_round = (before | after) % (1 << max(0, mantissa - 16)) == 0
    return bit in (8 * width - 1, mantissa, mantissa + 1) or both_round


def new_non_finite(evidence: Evidence) -> str | None:
    if not evidence.limits or math.isfinite(evidence.found.largest_error):
        return None
    nans = infinities = 0
    for _, actual, expected in evidence.changed_blocks():
        nans += int(np.count_nonzero(np.isnan(actual) & ~np.isnan(expected)))
        infinities += int(np.count_nonzero(np.isinf(actual) & np.isfinite(expected)))

    def where(count: int) -> str:
        return "" if evidence.found.sketched else f" in {_elements(count)}"

    findings = [f"overflow to infinity{where(infinities)}"] if infinities else []
    if nans:
        findings.append(f"new NaNs{where(nans)}, as from 0/0 or inf - inf")
    return f"{' and '.join(findings)}; {_range(evidence.limits.name)}" if findings else None


def underflow(evidence: Evidence) -> str | None:
    if not evidence.limits:
        return None
    # Within reach of the smallest normal number, since an intermediate may be what underflowed.
    reach = evidence.limits.tiny / max(evidence.eps, 1e-6) if evidence.eps < 1e-4 else 0.0
    threshold, flushed, largest = max(reach, evidence.limits.tiny), 0, 0.0
    for _, actual, expected in evidence.changed_blocks():
        zeroed = actual == 0
        if evidence.found.largest_error <= evidence.noise and not zeroed.any():
            continue
        zeroed &= expected != 0
        largest = max(largest, float(np.abs(expected[zeroed]).max(initial=0)))
        if largest > threshold or (evidence.clearly_wrong(actual, expected) & ~zeroed).any():
            return None
        flushed += int(np.count_nonzero(zeroed))
    if not flushed:
        return None
    return (
        f"underflow or flush to zero: {_elements(flushed)} of size up to {largest:.2g} "
        f"became 0; {_range(evidence.limits.name)}"
    )


def lost_precision(evidence: Evidence) -> str | None:
    # A few values may be round numbers by chance, so they must be the reference's own rounding.
    steps = 64 if evidence.size >= 8 else 0.5
    for name, eps in _NARROWER_EPS.items():
        near = evidence.found.largest_error <= steps * eps * evidence.found.magnitude
        if 0 < evidence.eps < eps and near and _fits(evidence, name):
            return f"precision lost on the way: every value now fits {name}; the reference doesn't"
    return None


def _fits(evidence: Evidence, name: str) -> bool:
    """Whether the values fit the narrower format, and the reference's don't."""
    reference_fits = True
    for blocks in evidence.finite_blocks():
        actual, expected = map(real_parts, blocks)
        if not _all_fit(actual, name):
            return False
        reference_fits = reference_fits and _all_fit(expected, name)
    return not reference_fits


def _all_fit(reals: Array, name: str) -> bool:
    if name == "bfloat16":
        # By its bits, since loading ml_dtypes can take longer than all the rest of a failure.
        narrowed = (reals.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
    else:
        narrowed = reals.astype(name)
    return bool((narrowed == reals).all())


def off_by_one(evidence: Evidence) -> str | None:
    found, what = evidence.found, _QUANTISED.get(evidence.pair.dtype.lstrip("u"))
    if what is None or found.largest_error != 1:
        return None
    # Among a few levels, as in a mask or a map of classes, one step is another answer.
    if min(found.magnitude, evidence.size) < _FEWEST_LEVELS or found.changed == evidence.size:
        return None
    # Rounding tips over some of a level's elements, and never all, as a merger of classes does.
    _, actual, expected = next(evidence.raw_blocks())
    if np.isin(expected, expected[actual == expected], invert=True).sum() >= max(
        _FEWEST_LEVELS, np.count_nonzero(actual != expected)
    ):
        return None
    text = (
        f"{what[0]} values off by one in {_elements(found.changed)}, as when {what[1]} from floats"
    )
    return evidence.curable(text, {"atol": 1})


def last_printed_digit(evidence: Evidence) -> str | None:
    """The numbers were read back from a text, and rounding tipped a few of them over."""
    found = evidence.found
    if evidence.pair.dtype != "float64" or not evidence.noise < found.largest_error < math.inf:
        return None
    blocks = [*islice(evidence.finite_blocks(), 1)]
    if not blocks or found.changed * 2 > evidence.size + 1:
        return None
    actual, expected = blocks[0]
    sample = [*expected[:_PRINTED_SAMPLE], *actual[actual != expected][:_PRINTED_SAMPLE]]
    printed = printed_as([repr(float(x)) for x in sample], np.array(sample, float))
    if printed is None or printed.digits > _MOST_PRINTED:
        return None
    # Round numbers such as 0.002 were typed, and not printed.
    if 2 * sum(float(f"{x:.2g}") == x for x in sample if x) > np.count_nonzero(sample):
        return None
    for _, actual, expected in evidence.changed_blocks():
        if (np.abs(actual - expected) > 1.000001 * last_digit(expected, printed)).any():
            return None
    is_fixed = found.largest_error < 1.5 * 10.0**-printed.decimals
    name, unit = ("atol", -printed.decimals) if is_fixed else ("rtol", 1 - printed.digits)
    text = f"the last printed digit flipped in {_elements(found.changed)}, as rounding may do"
    return evidence.curable(text, {name: float(f"1.1e{unit}")})


def coarser_type(evidence: Evidence) -> str | None:
    found = evidence.found
    if not evidence.limits or not found.relative_error <= max(DEFAULT_TOLERANCES.values()):
        return None
    blocks = (block for pair in evidence.finite_blocks() for block in pair)
    name = coarsest_fit(blocks, evidence.pair.dtype)
    if name is None or found.relative_error > DEFAULT_TOLERANCES[name]:
        return None
    return (
        f"computed in {name} and widened to {evidence.pair.dtype}: the values and the reference "
        "both fit it, and differ within its default tolerance"
    )


@np.errstate(all="ignore")
def coarsest_fit(blocks: Iterable[Array], dtype: str) -> str | None:
    """A coarser type than `dtype` that holds every value, and whose last bits they make use of.

    Round numbers such as 700.0 and 0.25 fit any type, which says nothing of how they were made.
    """
    limits = float_format(dtype)
    last_bits = {name: 0 for name, eps in _NARROWER_EPS.items() if limits and limits.eps < eps}
    fractions = 0
    for block in blocks:
        reals = real_parts(block)
        last_bits = {name: count for name, count in last_bits.items() if _all_fit(reals, name)}
        if not last_bits:
            return None
        mantissas = np.frexp(reals[reals % 1 != 0])[0]
        fractions += len(mantissas)
        for name in last_bits:
            # float32 has so many bits that any of its last eight is proof enough.
            step = _NARROWER_EPS[name] * (128 if name == "float32" else 1)
            last_bits[name] += int(np.count_nonzero(mantissas % step))
    for name, count in last_bits.items():
        if count >= max(fractions / 4, 1 if name == "float32" else 8):
            return name
    return None


def last_bit_noise(evidence: Evidence) -> str | None:
    found = evidence.found
    throughout = found.changed * 20 >= evidence.size
    if not throughout or found.largest_error > evidence.noise:
        return None
    # Small elements can be quite wrong and still lie below the noise of the large ones.
    if found.beyond and found.allowance and found.allowance.cap is not None:
        return None
    return "last-bit noise throughout, or a change of the mathematics that is as small"


def tf32_rounding(evidence: Evidence) -> str | None:
    found = evidence.found
    sized = _TF32_EPS / 50 <= found.relative_error <= _TF32_EPS * 8
    if (
        evidence.tf32
        and 0 < evidence.eps < _TF32_EPS
        and sized
        and found.changed * 2 > evidence.size
    ):
        return "precision lost on the way: TF32 is on, and the error is of its size"
    return None


def _elements(count: int) -> str:
    return "1 element" if count == 1 else f"{count} elements"


def _range(name: str) -> str:
    limits = float_format(name)
    assert limits is not None
    return f"{name} spans {limits.tiny:.3g} to {limits.largest:.3g}"
