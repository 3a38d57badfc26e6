"""The rules of `up_to` as plain data, fit for a manifest or another process. Imports no NumPy."""

import math
from collections.abc import Callable
from typing import Any

from msgspec import Struct

__tracebackhide__ = True


class _Equivalence(
    Struct, frozen=True, tag_field="up_to", tag=str.lower, forbid_unknown_fields=True
):
    """Its repr is the call that makes it."""

    def __repr__(self) -> str:
        return f"up_to.{type(self).__name__.lower()}({self._arguments()})"

    def _arguments(self) -> str:
        return ""


class Sign(_Equivalence, frozen=True):
    axis: int | None

    def _arguments(self) -> str:
        return "" if self.axis is None else f"axis={self.axis}"


class Eigenspaces(_Equivalence, frozen=True):
    key: str | int

    def _arguments(self) -> str:
        return f'"{self.key}"' if str(self.key).isidentifier() else repr(self.key)


class Order(_Equivalence, frozen=True, omit_defaults=True):
    axis: int | None
    rows: str | None = None  # the same for the arrays of a table, whose slices move together
    is_sparse: bool = False

    def _arguments(self) -> str:
        return "" if self.axis is None else f"axis={self.axis}"


class Labels(_Equivalence, frozen=True):
    pass


class Angle(_Equivalence, frozen=True):
    period: float

    def _arguments(self) -> str:
        return "" if self.period == 2 * math.pi else f"period={self.period!r}".removesuffix(".0")


class Offset(_Equivalence, frozen=True):
    axis: int | None

    def _arguments(self) -> str:
        return "" if self.axis == -1 else f"axis={self.axis}"


BuiltIn = Sign | Eigenspaces | Order | Labels | Angle | Offset
# A user's own rule is a function of the actual array and the reference.
Equivalence = BuiltIn | Callable[[Any, Any], Any]


def checked_equivalence(rule: object) -> Equivalence:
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
