"""Comparing all the arrays of two values, and explaining those that fail."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pytest_numgold.compare.diagnosis import diagnose
from pytest_numgold.compare.diagnosis.picture import draw
from pytest_numgold.compare.measure import Pair
from pytest_numgold.compare.records import Allowance, Difference
from pytest_numgold.compare.rule import Defaults, Rule
from pytest_numgold.compare.statistics import summarize
from pytest_numgold.compare.tolerance import EXACT, resolve
from pytest_numgold.values.dtypes import float_format, is_integer, is_number, largest_value
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.leaf import BLOCK_SIZE, Leaf, Leaves, Shape, Source, gather

# A message has room for this many arrays, so no more are diagnosed.
MOST_EXPLAINED = 5


class Reference(NamedTuple):
    source: Source
    magnitude: float
    measured: Allowance | None = None
    whole_shape: Shape | None = None  # of the array that `source` is a sketch of


class Comparison(NamedTuple):
    """How to compare two values."""

    rule: Rule
    defaults: Defaults = Defaults()
    mixed_dtypes: bool = False
    tf32: bool = False
    pictures: bool = False
    diagnoses: bool = True

    def run(
        self,
        actual: Mapping[str, Source],
        expected: Mapping[str, Reference],
        *,
        other_bits: bool = False,
        whole_shapes: Mapping[str, Shape] | None = None,
    ) -> list[Difference]:
        """A record for every path of either value, in the order of `actual`.

        `other_bits` says that digests have already shown every array to differ.
        """
        differences, explained = [], 0
        for path, source in actual.items():
            reference = expected.get(path)
            whole_shape = (whole_shapes or {}).get(path, source.shape)
            if reference is None:
                differences.append(Difference(path, source.dtype, whole_shape, "is new"))
                continue
            if problem := self._problem(source, whole_shape, reference):
                found = Difference(path, source.dtype, whole_shape, problem)
                _find_fork(source, reference.source, found)
                differences.append(found)
                continue
            pair = Pair(source, reference.source)
            magnitude = reference.magnitude
            allowance = resolve(pair.dtype, magnitude, self.rule, self.defaults, reference.measured)
            found = pair.measure(path, EXACT if pair.exact else allowance, magnitude)
            found.other_bits = other_bits
            found.sketched = reference.whole_shape is not None
            if found.failed and explained < MOST_EXPLAINED:
                explained += 1
                self._explain(pair, found)
            differences.append(found)
        return _with_missing(differences, actual, expected)

    def run_live(self, actual: Leaves, expected: Leaves, *, bitwise: bool) -> list[Difference]:
        """The arrays that fail, of two values in memory."""
        same = {
            path
            for path, leaf in actual.items()
            if bitwise and path in expected and identity(leaf) == identity(expected[path])
        }
        references = {
            path: Reference(leaf, _magnitude(leaf, actual.get(path, leaf)))
            for path, leaf in expected.items()
            if path not in same
        }
        changed = {path: leaf for path, leaf in actual.items() if path not in same}
        differences = self.run(changed, references, other_bits=bitwise)
        return [each for each in differences if each.failed]

    def _problem(self, source: Source, whole_shape: Shape, reference: Reference) -> str | None:
        dtypes = source.dtype, reference.source.dtype
        if dtypes[0] != dtypes[1] and not (self.mixed_dtypes and all(map(is_number, dtypes))):
            return f"has dtype {dtypes[0]}, expected {dtypes[1]}"
        expected_shape = reference.whole_shape or reference.source.shape
        if whole_shape != expected_shape:
            return f"has shape {whole_shape}, expected {expected_shape}"
        if source.shape != reference.source.shape:
            return "is a point of a trace in only one of the two values"
        return None

    def _explain(self, pair: Pair, found: Difference) -> None:
        if not found.changed and float_format(pair.dtype):
            pair.find_signed_zeros(found)
        elif found.changed and is_number(pair.dtype):
            if self.diagnoses:
                found.cause, found.diagnosis = diagnose(pair, found, tf32=self.tf32)
            if self.pictures:
                found.picture = draw(pair)


def _with_missing(
    differences: list[Difference], actual: Mapping[str, Source], expected: Mapping[str, Reference]
) -> list[Difference]:
    """Each missing array goes where it used to be, since a trace's order names the culprit."""
    after: dict[str | None, list[Difference]] = {None: []}
    previous = None
    for path, (source, _, _, whole) in expected.items():
        if path in actual:
            previous = path
        else:
            gone = Difference(path, source.dtype, whole or source.shape, "is gone")
            after.setdefault(previous, []).append(gone)
    return after[None] + [x for found in differences for x in (found, *after.get(found.path, ()))]


def _magnitude(expected: Leaf, actual: Leaf) -> float:
    narrowest = min(expected.dtype, actual.dtype, key=largest_value)
    return summarize(expected, narrowest).magnitude


def _find_fork(actual: Source, expected: Source, found: Difference) -> None:
    """Token sequences that fork often end at different lengths, so compare their common start."""
    comparable = (
        is_integer(actual.dtype)
        and actual.dtype == expected.dtype
        and len(actual.shape) == len(expected.shape) > 0
        and actual.shape[:-1] == expected.shape[:-1]
        and max(math.prod(actual.shape), math.prod(expected.shape)) <= 16 * BLOCK_SIZE
    )
    if comparable:
        common = np.s_[..., : min(actual.shape[-1], expected.shape[-1])]
        starts = (Leaf(gather(source)[common], source.dtype) for source in (actual, expected))
        found.first = Pair(*starts).measure(found.path, EXACT, 0.0).first
