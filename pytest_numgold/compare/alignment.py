"""Moves an array, within what its rule allows, as close to its reference as it can come.

Every rule only ever applies a move of its own equivalence. So a poor choice of move can raise a
false alarm, but can't make a wrong value pass.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_numgold.compare import equivalences as rules
from pytest_numgold.compare.equivalences import Equivalence
from pytest_numgold.compare.reordering import renumbered, reordered
from pytest_numgold.values import keys
from pytest_numgold.values.dtypes import (
    Array,
    arithmetic_dtype,
    float_format,
    is_extension,
    is_integer,
    is_number,
    largest_value,
    numpy_dtype,
)
from pytest_numgold.values.leaf import Leaf, Source, gather

__tracebackhide__ = True


def suits(rule: Equivalence, source: Source) -> bool:
    """Tell by its dtype whether a rule for a whole nest is meant for this array of it."""
    return not source.exact and _needs(rule, source.dtype) is None


def _needs(rule: Equivalence, dtype: str) -> str | None:
    """Return the kind of array that a rule takes, or None if it takes this dtype."""
    is_float = float_format(dtype) is not None
    match rule:
        case rules.Labels() if not is_integer(dtype):
            return "integers"
        case rules.Sign() if not (is_float or dtype.startswith("int")):
            return "signed numbers"
        case rules.Angle() if not (is_float or is_integer(dtype)) or "complex" in dtype:
            return "real numbers"
        case rules.Eigenspaces() | rules.Offset() if not is_float:
            return "floating-point numbers"
    return None


def align(
    rule: Equivalence,
    actual: Mapping[str, Source],
    reference: Mapping[str, Source],
    path: str,
    allowed: Callable[[str], float],
) -> tuple[Leaf, Leaf]:
    """Return the array at `path` aligned, and its reference, each in its own dtype.

    `allowed(path)` is the absolute allowance of an array. Two arrays that differ in shape or in
    kind come back as they are, for the comparison to report.
    """
    now, was = _whole(actual[path]), _whole(reference[path])
    if now.shape != was.shape or not _are_alike(rule, now.dtype, was.dtype):
        return now, was
    if not now.array.size:
        return now, was
    if not isinstance(rule, rules.BuiltIn):
        return _holding(now, _by_function(rule, now, was, path)), was
    with np.errstate(all="ignore"):
        match rule:
            case rules.Sign(axis):
                aligned = _turned(now.array, _wide(was.array), axis)
            case rules.Eigenspaces():
                source = _eigenvalues_path(rule, reference, path)
                if source == path:
                    return now, was
                values = _wide(gather(reference[source]))
                aligned = _mixed(_wide(now.array), _wide(was.array), values, allowed(source))
            case rules.Order(axis):
                aligned = reordered(now, was, axis, allowed(path))
            case rules.Labels():
                # A label that is off by one is no closer than any other.
                labels = renumbered(now.array, was.array)
                return Leaf(labels, now.dtype, now.device, exact=True), was
            case rules.Angle(period):
                aligned = _unwrapped(now, was, period)
            case rules.Offset(axis):
                aligned, centred = _centred(now, was, axis)
                was = _holding(was, centred)
        return _holding(now, aligned), was


def _whole(source: Source) -> Leaf:
    if isinstance(source, Leaf):
        return source
    return Leaf(gather(source), source.dtype, exact=source.exact, printed=source.printed)


def _holding(leaf: Leaf, array: Any) -> Leaf:
    """Return a leaf like this one that holds other numbers, in the same dtype."""
    held = np.asarray(array).astype(numpy_dtype(leaf.dtype), copy=False)
    return replace(leaf, data=held)


def _wide(array: Array) -> Array:
    array = array.astype(np.float32) if is_extension(array.dtype) else array
    return array.astype(np.promote_types(array.dtype, np.float64))


def _are_alike(rule: Equivalence, first: str, second: str) -> bool:
    both_numbers = is_number(first) and is_number(second)
    return first == second or (both_numbers and _needs(rule, first) == _needs(rule, second))


def check_rule(rule: Equivalence, value: Mapping[str, Source], path: str) -> None:
    """Raise TypeError for a dtype that a rule doesn't take, or ValueError for a bad argument."""
    leaf = value[path]
    if needed := _needs(rule, leaf.dtype):
        raise TypeError(f"{rule!r} takes {needed}, but value{path} has dtype {leaf.dtype}")
    if isinstance(rule, rules.Eigenspaces):
        _eigenvalues_path(rule, value, path)
    if not isinstance(rule, rules.Sign | rules.Order | rules.Offset):
        return
    if isinstance(rule, rules.Order) and rule.is_sparse:
        return
    if rule.axis is not None and not -len(leaf.shape) <= rule.axis < len(leaf.shape):
        raise ValueError(
            f"{rule!r} needs axis {rule.axis}, but value{path} has shape {leaf.shape}. "
            "Choose another axis, or give the rule only for the keys that it is meant for."
        )
    length = math.prod(leaf.shape) if rule.axis is None else leaf.shape[rule.axis]
    if isinstance(rule, rules.Offset) and length == 1:
        raise ValueError(
            f"{rule!r} would accept any value{path}, because each vector of the shape "
            f"{leaf.shape} has one element. Choose another axis."
        )


def _directions(array: Array, axis: int | None) -> Array:
    """Make an array finite, and scale it so that products neither overflow nor underflow."""
    finite = np.where(np.isfinite(array), array, 0)
    sizes = np.abs(finite).max(axis, keepdims=True)
    scaled = finite / np.where(sizes > 0, sizes, 1)
    directions: Array = np.where(np.isinf(array), np.sign(np.nan_to_num(array.real)), scaled)
    return directions


def _turned(actual: Array, reference: Array, axis: int | None) -> Any:
    """Give each vector along `axis` the sign or phase that brings it closest to the reference."""
    wide = _wide(actual)
    products = np.conj(_directions(wide, axis)) * _directions(reference, axis)
    overlap = products.sum(axis, keepdims=True)
    if wide.dtype.kind != "c":
        exact = actual if actual.dtype.kind == "i" else wide
        return np.where(overlap.real < 0, -exact, exact)
    phase = np.where(overlap == 0, 1, overlap / np.abs(overlap))
    return np.where(np.isfinite(wide), wide * phase, wide)


def _eigenvalues_path(rule: rules.Eigenspaces, reference: Mapping[str, Source], path: str) -> str:
    """Find the eigenvalues that a rule names. Of several, take those nearest in the nest."""
    keys.require_matches([rule.key], reference, repr(rule))
    named = [
        other
        for other, source in reference.items()
        if keys.match(rule.key, other) is not None and not source.exact and is_number(source.dtype)
    ]
    shape = reference[path].shape
    wanted = shape[:-2] + shape[-1:]
    fitting = [x for x in named if len(shape) >= 2 and reference[x].shape == wanted]
    if not fitting and path in named:
        return path
    if not fitting:
        found = ", ".join(f"value{x} has shape {reference[x].shape}" for x in named[:3])
        raise ValueError(
            f"{rule!r} takes a matrix with one eigenvalue for each column, but value{path} has "
            f"shape {shape} and {found or 'the key matches no numbers'}"
        )
    shared = {x: keys.shared_depth(x, path) for x in fitting}
    nearest = [x for x in fitting if shared[x] == max(shared.values())]
    if len(nearest) > 1:
        raise ValueError(
            f"the key of {rule!r} matches both value{nearest[0]} and value{nearest[1]}. "
            f"Spell out the one that belongs to value{path}."
        )
    return nearest[0]


def _mixed(actual: Array, reference: Array, eigenvalues: Array, allowance: float) -> Any:
    """Rotate the eigenvectors of each repeated eigenvalue towards those of the reference."""
    aligned = _turned(actual, reference, -2)
    for matrix in np.ndindex(actual.shape[:-2]):
        for columns in _degenerate_groups(eigenvalues[matrix], allowance):
            basis = actual[matrix][:, columns]
            target = reference[matrix][:, columns]
            if np.isfinite(basis).all() and np.isfinite(target).all():
                overlap = _directions(basis, None).conj().T @ _directions(target, None)
                overlap = overlap.astype(complex)  # LAPACK has no long double
                # Take the nearest unitary mix. A least-squares fit would also accept wrong lengths.
                left, _, right = np.linalg.svd(overlap if basis.dtype.kind == "c" else overlap.real)
                aligned[matrix][:, columns] = basis @ (left @ right)
    return aligned


def _degenerate_groups(eigenvalues: Array, allowance: float) -> list[Array]:
    """Return the columns of each set of eigenvalues that steps of `allowance` connect."""
    groups = np.arange(len(eigenvalues))
    for column, value in enumerate(eigenvalues):
        near = np.abs(eigenvalues[:column] - value) <= allowance
        if near.any():
            groups[np.isin(groups, groups[:column][near])] = groups[column]
    names, counts = np.unique(groups, return_counts=True)
    return [np.flatnonzero(groups == name) for name in names[counts > 1]]


def _unwrapped(actual: Leaf, reference: Leaf, period: float) -> Any:
    """Move each angle by whole periods to where it is closest to the reference."""
    if is_integer(actual.dtype) and is_integer(reference.dtype):
        # Python's integers don't wrap.
        now, was = actual.array.astype(object), reference.array.astype(object)
        same = np.asarray((now - was) % period.as_integer_ratio()[0] == 0, bool)
        limits = np.iinfo(numpy_dtype(actual.dtype))
        return np.where(same & (limits.min <= was) & (was <= limits.max), was, now)
    now, was = _wide(actual.array), _wide(reference.array)
    # Remainders are exact, where the difference of a huge and a small angle is not.
    gap = np.fmod(now, period) - np.fmod(was, period)
    nearest = was + (gap - period * np.round(gap / period))
    moves = np.isfinite(nearest) & (np.abs(now - was) > period / 2)
    if is_integer(actual.dtype):
        moves &= nearest.astype(actual.array.dtype) == nearest
    return np.where(moves, nearest, now)


def _centred(actual: Leaf, reference: Leaf, axis: int | None) -> tuple[Any, Any]:
    """Remove the mean of each vector along `axis`, from both arrays.

    Infinities and a dtype's extremes are masks, which neither count nor shift.
    """
    largest = min(largest_value(actual.dtype), largest_value(reference.dtype))
    now, was = _wide(actual.array), _wide(reference.array)
    ordinary_now = np.abs(now) < largest
    ordinary_was = np.abs(was) < largest

    def mean(array: Array, counted: Array) -> Any:
        count = np.maximum(counted.sum(axis, keepdims=True), 1)
        return (np.where(counted, array, 0) / count).sum(axis, keepdims=True)

    centred = np.where(ordinary_was, was - mean(was, ordinary_was), was)
    # Start from the gaps, so that equal vectors stay equal however their mean rounds.
    gaps = now - was
    shift = mean(gaps if now.dtype.kind == "c" else gaps.real, ordinary_now & ordinary_was)
    centre = mean(was if now.dtype.kind == "c" else was.real, ordinary_was)
    return np.where(ordinary_now, now - shift - centre, now), centred


def _by_function(function: Callable[[Any, Any], Any], now: Leaf, was: Leaf, path: str) -> Array:
    """Align an array with the user's own function, and check what that returns."""

    def given(leaf: Leaf) -> Array:
        """Return a copy to change at will, in a dtype that all of NumPy takes."""
        widened = is_extension(leaf.array.dtype)
        return leaf.array.astype(
            arithmetic_dtype(leaf.dtype) if widened else numpy_dtype(leaf.dtype)
        )

    name = f"the rule {rules.name_of(function)}"
    result = function(given(now), given(was))
    is_verdict = isinstance(result, bool | np.bool_) and now.dtype != "bool"
    if result is None or is_verdict:
        raise TypeError(
            f"{name} returned {type(result).__name__} for value{path}. "
            "It must return the actual array, aligned to the reference."
        )
    aligned = np.asarray(result)
    if aligned.shape != now.shape:
        raise ValueError(
            f"{name} returned the shape {aligned.shape} for value{path}, which has {now.shape}"
        )
    if not _survives(aligned, now.dtype):
        raise TypeError(
            f"{name} returned {aligned.dtype} values that value{path} can't hold in {now.dtype}"
        )
    return aligned


@np.errstate(all="ignore")
def _survives(array: Array, dtype: str) -> bool:
    """Tell whether a cast to `dtype` does no more than round."""
    if float_format(dtype):
        kinds = "iufc" if "complex" in dtype else "iuf"
        return array.dtype.kind in kinds or is_extension(array.dtype)
    if not is_number(dtype):
        return numpy_dtype(dtype) == array.dtype or (dtype, array.dtype.kind) == ("str", "U")
    return array.dtype.kind in "biuf" and bool((array.astype(numpy_dtype(dtype)) == array).all())
