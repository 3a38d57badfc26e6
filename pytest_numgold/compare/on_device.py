"""Two tensors on one GPU are compared there, and go to the host only if they may fail."""

import sys
from typing import Any

from pytest_numgold.compare import outliers, shifts
from pytest_numgold.compare.arrays import coarser
from pytest_numgold.compare.differences import Allowance
from pytest_numgold.compare.rule import Defaults, Rule
from pytest_numgold.compare.tolerance import resolve
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.gpu import GpuTensor, as_bytes
from pytest_numgold.values.leaf import Leaf

# The limits are rounded to float32 there, so this keeps them inside those that the host applies.
_INSIDE = 1 - 1e-6


def surely_agree(
    actual: Leaf, expected: Leaf, rule: Rule, defaults: Defaults, *, bitwise: bool
) -> bool:
    """Tell whether two arrays pass. If this is false, they may still pass on the host."""
    first, second = actual.data, expected.data
    if not (isinstance(first, GpuTensor) and isinstance(second, GpuTensor)):
        return False
    if first.shape != second.shape or first.tensor.device != second.tensor.device:
        return False
    dtypes = {actual.dtype, expected.dtype}
    if len(dtypes) == 1 and all(as_bytes(x).equal(as_bytes(y)) for x, y in _slabs(first, second)):
        return True
    is_float = dtypes <= {"bfloat16", "float16", "float32", "float64"}
    if bitwise or actual.exact or expected.exact or not is_float:
        return False
    dtype = coarser(actual.dtype, expected.dtype)
    magnitude = _magnitude(second, dtypes)
    if magnitude is None:
        return False
    return _are_within(first, second, resolve(dtype, magnitude, rule, defaults))


def _slabs(first: GpuTensor, second: GpuTensor) -> list[tuple[Any, Any]]:
    """Cut both alike, so that no temporary is as large as either."""
    return [(first.tensor[index], second.tensor[index]) for _, index in first.slabs()]


def _magnitude(expected: GpuTensor, dtypes: set[str]) -> float | None:
    """Return the largest size, or None if a NaN, a mask or a fill value needs a closer look."""
    low, high = map(float, expected.tensor.aminmax())
    for limits in filter(None, map(float_format, dtypes)):
        if not -limits.largest < low <= high < limits.largest:
            return None
        if outliers.is_candidate(low, high, limits):
            return None
    return max(-low, high)


def _are_within(actual: GpuTensor, expected: GpuTensor, allowance: Allowance) -> bool:
    torch = sys.modules["torch"]
    wide = torch.float64 if "float64" in (actual.dtype, expected.dtype) else torch.float32
    outside = shifted = 0
    for first, second in _slabs(actual, expected):
        sizes = second.to(wide).abs()
        errors = (first.to(wide) - second.to(wide)).abs()
        limits = _INSIDE * (allowance.atol + allowance.rtol * sizes)
        outside += (~((errors <= limits) & errors.isfinite())).sum()
        if allowance.most_shifted:
            shifted += (errors > _INSIDE * shifts.SHIFT * sizes).sum()
    return not int(outside) and int(shifted) <= allowance.most_shifted * expected.tensor.numel()
