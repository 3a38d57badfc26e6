"""Detects causes that lie in the number format or in the hardware."""

import math
from collections.abc import Iterable

import numpy as np

from pytest_numgold.compare.diagnosis.evidence import Diagnosis, Evidence
from pytest_numgold.compare.differences import Pattern
from pytest_numgold.compare.rule import DEFAULT_TOLERANCES
from pytest_numgold.values.dtypes import Array, float_format, numpy_dtype, real_parts
from pytest_numgold.values.encoding import canonical
from pytest_numgold.values.text import last_digit, printed_as

# Faulty memory hits few elements, where a change in the code hits many.
_MOST_FLIPS = 8
# Rounding moves a float by a few ulps, which often flips just one of this many bits.
_LOW_BITS = 4
_NARROWER_EPS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
# Each number of the sample is turned into text, which is slow.
_PRINTED_SAMPLE = 200
# Any float64 can be written in 15 to 17 digits, so only far fewer show that it was printed.
_MOST_PRINTED_DIGITS = 12
# Samples of 8 and 16 bits are divided by one of these. Those of 24 bits are as fine as float32.
_FULL_SCALES = (128, 127, 255, 256, 32768, 32767, 65535, 65536)
# A few round numbers lie on every grid.
_FEWEST_LEVELS = 8


def flipped_bits(evidence: Evidence) -> Diagnosis | None:
    """Detect a few elements that are each off by one bit, as from faulty memory."""
    changed, dtype = evidence.found.changed, evidence.pair.dtype
    width = real_parts(np.zeros(1, numpy_dtype(dtype))).itemsize
    if changed > _MOST_FLIPS or not evidence.same_dtype or dtype == "bool" or width > 8:
        return None
    if not evidence.limits and evidence.found.largest_error == 1:  # as any rounding may give
        return None
    flips = []
    for _, *blocks in evidence.raw_blocks():
        now, was = (real_parts(canonical(block, dtype)).view(f"u{width}") for block in blocks)
        # Zeros of the other sign differ here too, and there may be very many of them.
        places = np.flatnonzero(now != was)[: _MOST_FLIPS + 1]
        flips += [(int(was[at]), int(now[at])) for at in places]
    if len(flips) != changed or any((was ^ now).bit_count() != 1 for was, now in flips):
        return None
    bits = sorted({(was ^ now).bit_length() - 1 for was, now in flips})
    if changed > 1 and bits == [8 * width - 1]:  # Several signs are a negation.
        return None
    # Ordinary changes flip single bits too, so those count only among many intact elements.
    is_small_step = bits[-1] < _LOW_BITS or not evidence.limits
    is_ordinary = is_small_step or changed > 1 or _is_arithmetic(*flips[0], width, evidence.eps)
    if is_ordinary and evidence.size < changed * (64 if is_small_step else 4):
        return None
    before, after = flips[0]
    digits = len("0x") + 2 * width
    numbers = ", ".join(f"bit {bit}" for bit in bits)
    text = (
        f"possible silent corruption: {_elements(changed)} off by a single bit, "
        f"{numbers} ({before:#0{digits}x} became {after:#0{digits}x})"
    )
    return Diagnosis(Pattern.FLIPPED_BITS, text)


def _is_arithmetic(before: int, after: int, width: int, eps: float) -> bool:
    """Tell whether a flip is also a negation, a factor of 2 or 4, or a step of round numbers."""
    bit = (before ^ after).bit_length() - 1
    mantissa_bits = round(-math.log2(eps))
    # A round number, such as 701.0, uses only the first 16 bits of its mantissa.
    both_round = (before | after) % (1 << max(0, mantissa_bits - 16)) == 0
    return bit in (8 * width - 1, mantissa_bits, mantissa_bits + 1) or both_round


def new_non_finite(evidence: Evidence) -> Diagnosis | None:
    """Detect NaNs and infinities where the reference has none."""
    if not evidence.limits or math.isfinite(evidence.found.largest_error):
        return None
    nans = infinities = 0
    for _, actual, expected in evidence.changed_blocks():
        nans += int(np.count_nonzero(np.isnan(actual) & ~np.isnan(expected)))
        infinities += int(np.count_nonzero(np.isinf(actual) & np.isfinite(expected)))

    def where(count: int) -> str:
        return "" if evidence.found.sketched else f" in {_elements(count)}"

    findings = []
    if infinities:
        findings.append(f"overflow to infinity{where(infinities)}")
    if nans:
        findings.append(f"new NaNs{where(nans)}, as from 0/0 or inf - inf")
    if not findings:
        return None
    text = f"{' and '.join(findings)}; {_range(evidence.limits.name)}"
    return Diagnosis(Pattern.NON_FINITE, text)


def underflow(evidence: Evidence) -> Diagnosis | None:
    """Detect tiny numbers that became zero, where nothing else is wrong."""
    if not evidence.limits:
        return None
    threshold = evidence.limits.tiny
    if not evidence.has_few_bits:
        # Somewhat larger numbers count too, since an intermediate may be what underflowed.
        threshold /= max(evidence.eps, 1e-6)
    flushed = 0
    largest = 0.0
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
    text = (
        f"underflow or flush to zero: {_elements(flushed)} of size up to {largest:.2g} "
        f"became 0; {_range(evidence.limits.name)}"
    )
    return Diagnosis(Pattern.UNDERFLOW, text)


def lost_precision(evidence: Evidence) -> Diagnosis | None:
    """Detect values that all fit a narrower format, which the reference's don't."""
    # A few values may be round numbers by chance, so they must be the reference's own rounding.
    steps = 64 if evidence.size >= 8 else 0.5
    for name, eps in _NARROWER_EPS.items():
        near = evidence.found.largest_error <= steps * eps * evidence.found.magnitude
        if 0 < evidence.eps < eps and near and _fits(evidence, name):
            text = f"precision lost on the way: every value now fits {name}; the reference doesn't"
            return Diagnosis(Pattern.LOST_PRECISION, text)
    return None


def _fits(evidence: Evidence, name: str) -> bool:
    """Tell whether the values fit the narrower format, and the reference's don't."""
    reference_fits = True
    for blocks in evidence.finite_blocks():
        actual, expected = map(real_parts, blocks)
        if not _all_fit(actual, name):
            return False
        reference_fits = reference_fits and _all_fit(expected, name)
    return not reference_fits


def _all_fit(reals: Array, name: str) -> bool:
    if name == "bfloat16":
        # This goes by the bits, since loading ml_dtypes can take longer than the whole failure.
        narrowed = (reals.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
    else:
        narrowed = reals.astype(name)
    return bool((narrowed == reals).all())


def last_printed_digit(evidence: Evidence) -> Diagnosis | None:
    """Detect numbers that were read back from a text, a few of which rounding has tipped over."""
    found = evidence.found
    if evidence.pair.dtype != "float64" or not evidence.noise < found.largest_error < math.inf:
        return None
    first_block = next(evidence.finite_blocks(), None)
    if first_block is None or found.changed * 2 > evidence.size + 1:
        return None
    actual, expected = first_block
    sample = [*expected[:_PRINTED_SAMPLE], *actual[actual != expected][:_PRINTED_SAMPLE]]
    printed = printed_as([repr(float(x)) for x in sample], np.array(sample, float))
    if printed is None or printed.digits > _MOST_PRINTED_DIGITS:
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
    return Diagnosis(Pattern.LAST_DIGIT, text, {name: float(f"1.1e{unit}")})


def one_level(evidence: Evidence) -> Diagnosis | None:
    """Detect integer samples or pixels that were scaled to floats, and are one level off."""
    found = evidence.found
    if not evidence.limits or evidence.pair.dtype.startswith("complex"):
        return None
    slack = 4 * max(evidence.eps, _NARROWER_EPS["float32"]) * max(found.magnitude, 1)
    scales = [x for x in _FULL_SCALES if abs(found.largest_error - 1 / x) <= slack < 0.1 / x]
    first_block = next(evidence.finite_blocks(), None) if scales else None
    if first_block is None:
        return None
    levels = np.unique(np.concatenate(first_block).astype(np.float64))
    for scale in scales:
        is_on_grid = np.abs(levels - np.round(levels * scale) / scale).max() <= slack
        if is_on_grid and len(levels) >= _FEWEST_LEVELS:
            text = (
                f"these are integers over {scale:,}, as scaled audio or pixels are, and rounding "
                f"may put {_elements(found.changed)} one level off"
            )
            return Diagnosis(Pattern.ONE_LEVEL, text, {"atol": float(f"{1.1 / scale:.1e}")})
    return None


def coarser_type(evidence: Evidence) -> Diagnosis | None:
    """Detect two arrays that were both computed in a narrower format, and then widened."""
    found = evidence.found
    if not evidence.limits or not found.relative_error <= max(DEFAULT_TOLERANCES.values()):
        return None
    name = coarsest_fit_of_both(evidence)
    if name is None or found.relative_error > DEFAULT_TOLERANCES[name]:
        return None
    text = (
        f"computed in {name} and widened to {evidence.pair.dtype}: the values and the reference "
        "both fit it, and differ within its default tolerance"
    )
    return Diagnosis(Pattern.COARSER_TYPE, text)


def coarsest_fit_of_both(evidence: Evidence) -> str | None:
    """Return the coarser type in which both arrays were computed, if there is one."""
    blocks = (block for pair in evidence.finite_blocks() for block in pair)
    return coarsest_fit(blocks, evidence.pair.dtype)


@np.errstate(all="ignore")
def coarsest_fit(blocks: Iterable[Array], dtype: str) -> str | None:
    """Return a coarser type than `dtype` that holds every value, and whose last bits they use.

    Round numbers such as 700.0 and 0.25 fit any type, which says nothing of how they were made.
    """
    limits = float_format(dtype)
    last_bits = {name: 0 for name, eps in _NARROWER_EPS.items() if limits and limits.eps < eps}
    fractions = 0
    for block in blocks:
        reals = real_parts(block)
        if not _all_fit(reals, "float32"):  # which holds all that the others do
            return None
        last_bits = {name: count for name, count in last_bits.items() if _all_fit(reals, name)}
        if not last_bits:
            return None
        mantissas = np.frexp(reals[reals % 1 != 0])[0]
        fractions += len(mantissas)
        for name in last_bits:
            # float32 has so many bits that any of its last eight is proof enough.
            step = _NARROWER_EPS[name] * (128 if name == "float32" else 1)
            last_bits[name] += int(np.count_nonzero(mantissas % step))
    # About half of all computed numbers use the last bit, so a quarter of them is enough.
    for name, count in last_bits.items():
        if count >= max(fractions / 4, 1 if name == "float32" else 8):
            return name
    return None


def _elements(count: int) -> str:
    return "1 element" if count == 1 else f"{count} elements"


def _range(name: str) -> str:
    limits = float_format(name)
    assert limits is not None
    return f"{name} spans {limits.tiny:.3g} to {limits.largest:.3g}"
