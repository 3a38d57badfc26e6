"""Finds a choice of convention, such as a sign or an order, by trying the rules of `up_to`."""

import math
from collections.abc import Mapping

import numpy as np

from pytest_numgold.compare import equivalences as rules
from pytest_numgold.compare.alignment import align, suits
from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.diagnosis.evidence import Diagnosis, Evidence
from pytest_numgold.compare.differences import Allowance, Difference, Pattern
from pytest_numgold.compare.rounding import most_rounding
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.statistics import summarize
from pytest_numgold.compare.tolerance import default_tolerance
from pytest_numgold.values.dtypes import float_format, is_integer
from pytest_numgold.values.keys import key_of
from pytest_numgold.values.leaf import Shape, Source, gather

# A rule holds several copies of a whole array, so only small ones are tried with it.
_MOST_ALIGNED = 1 << 18
# Each array that may hold the eigenvalues costs one more alignment.
_MOST_NEIGHBOURS = 4
# Among numbers of many turns, rounding alone may look like a whole turn.
_MOST_TURNS = 4
# The rule for offsets passes one of any size, so it is no cure for a bias below this share.
_LEAST_SHIFT = 0.01
_PERIODS = {2 * math.pi: "2 pi", 360.0: "360 degrees"}
_PARTS: dict[int | None, str] = {
    None: "the whole array",
    **dict.fromkeys([0, -2], "whole columns"),
    **dict.fromkeys([1, -1], "whole rows"),
}


def other_convention(evidence: Evidence) -> Diagnosis | None:
    """Return the narrowest rule that accounts for the whole mismatch."""
    if not _is_worth_aligning(evidence):
        return None
    candidates = plausible_rules(evidence.reference, evidence.found.path)
    if is_integer(evidence.pair.dtype):
        # Calibration doesn't try these, since the order of ids is often the result.
        candidates += map(rules.Order, [*_line_axes(evidence.shape), None])
    for rule in candidates:
        if _could_fit(rule, evidence) and _fits(rule, evidence):
            return _described(rule, evidence)
    return None


def shifted_rows(evidence: Evidence) -> Diagnosis | None:
    """Detect an offset for each row. It fits one offset for all too, so it is tried after that."""
    shape, rule = evidence.shape, rules.Offset(-1)
    if len(shape) < 2 or shape[-1] < 3 or 2 * evidence.found.changed < evidence.size:
        return None
    if not _is_worth_aligning(evidence) or not _fits(rule, evidence):
        return None
    cure = rule if evidence.found.relative_error > _LEAST_SHIFT else None
    return Diagnosis(Pattern.ROW_OFFSETS, "an offset for each row, as logits may have", cure)


def _is_worth_aligning(evidence: Evidence) -> bool:
    return evidence.size <= _MOST_ALIGNED and evidence.is_clear_of_noise


def _fits(rule: rules.BuiltIn, evidence: Evidence) -> bool:
    return left_unexplained(rule, evidence.actual, evidence.reference, evidence.found) == 0


def _could_fit(rule: rules.BuiltIn, evidence: Evidence) -> bool:
    """Rule out cheaply what a rule would pass by chance, or only after a long search."""
    found, pair = evidence.found, evidence.pair
    if isinstance(rule, rules.Angle):
        return max(found.magnitude, found.largest_error) < _MOST_TURNS * rule.period
    if not isinstance(rule, rules.Labels | rules.Order):
        return True
    actual, expected = pair.widen(gather(pair.actual), gather(pair.expected))
    if isinstance(rule, rules.Labels):
        # With other numbers than before, it is more likely a count or a level that changed.
        return np.array_equal(np.unique(actual), np.unique(expected))
    actual, expected = np.sort(np.abs(actual), axis=None), np.sort(np.abs(expected), axis=None)
    if rule.axis is None and evidence.has_few_bits:
        # Any two large samples of one distribution agree to a few bits once they are sorted.
        return np.array_equal(actual, expected, equal_nan=True)
    return not evidence.clearly_wrong(actual, expected).any()


def _described(rule: rules.BuiltIn, evidence: Evidence) -> Diagnosis:
    match rule:
        case rules.Sign(axis):
            part = _PARTS[axis]
            if "complex" in evidence.pair.dtype:
                text = f"another complex phase of {part}, as eigenvectors have"
                return Diagnosis(Pattern.PHASES, text, rule)
            example = "" if axis is None else ", as eigenvectors and singular vectors have"
            return Diagnosis(Pattern.FLIPPED_SIGNS, f"a sign flip of {part}{example}", rule)
        case rules.Eigenspaces():
            text = (
                "eigenvectors of equal eigenvalues mixed with each other, spanning the same space"
            )
            return Diagnosis(Pattern.MIXED_EIGENVECTORS, text, rule)
        case rules.Order(axis):
            # An order of all its elements would also pass a transposed matrix, or torn rows.
            cure = None if axis is None and len(evidence.shape) > 1 else rule
            return Diagnosis(Pattern.ORDER, "the same values in another order", cure)
        case rules.Angle(period):
            text = f"a wrapped angle: the values differ by whole turns of {_PERIODS[period]}"
            return Diagnosis(Pattern.WRAPPED_ANGLE, text, rule)
    text = "renumbered labels: the groups are the same, under other numbers"
    return Diagnosis(Pattern.RENUMBERED_LABELS, text, rule)


def plausible_rules(reference: Mapping[str, Source], path: str) -> list[rules.BuiltIn]:
    """Return the rules that might be meant for an array, the narrowest first."""
    source = reference[path]
    if is_integer(source.dtype):
        return [rules.Labels()] if _repeats_values(source) else []
    angles: list[rules.BuiltIn] = [rules.Angle(period) for period in _PERIODS]
    if math.prod(source.shape) < 2:
        return angles
    lines = _line_axes(source.shape)
    return [
        *map(rules.Sign, [None, *lines]),
        *_eigenspace_rules(reference, path),
        *map(rules.Order, [*lines, None]),
        *angles,
    ]


def _line_axes(shape: Shape) -> list[int]:
    """Return the axes along which the columns and rows of a matrix, or of a stack of them, run."""
    if len(shape) < 2:
        return []
    axes = [0, 1] if len(shape) == 2 else [-2, -1]
    return [axis for axis in axes if shape[axis] > 1]


def _repeats_values(source: Source) -> bool:
    """Tell labels from other integers. Any that seldom repeat are a renumbering of any others."""
    size = math.prod(source.shape)
    return size <= _MOST_ALIGNED and len(np.unique(gather(source))) <= size // 2


def _eigenspace_rules(reference: Mapping[str, Source], path: str) -> list[rules.Eigenspaces]:
    """Return a rule for each array of the value that has one float for each column of this one."""
    shape = reference[path].shape
    # Eigenvectors are independent, so there are no more of them than each has elements.
    if len(shape) < 2 or shape[-1] > shape[-2]:
        return []
    candidates = [
        rules.Eigenspaces(key_of(other))
        for other, source in reference.items()
        if source.shape == shape[:-2] + shape[-1:] and float_format(source.dtype)
    ]
    return candidates[:_MOST_NEIGHBOURS]


def left_unexplained(
    rule: rules.BuiltIn | None,
    actual: Mapping[str, Source],
    reference: Mapping[str, Source],
    found: Difference,
) -> int:
    """Count the elements that are still off by more than rounding could explain under a rule."""
    path = found.path
    size = math.prod(found.shape)
    if found.sketched or size > _MOST_ALIGNED or (rule and not suits(rule, reference[path])):
        return size
    # A rule explains nothing unless it removes most of the error.
    limit = min(most_rounding(found.dtype) * found.magnitude, found.largest_error / 10)

    def allowed(other: str) -> float:
        if other == path:
            return limit
        source = reference[other]
        return default_tolerance(source.dtype, Defaults()) * summarize(source).magnitude

    pair = Pair(actual[path], reference[path])
    if rule:
        try:
            pair = Pair(*align(rule, actual, reference, path, allowed))
        except ValueError:  # The key of its eigenvalues is ambiguous.
            return size
    return pair.measure(path, Allowance("", limit), 0.0).beyond
