"""This module works out how finely a column of numbers was printed."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Printed
from pytest_numgold.values.text.scanning import in_python_syntax

# With fewer digits, as in 0.25, a number was more likely typed than rounded.
FEWEST_DIGITS = 4
# With more, the float64 ends before the digits do.
_MOST_DIGITS = 15
# The share of a last digit by which the division in `_fit` may miss a whole number.
_SLIP = 0.01
# Looking a power up is several times faster than computing it.
_LEAST_EXPONENT = -324
_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(_LEAST_EXPONENT, 309)])


def printed_as(sample: Sequence[str], numbers: Array) -> Printed | None:
    """Return the format of the numbers, if their last digit may be the result of rounding."""
    printed = format_of(sample, numbers)
    return printed if printed and printed.digits >= FEWEST_DIGITS else None


@np.errstate(all="ignore")
def format_of(sample: Sequence[str], numbers: Array) -> Printed | None:
    """Return the coarsest format that gives all the numbers. `sample` has some as written."""
    written = [Decimal(in_python_syntax(x)).as_tuple() for x in set(sample)]
    finite = [(len(x.digits), -x.exponent) for x in written if isinstance(x.exponent, int)]
    sizes = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    if not (finite and sizes.size):
        return None
    digits, decimals = map(max, zip(*finite, strict=True))
    # The sample may lack the largest number of a fixed format, or the smallest of a scientific one.
    extremes = np.array([sizes.max(), sizes.min()])
    most, fewest = (math.floor(math.log10(x)) + 1 for x in extremes)
    formats = [Printed(digits, decimals), Printed(max(digits, most + decimals), decimals)]
    formats += [Printed(x, max(decimals, x - fewest)) for x in range(digits, _MOST_DIGITS + 1)]
    for printed in dict.fromkeys(x for x in formats if x.digits <= _MOST_DIGITS):
        # The extremes rule out most formats, at no cost.
        if _fit(extremes, printed) and _fit(sizes, printed):
            return printed
    return None


def _fit(sizes: Array, printed: Printed) -> bool:
    steps = sizes / last_digit(sizes, printed)
    return not (abs(steps - steps.round()) > _SLIP).any()


@np.errstate(all="ignore")
def last_digit(numbers: Array, printed: Printed) -> Any:
    """Return one unit of each number's last digit, whether the format is fixed or scientific."""
    exponents = np.floor(np.log10(np.abs(numbers))) + 1 - printed.digits
    exponents = np.fmax(np.where(exponents < np.inf, exponents, 0), -printed.decimals)
    return _POWERS_OF_TEN.take(exponents.astype(np.intp) - _LEAST_EXPONENT, mode="clip")
