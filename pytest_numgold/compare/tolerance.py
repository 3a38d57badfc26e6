"""Resolves what the caller, the golden and the project say into one allowance."""

import math
import sys
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from pytest_numgold.compare import shifts
from pytest_numgold.compare.differences import Allowance, Blindness
from pytest_numgold.compare.rule import (
    DEFAULT_TOLERANCES,
    Defaults,
    ErrorBars,
    Rule,
    is_elementwise,
)
from pytest_numgold.values.dtypes import float_format, is_number

EXACT = Allowance("exact", 0.0)

# Tiny elements beside moderate ones are usually rounding residue, or a tail that fades out. So a
# large element is said to hide the typical ones only if those aren't small, or if it is huge.
_SMALL = 1e-3
_LARGE = 100
_HUGE = 1e8


def default_tolerance(dtype: str, defaults: Defaults) -> float:
    """Return the share of its magnitude by which an array may be off, unless a test says."""
    limits = float_format(dtype)
    if limits is None:
        return 0.0
    # Formats of 8 bits and fewer get one step at the top of their range.
    builtin = DEFAULT_TOLERANCES.get(limits.name, limits.eps)
    return defaults.tolerances.get(limits.name, builtin)


def resolve(
    dtype: str, magnitude: float, rule: Rule, defaults: Defaults, measured: Allowance | None = None
) -> Allowance:
    """Return the allowance for one array.

    The caller's rule comes first, then a stored measurement, the project's defaults and ours.
    """
    limits = float_format(dtype)
    if not is_number(dtype) or dtype == "bool":
        return EXACT
    if is_elementwise(rule):
        return Allowance(_describe(rule), float(rule.get("atol", 0)), rule.get("rtol", 0.0))
    if limits is None and "tol" not in rule:
        return measured or EXACT
    tol = rule.get("tol", default_tolerance(dtype, defaults))
    floor = rule.get("floor", defaults.floor)
    atol = min(tol * max(floor, magnitude), sys.float_info.max)
    is_set = bool(limits and limits.name in defaults.tolerances)
    # A setting that was loosened since the measurement takes effect at once.
    if measured and not rule and not ((is_set or floor) and atol > widest(measured)):
        return measured
    if measured and "tol" not in rule and (widest(measured) > atol or measured.region):
        if growth := measured.growth:
            atols = tuple(max(each, atol) for each in growth.atols)
            return replace(measured, growth=replace(growth, atols=atols))
        atols = tuple(max(each, atol) for each in measured.atols)
        return replace(loosest(measured, Allowance(measured.source, atol)), atols=atols)
    terms = _describe({"tol": tol} | ({"floor": floor} if floor else {}))
    if "tol" in rule:
        return Allowance(terms, atol)
    origin = "ini" if is_set else "default"
    is_by_size = shifts.applies_to(limits) and not (is_set or floor)
    return Allowance(f"{origin} {terms}", atol, most_shifted=shifts.USUAL_SHARE * is_by_size)


def allowed_at(allowance: Allowance, size: float) -> float:
    """Return the error that an element of this size may have."""
    return min(allowance.atol + allowance.rtol * size, allowance.cap or math.inf)


def blindness(
    allowance: Allowance, magnitude: float, typical_size: Callable[[], float]
) -> Blindness | None:
    """Tell why zeros, or other values of the array's typical size, would pass, if they would."""

    if allowance.growth:  # its first steps are what is checked
        allowance = Allowance(allowance.source, allowance.growth.atols[0])
    allowed = partial(allowed_at, allowance)

    if not magnitude or not allowed(magnitude):
        return None
    if allowance.near_zero:
        return Blindness.NEAR_ZERO
    if allowed(magnitude) >= magnitude:
        return Blindness.WIDE
    is_wide = 10 * allowed(0) >= magnitude
    if not is_wide and magnitude < _LARGE:
        return None
    typical = typical_size()  # This reads the array, so it comes last.
    if allowed(typical) < typical:
        return None
    if is_wide:
        return Blindness.WIDE
    return Blindness.OUTLIERS if typical >= _SMALL or magnitude >= _HUGE else None


def widest(measured: Allowance) -> float:
    """Return the most that a measured allowance permits, outside any noisy region."""
    return measured.atol if measured.cap is None else measured.cap


def loosest(first: Allowance, second: Allowance) -> Allowance:
    """Return an allowance that passes what either of two does."""
    region = first.region or second.region
    atol = max(map(widest, (first, second)))
    region_atol = max(first.region_atol, second.region_atol)
    if second.region not in (None, region):
        atol = max(atol, region_atol)
        region = None
        region_atol = 0.0
    near_zero = first.near_zero or second.near_zero
    return Allowance(
        first.source, atol, region=region, region_atol=region_atol, near_zero=near_zero
    )


def round_up(value: float) -> float:
    """Round up to two digits, so that a stored tolerance is easy to read."""
    return min(float(f"{value * 1.05:.1e}"), sys.float_info.max)


def _describe(rule: Rule) -> str:
    return ", ".join(
        "atol=array" if isinstance(value, ErrorBars) else f"{name}={value:g}"
        for name, value in rule.items()
    )
