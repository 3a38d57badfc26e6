"""These functions say whether the two versions of one call really differ.

A function gets hundreds of calls, so a difference that rounding gives now and then would be found.
One counts only where the usual verdict is against it, and by a wide margin.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pytest_numgold.capture.parts import incidental_parts
from pytest_numgold.inputs.calls import RESULT, Outcome
from pytest_numgold.moved import Example, Ground, Judgement, Verdict
from pytest_numgold.noise import verdict
from pytest_numgold.noise.gaps import (
    Arrays,
    eps_of,
    example_of,
    flat_numbers,
    format_of,
    has_form_of,
    largest_gap,
    moved_paths,
    relative_move,
    scale_of,
    size_ranges,
)
from pytest_numgold.noise.probes import Probe
from pytest_numgold.values.dtypes import Array

_OF_RESULT = f"[{RESULT!r}]"
# A move is clear from so many times the noise. In 16 bits that would be more than the value.
_MARGIN = 100
_ALWAYS_CLEAR = 0.1
# Near a root, any two forms of a formula differ in accuracy. A loss counts from three digits.
_LOSS = 1000


class Evidence(NamedTuple):
    """This holds the outcomes of one call on one version."""

    plain: Outcome
    probed: Mapping[Probe, Sequence[Outcome]] = {}


class Baseline(NamedTuple):
    """This is what the unchanged sample gave on the old version."""

    arrays: Arrays
    left_out: Collection[str]  # the parts that don't repeat, or that one version lacks


def may_differ(old: Outcome, new: Outcome, baseline: Baseline) -> bool:
    """Tell, with no probe, whether a call is worth judging."""
    if old.digests == new.digests and old.error == new.error:
        return False
    if new.obstacle or not _counts(old, baseline):
        return False
    if new.error:
        return True
    before, after = (side.arrays for side in _sides(Evidence(old), Evidence(new), baseline))
    if found := verdict.by_form(before, after):
        return found.verdict is not Verdict.ROUNDING
    if verdict.other_form(before, after):
        return True
    return any(_is_beyond_eps(before[x], after[x]) for x in moved_paths(before, after))


def judge(old: Evidence, new: Evidence, baseline: Baseline) -> Judgement | None:
    """Return the verdict on a call that `may_differ`, if it is a clear one against the edit."""
    before, after = _sides(old, new, baseline)
    if new.plain.error:
        repeats = new.probed.get(Probe.REPEAT, ())
        if not (all(x.error for x in repeats) and _is_steady(before)):
            return None
        lost = _first_number(before.arrays, new.plain.error)
        return Judgement(Verdict.CHANGED, Ground.OUTCOME, lost.path, math.inf, example=lost)
    findings = []
    for path in sorted(before.arrays.keys() | after.arrays.keys()):
        first, second = _only(before, path), _only(after, path)
        found = verdict.by_form(first.arrays, second.arrays) or verdict.by_probes(first, second)
        if _is_clear(found, first, second, baseline, has_xla=old.plain.has_xla):
            example = example_of(first.arrays, second.arrays, path, found.move)
            findings.append(replace(found, path=path, example=example))
    of_result = [found for found in findings if found.path.startswith(_OF_RESULT)]
    return verdict.worst(of_result or findings) if findings else None


def is_alike(known: Sequence[Outcome], other: Sequence[Outcome], baseline: Baseline) -> bool:
    """Tell whether another call differs as a known one does. Each has an old and a new outcome."""
    if not may_differ(other[0], other[1], baseline):
        return False
    errors = {(new.error or "").partition(":")[0] for _, new in (known, other)}
    return len(errors) == 1 and _MARGIN * largest_move(*other) >= min(largest_move(*known), 1)


def largest_move(old: Outcome, new: Outcome) -> float:
    """Return the largest move of any array over its size, which is infinite for another form."""
    pairs = (
        flat_numbers(old.arrays[x], new.arrays[x]) for x in moved_paths(old.arrays, new.arrays)
    )
    return max((relative_move(*pair) for pair in pairs), default=math.inf)


def ignores_order(old: Outcome, baseline: Baseline) -> bool:
    """Tell whether a shuffled input gave the numbers of the sorted one, in any order."""
    paths = [path for path in baseline.arrays if path.startswith(_OF_RESULT)]
    for path in paths:
        if not has_form_of(old.arrays.get(path), baseline.arrays[path]):
            return False
        first, second = map(np.sort, flat_numbers(old.arrays[path], baseline.arrays[path]))
        if relative_move(first, second) > math.sqrt(eps_of(old.arrays[path])):
            return False
    return bool(paths)


def _counts(old: Outcome, baseline: Baseline) -> bool:
    """Tell whether the old version gave a finite result, at least in some elements."""
    results = {x: y for x, y in old.arrays.items() if x.startswith(_OF_RESULT)} or old.arrays
    if not (old.has_returned and results):
        return False
    floats = {path: array for path, array in results.items() if format_of(array) and array.size}
    for path, array in floats.items():
        # Python's power of a negative number is complex, where NumPy's is NaN.
        if array.dtype.kind == "c" and baseline.arrays.get(path, array).dtype.kind != "c":
            return False
    return not floats or any(np.isfinite(x).any() for x in flat_numbers(*floats.values()))


def _sides(old: Evidence, new: Evidence, baseline: Baseline) -> tuple[verdict.Side, verdict.Side]:
    """Return both without what doesn't repeat, and with zeros where the old one isn't finite."""
    left_out = {*baseline.left_out, *incidental_parts(new.plain.digests, old.plain.digests)}
    for side in (old, new):
        for repeat in (x for x in side.probed.get(Probe.REPEAT, ()) if x.has_returned):
            left_out |= unsteady_parts(side.plain, repeat)
    if _has_gaps(old.plain.arrays) and not _has_gaps(baseline.arrays):
        # A NaN has no gradient, so each form of a function gives it another.
        left_out |= {path for path in old.plain.arrays if ".grad" in path}
    masks: dict[str, Array] = {}
    for path, array in old.plain.arrays.items():
        if format_of(array):
            runs = [x.arrays.get(path) for own in old.probed.values() for x in own]
            alike = [x for x in runs if x is not None and has_form_of(x, array)]
            are_finite = np.isfinite(flat_numbers(array, *alike)).all(axis=0)
            masks[path] = np.asarray(~are_finite).reshape(array.shape)

    def arrays(outcome: Outcome) -> Arrays:
        kept = {path: x for path, x in outcome.arrays.items() if path not in left_out}
        for path in kept.keys() & masks.keys():
            if masks[path].any() and has_form_of(kept[path], masks[path]):
                kept[path] = np.where(masks[path], np.zeros((), kept[path].dtype), kept[path])
        return kept

    def side_of(evidence: Evidence) -> verdict.Side:
        probed = {probe: list(map(arrays, runs)) for probe, runs in evidence.probed.items()}
        return verdict.Side(arrays(evidence.plain), probed)

    return side_of(old), side_of(new)


def _has_gaps(arrays: Arrays) -> bool:
    return any(np.isnan(*flat_numbers(x)).any() for x in arrays.values() if format_of(x))


def unsteady_parts(first: Outcome, second: Outcome) -> set[str]:
    return {path for path, _ in first.digests.items() ^ second.digests.items()}


def _only(side: verdict.Side, path: str) -> verdict.Side:
    def part(arrays: Arrays) -> Arrays:
        return {path: arrays[path]} if path in arrays else {}

    return verdict.Side(part(side.arrays), {x: list(map(part, y)) for x, y in side.probed.items()})


def _is_beyond_eps(old: Array, new: Array) -> bool:
    first, second = flat_numbers(old, new)
    move = max(relative_move(first[part], second[part]) for part in size_ranges(first, second))
    return move > min(_MARGIN * max(eps_of(old), eps_of(new)), _ALWAYS_CLEAR)


def _is_steady(side: verdict.Side) -> bool:
    """Tell whether a result keeps its form and a quarter of its digits under the probes."""
    if side.has_unsteady_form:
        return False
    for run in (run for runs in side.probed.values() for run in runs):
        for path in moved_paths(side.arrays, run):
            move = relative_move(*flat_numbers(side.arrays[path], run[path]))
            if move > eps_of(run[path]) ** 0.25:
                return False
    return True


def _is_clear(
    found: Judgement, old: verdict.Side, new: verdict.Side, baseline: Baseline, *, has_xla: bool
) -> bool:
    if found.verdict not in (Verdict.CHANGED, Verdict.LESS_ACCURATE):
        return False
    if found.ground is not Ground.NOISE:
        return _is_steady(old)
    first, second = old.arrays[found.path], new.arrays[found.path]
    eps = max(eps_of(first), eps_of(second))
    # A small result may be what is left of numbers as large as the sample's own result.
    usual = baseline.arrays.get(found.path, first)
    size = max(scale_of(first, second).magnitude, scale_of(usual, usual).magnitude)
    gap = largest_gap(first, second) / size
    if found.verdict is Verdict.LESS_ACCURATE:
        return gap > min(_LOSS * eps, _ALWAYS_CLEAR) and found.move > _LOSS * found.before
    if has_xla:
        # No rounding mode reaches there, so nothing shows that a result is only a residue.
        largest = max(
            scale_of(x, x).magnitude for x in (usual, *filter(format_of, baseline.arrays.values()))
        )
        is_residue = scale_of(usual, usual).magnitude <= _MARGIN * eps * largest
        if is_residue or gap <= min(_MARGIN * eps, _ALWAYS_CLEAR):
            return False
    noise = max(found.before, found.after)
    return found.move > max(_MARGIN * noise, min(_MARGIN * eps, _ALWAYS_CLEAR)) or (
        found.move > _ALWAYS_CLEAR and noise <= eps
    )


def _first_number(arrays: Arrays, error: str) -> Example:
    """Return what the old version gave, where the new one gave an error."""
    path = min(
        arrays, key=lambda x: (not x.startswith(_OF_RESULT), not format_of(arrays[x])), default=""
    )
    example = example_of(arrays, {}, path)
    return Example(path, None, example.old if example else "None", error)
