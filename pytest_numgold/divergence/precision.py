"""Compares an operator's results with another run's, the CPU's, or those of a wider type."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.findings import Fault, Finding, Site
from pytest_numgold.compare.tolerance import EXACT
from pytest_numgold.compare.values import Comparison
from pytest_numgold.runtime.operators import CASTS, Call, in_wider_type, is_inexact
from pytest_numgold.values.leaf import Leaf
from pytest_numgold.values.walk import flatten

_DIFFERENCES = ("add", "add_", "sub", "sub_", "rsub")
# Tiny elements underflow all the time. That matters from this share of a result's total size.
_LEAST_LOST = 0.01
# An operator that loses less than this many digits only rounds.
_FEWEST_DIGITS = 1


def is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.device.type != "cpu")


def on_the_cpu(call: Call) -> list[Any]:
    """Run a call on copies of its inputs on the CPU, and return the results."""
    torch = sys.modules["torch"]

    def moved(item: Any) -> Any:
        if isinstance(item, torch.device):
            return torch.device("cpu")
        return item.cpu() if isinstance(item, torch.Tensor) else item

    there = call.mapped(moved)
    return there.results(there.run())


def against_the_cpu(call: Call, results: list[Any]) -> Iterator[Finding]:
    """Report a GPU's result that is beyond the default tolerance of the CPU's.

    A kernel that only the GPU has is passed over.
    """
    if not is_on_gpu(results[0]) or call.name in CASTS:
        return
    try:
        expected = on_the_cpu(call)[:1]
    except RuntimeError:
        return
    comparison = Comparison(diagnoses=False)
    if comparison.run_live(flatten(results[0]), flatten(expected[0]), bitwise=False):
        yield Finding(fault=Fault.DEVICE, site=Site(), ulps=ulps_between(results, expected))


def against_a_wider_type(call: Call, results: list[Any]) -> Iterator[Finding]:
    """Report what a result of 16 bits has lost, by running the call in float32."""
    narrow = results[0]
    if not (narrow.is_floating_point() and narrow.element_size() == 2 and narrow.numel()):
        return
    precise = in_wider_type(call, 32)
    if not precise or precise[0].shape != narrow.shape:
        return
    limits = sys.modules["torch"].finfo(narrow.dtype)
    wide = precise[0]
    result = narrow.float()
    finite = wide.isfinite()
    sizes = wide.nan_to_num(0, 0, 0).abs()
    lost = (result == 0) & (sizes < limits.tiny)
    # Casting a mask such as -1e9 is meant to give an infinity.
    is_mask = call.name in CASTS and bool((wide[result.isinf()] <= -1e9).all())
    faults = {
        Fault.OVERFLOW: not is_mask and (result.isinf() & finite).any(),
        Fault.NAN: (result.isnan() & ~wide.isnan()).any(),
        Fault.UNDERFLOW: sizes[lost].sum() > _LEAST_LOST * sizes.sum(),
    }
    yield from (Finding(fault=fault, site=Site()) for fault, found in faults.items() if found)
    if not any(faults.values()) and (size := sizes.max().item()):
        error = (result - wide).nan_to_num(0, 0, 0).abs().max().item()
        growth = max(error / (size * limits.eps / 2), _cancellation(call, size))
        if growth >= 10**_FEWEST_DIGITS:
            yield Finding(fault=Fault.DIGITS, site=Site(), digits=math.log10(growth))


def _cancellation(call: Call, size: float) -> float:
    """Return how far a difference, though exact itself, magnifies the rounding of its terms."""
    if call.name not in _DIFFERENCES:
        return 0.0
    return float(call.inputs[0].float().nan_to_num(0, 0, 0).abs().max().item()) / size


def same_bits(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and _bits(a).equal(_bits(b)) for a, b in zip(first, second, strict=True)
    )


def _bits(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    reals = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return reals.resolve_neg().view(getattr(torch, f"int{8 * reals.element_size()}"))


def ulps_between(first: Sequence[Any], second: Sequence[Any]) -> float | None:
    """Return the largest distance in ulps between the results of two runs."""
    pairs = zip(first, second, strict=False)
    found = (leaf_ulps(flatten(a)[""], flatten(b)[""]) for a, b in pairs if a.shape == b.shape)
    return max(filter(None, found), default=None)


def leaf_ulps(first: Leaf, second: Leaf) -> float | None:
    worst = Pair(first, second).measure("", EXACT, 0.0).worst
    return worst.ulps if worst and math.isfinite(worst.ulps or math.inf) else None


def describe(finding: Finding, call: Call, site: Site) -> Finding:
    """Fill in the operator, the site and the inputs of a finding."""
    inputs = call.inputs
    finding.site = site
    finding.operator = str(call.operator.overloadpacket)
    finding.shapes, finding.dtype = shapes_and_dtype(inputs)
    return finding


def shapes_and_dtype(tensors: Sequence[Any]) -> tuple[list[tuple[int, ...]], str | None]:
    """Return the shapes of the first few tensors, and the dtype of the first that has floats."""
    typed = [*filter(is_inexact, tensors), *tensors]
    dtype = str(typed[0].dtype).removeprefix("torch.") if typed else None
    return [tuple(x.shape) for x in tensors[:4]], dtype
