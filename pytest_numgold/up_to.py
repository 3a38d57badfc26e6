"""These rules for `compare=` say what may differ between two values that mean the same.

Each aligns an array to its reference before the comparison within tolerance. A bitwise check still
takes the raw bits.
"""

import math
from numbers import Integral, Real

from pytest_numgold.compare import equivalences
from pytest_numgold.values.keys import Key, checked_key

__all__ = ["angle", "eigenspaces", "labels", "offset", "order", "sign"]
__tracebackhide__ = True


def sign(axis: int | None = None) -> equivalences.Sign:
    """Each vector along `axis` may flip, or turn if it is complex. `axis=0` means columns.

    Without an axis, the whole array is one vector.
    """
    return equivalences.Sign(None if axis is None else _checked_axis(axis))


def eigenspaces(key: Key) -> equivalences.Eigenspaces:
    """Columns may flip, and mix where the eigenvalues under `key` are equal within tolerance."""
    return equivalences.Eigenspaces(checked_key(key))


def order(axis: int | None = None) -> equivalences.Order:
    """The slices along `axis`, or all elements, may come in any order. `axis=0` means rows."""
    return equivalences.Order(None if axis is None else _checked_axis(axis))


def labels() -> equivalences.Labels:
    """Integer labels may be renumbered. A negative label means noise, and must stay."""
    return equivalences.Labels()


def angle(period: float = 2 * math.pi) -> equivalences.Angle:
    """Each value may differ by whole periods."""
    if isinstance(period, bool) or not isinstance(period, Real):
        raise TypeError(f"period must be a number, not {period!r}")
    if not 0 < float(period) < math.inf:
        raise ValueError(f"period must be finite and positive, not {period}")
    return equivalences.Angle(float(period))


def offset(axis: int | None = -1) -> equivalences.Offset:
    """Each vector along `axis` may shift by a constant, as logits may.

    The tolerance is scaled by the magnitude of the centred vectors.
    """
    return equivalences.Offset(None if axis is None else _checked_axis(axis))


def _checked_axis(axis: object) -> int:
    if isinstance(axis, bool) or not isinstance(axis, Integral):
        raise TypeError(f"axis must be a whole number or None, not {axis!r}")
    return int(axis)
