"""Comparing and describing the results of an operator."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from pytest_numgold.compare.findings import Finding, Site
from pytest_numgold.compare.measure import Pair
from pytest_numgold.compare.tolerance import EXACT
from pytest_numgold.runtime.operators import Call, is_inexact
from pytest_numgold.values.leaf import Leaf
from pytest_numgold.values.walk import flatten


def same_bits(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and _bits(a).equal(_bits(b)) for a, b in zip(first, second, strict=True)
    )


def _bits(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    reals = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return reals.resolve_neg().view(getattr(torch, f"int{8 * reals.element_size()}"))


def ulps_between(first: Sequence[Any], second: Sequence[Any]) -> float | None:
    """At the element that is furthest off, of the result where that is the most."""
    pairs = zip(first, second, strict=False)
    found = (leaf_ulps(flatten(a)[""], flatten(b)[""]) for a, b in pairs if a.shape == b.shape)
    return max(filter(None, found), default=None)


def leaf_ulps(first: Leaf, second: Leaf) -> float | None:
    worst = Pair(first, second).measure("", EXACT, 0.0).worst
    return worst.ulps if worst and math.isfinite(worst.ulps or math.inf) else None


def describe(finding: Finding, call: Call, site: Site) -> Finding:
    inputs = call.inputs
    finding.site, finding.operator = site, str(call.operator.overloadpacket)
    finding.shapes, finding.dtype = shapes_and_dtype(inputs)
    return finding


def shapes_and_dtype(tensors: Sequence[Any]) -> tuple[list[tuple[int, ...]], str | None]:
    typed = [*filter(is_inexact, tensors), *tensors]
    dtype = str(typed[0].dtype).removeprefix("torch.") if typed else None
    return [tuple(x.shape) for x in tensors[:4]], dtype
