"""Causes that are a choice of convention, which a rule of `up_to` accepts."""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from pytest_numgold.compare import equivalences as rules
from pytest_numgold.compare.alignment import align, suits
from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.diagnosis.evidence import Evidence
from pytest_numgold.compare.differences import Allowance, Difference
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.statistics import summarize
from pytest_numgold.compare.tolerance import default_tolerance
from pytest_numgold.values.dtypes import Array, float_format, is_integer, real_parts
from pytest_numgold.values.keys import key_of
from pytest_numgold.values.leaf import Source, gather

# A rule holds several copies of a whole array, so only small ones are tried with it.
_MOST_ALIGNED = 1 << 18
_MOST_LABELS = 1 << 12
_MOST_TURNS = 4
_LEAST_SHIFT = 0.01
_MOST_NEIGHBOURS = 4
_PERIODS = {2 * math.pi: "2 pi", 360.0: "360 degrees"}


def wrapped_angle(evidence: Evidence) -> str | None:
    found = evidence.found
    if not evidence.limits or "complex" in evidence.pair.dtype:
        return None
    for period, name in _PERIODS.items():
        largest = max(found.magnitude, found.largest_error)
        sized = period * 0.9 < found.largest_error and largest < _MOST_TURNS * period
        if sized and _differs_by_turns(evidence, period):
            text = f"a wrapped angle: the values differ by whole turns of {name}"
            return evidence.curable(text, rules.Angle(period))
    return None


def _differs_by_turns(evidence: Evidence, period: float) -> bool:
    noise = evidence.noise * max(1, period / (evidence.found.magnitude or period))
    for _, actual, expected in evidence.changed_blocks():
        gaps = actual.astype(np.float64) - expected
        if (np.abs(gaps - period * np.round(gaps / period)) > noise).any():
            return False
    return True


def renumbered_labels(evidence: Evidence) -> str | None:
    if not is_integer(evidence.pair.dtype) or not evidence.same_dtype:
        return None
    # Any integers that seldom repeat are a renumbering of any others.
    most = min(evidence.size // 2, _MOST_LABELS)
    new_of: dict[int, int] = {}
    for _, actual, expected in evidence.all_blocks():
        old, first, codes = np.unique(expected, return_index=True, return_inverse=True)
        if len(old) > most or (actual[first][codes] != actual).any():
            return None
        pairs = zip(old.tolist(), actual[first].tolist(), strict=True)
        if any(new_of.setdefault(was, now) != now for was, now in pairs) or len(new_of) > most:
            return None
    moved = sorted((was, now) for was, now in new_of.items() if was != now)
    if set(new_of.values()) != new_of.keys() or moved[0][0] < 0:
        return None
    listed = ", ".join(f"{was} became {now}" for was, now in moved[:3])
    text = f"renumbered labels: the groups are the same, but {listed}{', ...' * (len(moved) > 3)}"
    return evidence.curable(text, rules.Labels())


def turned_phases(evidence: Evidence) -> str | None:
    if "complex" not in evidence.pair.dtype or evidence.size < 3:
        return None
    axes: dict[int | None, str] = {None: "the whole array"}
    if len(evidence.shape) >= 2:
        lines = {line_axis(evidence, kind): f"each {kind}" for kind in ("column", "row")}
        axes |= {axis: name for axis, name in lines.items() if evidence.shape[axis] > 1}
    for axis, name in axes.items():
        if _accepts(evidence, rules.Sign(axis)):
            text = f"another complex phase of {name}, as eigenvectors have"
            return evidence.curable(text, rules.Sign(axis))
    return None


def line_axis(evidence: Evidence, kind: str) -> int:
    """The axis along which a "column" or a "row" runs, in a matrix or a stack of them."""
    return ("column", "row").index(kind) - (0 if len(evidence.shape) == 2 else 2)


def shifted_rows(evidence: Evidence) -> str | None:
    shape = evidence.shape
    if not evidence.limits or len(shape) < 2 or shape[-1] < 3:
        return None
    if 2 * evidence.found.changed < evidence.size or not _accepts(evidence, rules.Offset(-1)):
        return None
    # The rule would pass an offset of any size, so it is no cure for a small one.
    is_large = evidence.found.relative_error > _LEAST_SHIFT
    return evidence.curable(
        "an offset for each row, as logits may have", is_large and rules.Offset(-1)
    )


def other_order(evidence: Evidence) -> str | None:
    if not evidence.same_dtype or evidence.found.changed < 2 or evidence.pair.dtype == "bool":
        return None
    same_bits = _has_same_bits(evidence)
    if not same_bits and not _has_same_sizes(evidence):
        return None
    axes: list[int | None] = list(range(len(evidence.shape))) if len(evidence.shape) > 1 else []
    # In 16 bits, any two large samples of one distribution agree once they are sorted.
    if not same_bits and evidence.eps < 1e-4:
        axes.append(None)
    rule = next((rules.Order(x) for x in axes if _accepts(evidence, rules.Order(x))), None)
    if rule is None and not same_bits:
        return None
    # An order of all its elements would also pass a transposed matrix, or rows that came apart.
    text, is_flat = "the same values in another order", len(evidence.shape) == 1
    has_axis = rule and rule.axis is not None
    return evidence.curable(text, rule or rules.Order(None)) if is_flat or has_axis else text


def _has_same_bits(evidence: Evidence) -> bool:
    """Compares sums of hashed bits, which ignore order and need no sorted copy."""
    balance = 0
    for _, actual, expected in evidence.raw_blocks():
        if real_parts(actual).itemsize > 8:
            return False
        balance += _order_free_hash(actual) - _order_free_hash(expected)
    return not balance % 2**64


def _order_free_hash(block: Array) -> int:
    reals = real_parts(block)
    mixed = reals.view(f"u{reals.itemsize}") * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    mixed *= mixed
    return int(mixed.sum())


def _has_same_sizes(evidence: Evidence) -> bool:
    """A quick test that spares most mismatches the search for an order."""
    if not evidence.limits or not _is_worth_aligning(evidence):
        return False
    pair = evidence.pair
    arrays = pair.widen(gather(pair.actual), gather(pair.expected))
    return not evidence.clearly_wrong(*(np.sort(np.abs(x), axis=None) for x in arrays)).any()


def _is_worth_aligning(evidence: Evidence) -> bool:
    return evidence.size <= _MOST_ALIGNED and evidence.found.largest_error > 4 * evidence.noise


def _accepts(evidence: Evidence, rule: rules.BuiltIn) -> bool:
    """Whether the rule leaves no more than rounding."""
    if not _is_worth_aligning(evidence):
        return False
    actual, expected = {"": evidence.pair.actual}, {"": evidence.pair.expected}
    aligned = align(rule, actual, expected, "", lambda _: evidence.noise)
    return not Pair(*aligned).measure("", Allowance("", evidence.noise), 0.0).beyond


def mixed_eigenvectors(
    actual: Mapping[str, Source], reference: Mapping[str, Source], found: Difference
) -> str | None:
    for rule in _eigenspace_rules(reference, found.path):
        if left_unexplained(rule, actual, reference, found) == 0:
            text = (
                "eigenvectors of equal eigenvalues mixed with each other, spanning the same space"
            )
            found.cure = rule
            return text
    return None


def plausible_rules(reference: Mapping[str, Source], path: str) -> list[rules.BuiltIn]:
    """Those that might be meant for an array, the narrowest first."""
    source = reference[path]
    if is_integer(source.dtype):
        return [rules.Labels()] if _repeats_values(source) else []
    lines = {0: [], 1: [], 2: [0, 1]}.get(len(source.shape), [-2, -1])
    lines = [axis for axis in lines if source.shape[axis] > 1]
    if math.prod(source.shape) < 2:
        return [rules.Angle(2 * math.pi)]
    return [
        *map(rules.Sign, [None, *lines]),
        *_eigenspace_rules(reference, path),
        *map(rules.Order, [*lines, None]),
        rules.Angle(2 * math.pi),
    ]


def _repeats_values(source: Source) -> bool:
    size = math.prod(source.shape)
    return size <= _MOST_ALIGNED and len(np.unique(gather(source))) <= size // 2


def _eigenspace_rules(reference: Mapping[str, Source], path: str) -> list[rules.Eigenspaces]:
    shape = reference[path].shape
    return [
        rules.Eigenspaces(key_of(other))
        for other, source in reference.items()
        if shape[1:] and source.shape == shape[:-2] + shape[-1:] and float_format(source.dtype)
    ][:_MOST_NEIGHBOURS]


def left_unexplained(
    rule: rules.BuiltIn | None,
    actual: Mapping[str, Source],
    reference: Mapping[str, Source],
    found: Difference,
) -> int:
    """How many elements still lack half of their digits under a rule."""
    limits, path, size = float_format(found.dtype), found.path, math.prod(found.shape)
    if found.sketched or size > _MOST_ALIGNED or (rule and not suits(rule, reference[path])):
        return size
    limit = min(math.sqrt(limits.eps) * found.magnitude, found.largest_error / 10) if limits else 0

    def allowed(other: str) -> float:
        usual = default_tolerance(reference[other].dtype, Defaults())
        return limit if other == path else usual * summarize(reference[other]).magnitude

    with suppress(ValueError):  # the key of its eigenvalues is ambiguous
        pair = (
            align(rule, actual, reference, path, allowed)
            if rule
            else (actual[path], reference[path])
        )
        return Pair(*pair).measure(path, Allowance("", limit), 0.0).beyond
    return size
