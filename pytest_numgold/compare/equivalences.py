"""Defines the rules of `up_to` as plain data, fit for a manifest. It imports no NumPy."""

import math
from collections.abc import Callable
from typing import Any

from msgspec import Struct

__tracebackhide__ = True


class _Equivalence(
    Struct, frozen=True, tag_field="up_to", tag=str.lower, forbid_unknown_fields=True
):
    """This is the base of the built-in rules. A rule's repr is the call that makes it."""

    def __repr__(self) -> str:
        return f"up_to.{type(self).__name__.lower()}({self._arguments()})"

    def _arguments(self) -> str:
        return ""


class Sign(_Equivalence, frozen=True):
    """Each vector along `axis`, or the whole array, may have another sign or complex phase."""

    axis: int | None

    def _arguments(self) -> str:
        return "" if self.axis is None else f"axis={self.axis}"


class Eigenspaces(_Equivalence, frozen=True):
    """Columns may mix where their eigenvalues, in the array at `key`, are equal."""

    key: str | int

    def _arguments(self) -> str:
        return f'"{self.key}"' if str(self.key).isidentifier() else repr(self.key)


class Order(_Equivalence, frozen=True, omit_defaults=True):
    """The slices along `axis`, or all elements, may come in another order."""

    axis: int | None
    rows: str | None = None  # the same for the arrays of a table, whose slices move together
    is_sparse: bool = False

    def _arguments(self) -> str:
        return "" if self.axis is None else f"axis={self.axis}"


class Labels(_Equivalence, frozen=True):
    """Integer labels may be renumbered."""


class Angle(_Equivalence, frozen=True):
    """Values may differ by whole periods."""

    period: float

    def _arguments(self) -> str:
        return "" if self.period == 2 * math.pi else f"period={self.period!r}".removesuffix(".0")


class Offset(_Equivalence, frozen=True):
    """Each vector along `axis`, or the whole array, may be shifted by a constant."""

    axis: int | None

    def _arguments(self) -> str:
        return "" if self.axis == -1 else f"axis={self.axis}"


BuiltIn = Sign | Eigenspaces | Order | Labels | Angle | Offset
# A user's own rule is a function of the actual array and the reference.
Equivalence = BuiltIn | Callable[[Any, Any], Any]


def checked_equivalence(rule: object) -> Equivalence:
    """Return what was given as `compare=`, or raise TypeError if it is no rule."""
    if isinstance(rule, BuiltIn):
        return rule
    if not callable(rule):
        raise TypeError(
            f"compare takes a rule of up_to or a function of (actual, reference), not {rule!r}"
        )
    if getattr(rule, "__module__", None) == "pytest_numgold.up_to":
        name = getattr(rule, "__name__", "")
        raise TypeError(f"compare takes the result of the call up_to.{name}(...), not the function")
    return rule


def name_of(rule: Equivalence) -> str:
    if isinstance(rule, BuiltIn):
        return repr(rule)
    return str(getattr(rule, "__name__", type(rule).__name__))
