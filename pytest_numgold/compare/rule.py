"""Defines what a caller asks of a comparison. Every run imports it, so it imports no NumPy."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

__tracebackhide__ = True

# These are shares of an array's magnitude. docs/measurements.md shows how they fare.
DEFAULT_TOLERANCES = {
    "float128": 1e-14,
    "float80": 1e-14,
    "float64": 1e-11,
    "float32": 1e-5,
    "float16": 4e-3,
    "bfloat16": 3e-2,
}

# A rule holds any of tol, floor, rtol and atol that the caller gave.
Rule = dict[str, float]

_SCALED = frozenset({"tol", "floor"})
_ELEMENTWISE = frozenset({"rtol", "atol"})


class ErrorBars(float):
    """Holds an `atol` for each element. As a number it is their median, which alone is stored."""

    array: Any
    dims: tuple[str, ...]  # of a labelled array

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__


def _error_bars(value: Any) -> ErrorBars:
    import numpy as np

    array = np.array(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind not in "iuf" or not array.size:
        raise TypeError(f"atol must be a number or an array of numbers, not {value!r}")
    if not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError("each element of atol must be finite and not negative")
    bars = ErrorBars(np.median(array))
    bars.array = array.astype(float)
    bars.dims = tuple(map(str, getattr(value, "dims", ())))
    return bars


class Defaults(NamedTuple):
    """Holds a project's own tolerances by dtype, and its floor."""

    tolerances: Mapping[str, float] = {}
    floor: float = 0.0


class Rules(NamedTuple):
    """Holds what a caller asked for the arrays of one value. Both mappings go by path."""

    whole: Rule = {}  # noqa: RUF012
    parts: Mapping[str, Rule] = {}
    up_to: Mapping[str, Any] = {}

    def of(self, path: str) -> Rule:
        """Return the rule for one array."""
        return self.parts.get(path, self.whole)

    def error_bars(self, path: str) -> Any:
        """Return the array that was given as `atol` for a path, or None."""
        return getattr(self.of(path).get("atol"), "array", None)

    def has_tolerance(self, path: str) -> bool:
        """Tell whether the rule takes the place of a measurement. A floor can only widen one."""
        return bool(self.of(path).keys() - {"floor"})


def checked_tolerance(name: str, value: object) -> float:
    """Return a tolerance as a float, or raise an error that names its argument."""
    if (
        name == "atol"
        and (isinstance(value, list | tuple) or hasattr(value, "shape"))
        and not isinstance(value, Real)
    ):
        return _error_bars(value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def make_rule(**given: object) -> Rule:
    """Check the keywords that aren't None, and return them as a rule."""
    rule = {
        name: checked_tolerance(name, value) for name, value in given.items() if value is not None
    }
    if _SCALED & rule.keys() and _ELEMENTWISE & rule.keys():
        raise ValueError("give either tol and floor, or rtol and atol: they are different rules")
    return rule


def is_elementwise(rule: Rule) -> bool:
    return not _ELEMENTWISE.isdisjoint(rule)


def override(outer: Rule, inner: Rule) -> Rule:
    """Complete `inner` from `outer`, unless they are different kinds of rule."""
    if inner and is_elementwise(inner) != is_elementwise(outer):
        return inner
    return outer | inner
