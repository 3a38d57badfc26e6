"""This measures a reference's noise, and holds each array that a function computes against it."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from pytest_numgold.accuracy import runs
from pytest_numgold.accuracy.places import place_of
from pytest_numgold.accuracy.runs import AFTERWARDS, GRADIENT, PARAMETER, Call, Outputs
from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.diagnosis.picture import draw, spatial_axes
from pytest_numgold.compare.differences import Allowance, Difference
from pytest_numgold.compare.statistics import summarize
from pytest_numgold.noise.accuracy import (
    MOST_RUNS,
    Assessment,
    Fault,
    Reference,
    assess,
    ratio_within_rounding,
)
from pytest_numgold.noise.backends import Numbers, largest, library_of, on_host
from pytest_numgold.noise.gaps import has_form_of
from pytest_numgold.noise.measure import Scale
from pytest_numgold.noise.running import RunningNoise
from pytest_numgold.report import accuracy as wording
from pytest_numgold.results import Accuracy
from pytest_numgold.values.dtypes import (
    EPS32,
    Array,
    float_format,
    is_integer,
    numpy_dtype,
    real_parts,
)
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.gpu import GpuTensor
from pytest_numgold.values.leaf import Leaf, Leaves

__tracebackhide__ = True

# Most functions are clearly right or wrong after the first round.
_ROUNDS = range(8), range(8, MOST_RUNS)
_FEWEST_RUNS = 6  # with fewer, the limits would be too wide to check anything
# Rounding may choose an integer. A right function then errs about as often as its reference.
_MORE_OFTEN = 2
_COUNT_DEVIATIONS = 4


class UnmeasurableError(Exception):
    """The reference's noise can't be measured, and the message says why."""


def check(
    function: Callable[..., Any], reference: Callable[..., Any], inputs: tuple[Any, ...]
) -> list[Accuracy]:
    """Return the accuracy of each array. It raises UnmeasurableError if that can't be known."""
    call = Call(reference, inputs)
    actual, returned_inputs = runs.run_function(function, inputs, call.state)
    plain = call.run().leaves
    before = call.before()
    left_out = runs.unchanged_inputs(before, actual, plain)
    # A function may work in place where its reference returns a new array.
    left_out |= returned_inputs & runs.unchanged_inputs(before, plain)
    # A parameter that only one of them has, such as a fused one, shows in the inputs' gradients.
    left_out |= _parameters_of(actual) ^ _parameters_of(plain)
    actual, plain = ({x: y for x, y in z.items() if x not in left_out} for z in (actual, plain))
    if not any(leaf.size for leaf in plain.values()):
        raise UnmeasurableError(wording.NOTHING_COMPUTED)
    if unlike := list(_unlike(actual, plain)):
        return unlike
    exact = _exact(call, plain)
    measured = {x: _Measured(x, y, exact.leaves[x], call) for x, y in plain.items()}
    at_once = [each.pass_at_once(actual[label]) for label, each in measured.items()]
    if all(at_once):
        return list(filter(None, at_once))
    for numbers in _ROUNDS:
        _sample(call, measured, numbers)
        judged = [
            x.judge(actual[label], is_partial=exact.is_partial) for label, x in measured.items()
        ]
        found = [accuracy for accuracy, _ in judged]
        if any(x.problem for x in found) or not any(is_close for _, is_close in judged):
            break
    return found


def _parameters_of(leaves: Leaves) -> set[str]:
    return {label for label in leaves if label.startswith(GRADIENT + PARAMETER)}


def _unlike(actual: Leaves, plain: Leaves) -> Iterator[Accuracy]:
    for label in {**plain, **actual}:
        own, other = actual.get(label), plain.get(label)
        forms = [(x.dtype, x.shape) if x else None for x in (own, other)]
        if forms[0] != forms[1]:
            leaf = own or other
            assert leaf is not None
            yield Accuracy(label, leaf.dtype, leaf.shape, math.inf, wording.other_form(*forms))


def _exact(call: Call, plain: Leaves) -> Outputs:
    formats = [limits for x in plain.values() if (limits := float_format(x.dtype))]
    if not any(limits.eps >= EPS32 for limits in (*call.formats, *formats)):
        raise UnmeasurableError(wording.NO_WIDER_TYPE)
    try:
        exact = call.run(is_wide=True)
    except Exception as error:
        raise UnmeasurableError(wording.no_float64(error)) from error
    for label, leaf in plain.items():
        wide = exact.leaves.get(label)
        if wide is None or wide.shape != leaf.shape:
            raise UnmeasurableError(wording.other_shape_in_float64(label))
        if (limits := float_format(wide.dtype)) and limits.eps >= EPS32:
            raise UnmeasurableError(wording.not_widened(label, wide.dtype))
    return exact


def _sample(call: Call, measured: dict[str, "_Measured"], numbers: range) -> None:
    for number in numbers:
        try:
            narrow, wide = (call.run(number, is_wide=x).leaves for x in (False, True))
        except Exception:  # noqa: BLE001
            continue  # it has refused these inputs, as for probabilities that no longer sum to 1
        for label, each in measured.items():
            each.add(narrow.get(label), wide.get(label))


class _Measured:
    """This holds one array of the reference, and gathers its noise."""

    def __init__(self, label: str, plain: Leaf, exact: Leaf, call: Call) -> None:
        self._label = label
        self._plain = plain
        self._exact = exact
        self._call = call
        self._limits = float_format(plain.dtype)
        self._running = RunningNoise(self._flat(exact) if self._limits else np.zeros(0))
        self._misses: list[tuple[int, float]] = []  # of integers: how many, and how far

    def _flat(self, leaf: Leaf) -> Numbers:
        """Return an array in float64, on the GPU if the exact result lies there."""
        like = self._exact.data
        if not isinstance(like, GpuTensor):
            return _flat(leaf)
        torch = sys.modules["torch"]
        if not isinstance(leaf.data, GpuTensor):
            return torch.tensor(_flat(leaf), device=like.tensor.device)
        tensor = leaf.data.tensor.resolve_conj()
        reals = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return reals.to(like.tensor.device, torch.float64).reshape(-1)

    def _rounded(self, actual: Leaf) -> Leaf:
        """Return the exact result in the function's dtype, in which it may overflow."""
        exact = self._exact.data
        if isinstance(exact, GpuTensor):
            dtype = getattr(sys.modules["torch"], actual.dtype)
            return Leaf(GpuTensor(exact.tensor.to(dtype)), actual.dtype)
        with np.errstate(all="ignore"):
            return Leaf(self._exact.array.astype(numpy_dtype(actual.dtype)), actual.dtype)

    @cached_property
    def _reference(self) -> Reference:
        assert self._limits is not None
        exact, shape, call = self._flat(self._exact), self._plain.shape, self._call
        terms = [*call.lengths, *(size // max(len(exact), 1) for size in call.sizes)]
        return Reference(
            exact=exact,
            plain=self._flat(self._plain),
            limits=self._limits,
            trends=self._running.trends,
            shape=shape if len(exact) == self._plain.size else (*shape, 2),
            longest_sum=max(terms, default=1),
            has_narrow_inputs=any(limits.is_narrow for limits in call.formats),
            is_gradient=self._label.startswith(GRADIENT),
        )

    def pass_at_once(self, actual: Leaf) -> Accuracy | None:
        """Return the accuracy of the function's array, if it passes with no noise measured."""
        if self._limits:
            ratio = ratio_within_rounding(self._flat(actual), self._reference)
        else:
            ratio = 0.0 if identity(actual) == identity(self._exact) else None
        return None if ratio is None else Accuracy(self._label, actual.dtype, actual.shape, ratio)

    def add(self, narrow: Leaf | None, wide: Leaf | None) -> None:
        if not (narrow and wide and narrow.shape == wide.shape == self._plain.shape):
            return
        if self._limits:
            with np.errstate(all="ignore"):
                self._running.add(self._flat(narrow) - self._flat(wide))
        elif has_form_of(narrow.array, wide.array):
            self._misses.append(_misses(narrow, wide))

    def judge(self, actual: Leaf, *, is_partial: bool) -> tuple[Accuracy, bool]:
        """Return the accuracy of the function's array, and whether more runs might fail it."""
        found = Accuracy(self._label, actual.dtype, actual.shape, 0.0)
        if not self._limits:
            return self._judge_exactly(actual, found), False
        reference = self._reference
        exact = reference.exact
        scale = Scale.of(self._limits, largest(abs(exact[library_of(exact).isfinite(exact)])))
        while self._running.runs < _FEWEST_RUNS:  # where its inputs can't be varied
            self.add(self._plain, self._exact)
        noise = self._running.noise(scale)
        assessed = assess(self._flat(actual), reference, noise, self._flat(self._rounded(actual)))
        found.ratio = assessed.ratio
        # Many a parameter has no gradient but rounding, as the bias of attention's keys.
        is_excused = assessed.fault is Fault.SATURATED and self._label.startswith(
            GRADIENT + PARAMETER
        )
        if assessed.fault and not is_excused:
            scores = on_host(assessed.scores).reshape(reference.shape)
            is_beyond = on_host(assessed.allowed < abs(self._flat(actual) - exact))
            place = place_of(scores, is_beyond, assessed)
            found.problem = wording.fault_text(
                assessed.fault.name, found.ratio, place, is_partial=is_partial
            )
            found.difference = self._difference(actual, assessed)
        if self._label.endswith(AFTERWARDS) and found.problem and not noise.rms:
            found.problem = wording.CHANGED_INPUT
        return found, assessed.is_close

    def _judge_exactly(self, actual: Leaf, found: Accuracy) -> Accuracy:
        if any(identity(actual) == identity(x) for x in (self._plain, self._exact)):
            return found
        found.ratio, found.problem = math.inf, wording.OTHER_CONTENTS
        if (is_integer(actual.dtype) or actual.dtype == "bool") and self._misses:
            known = [*self._misses, _misses(self._plain, self._exact)]
            usual = sum(count for count, _ in known) / len(known)
            count, farthest = _misses(actual, self._exact)
            most = _MORE_OFTEN * usual + _COUNT_DEVIATIONS * math.sqrt(usual)
            found.ratio = count / usual if usual else math.inf
            is_alike = count <= most and farthest <= _MORE_OFTEN * max(x for _, x in known)
            found.problem = None if is_alike else wording.other_integers(count, farthest, usual)
        return found

    def _difference(self, actual: Leaf, assessed: Assessment) -> Difference:
        allowed = on_host(assessed.allowed).reshape(*actual.shape, -1).max(axis=-1)
        pair = Pair(actual, self._exact, np.nan_to_num(allowed, posinf=np.finfo(float).max))
        allowance = Allowance(wording.SOURCE, float(np.median(allowed)))
        found = pair.measure("", allowance, summarize(self._exact).magnitude)
        if found.worst and spatial_axes(actual):
            found.picture = draw(pair, found)
        return found


def _flat(leaf: Leaf) -> Array:
    array = np.ascontiguousarray(leaf.array).reshape(-1)
    return real_parts(array).astype(np.float64, copy=False)


def _misses(narrow: Leaf, wide: Leaf) -> tuple[int, float]:
    gaps = np.abs(_flat(narrow) - _flat(wide))
    return int(np.count_nonzero(gaps)), float(gaps.max(initial=0))
