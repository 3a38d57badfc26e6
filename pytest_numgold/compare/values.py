"""Comparing all the arrays of two values, and explaining those that fail."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pytest_numgold.compare.alignment import align
from pytest_numgold.compare.arrays import Pair, coarser
from pytest_numgold.compare.diagnosis import diagnose, diagnose_with_neighbours
from pytest_numgold.compare.diagnosis.picture import draw
from pytest_numgold.compare.differences import Allowance, Blindness, Difference
from pytest_numgold.compare.equivalences import Offset, Order, name_of
from pytest_numgold.compare.rule import Defaults, Rule, Rules, is_elementwise
from pytest_numgold.compare.statistics import summarize, typical_size
from pytest_numgold.compare.tables import in_common_order
from pytest_numgold.compare.texts import with_lines
from pytest_numgold.compare.tolerance import (
    EXACT,
    allowed_at,
    blindness,
    default_tolerance,
    resolve,
    widest,
)
from pytest_numgold.values.dtypes import float_format, is_integer, is_number, largest_value
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.leaf import BLOCK_SIZE, Leaf, Leaves, Source, gather, whole_shape

# A message has room for this many arrays, so no more are diagnosed.
MOST_EXPLAINED = 5


class Reference(NamedTuple):
    source: Source
    magnitude: float
    has_outliers: bool = False
    measured: Allowance | None = None
    typical: float | None = None  # None where it has to be read from the source

    def allowance(self, rule: Rule, defaults: Defaults, dtype: str | None = None) -> Allowance:
        """`dtype` is the coarser one, where the value's differs."""
        dtype = dtype or self.source.dtype
        if self.source.exact:
            return EXACT
        allowance = resolve(dtype, self.magnitude, rule, defaults, self.measured)
        if dtype != self.source.dtype and self.measured:
            # A measurement in a finer dtype may only widen the tolerance of a coarser one.
            usual = resolve(dtype, self.magnitude, rule, defaults)
            allowance = max(usual, allowance, key=widest)
        if not self.has_outliers or is_elementwise(rule):
            return allowance
        return replace(allowance, outlier_rtol=rule.get("tol", default_tolerance(dtype, defaults)))

    def blindness(self, allowance: Allowance) -> Blindness | None:
        return blindness(
            allowance,
            self.magnitude,
            lambda: self.typical or typical_size(self.source, self.magnitude),
        )


class Comparison(NamedTuple):
    """How to compare two values."""

    rules: Rules = Rules()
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
        same: Collection[str] | None = None,
    ) -> list[Difference]:
        """A record for every path of either value, in the order of `actual`.

        With `same`, digests have shown those arrays to be equal, and all the others to differ.
        """
        differences, explained, tables = [], 0, dict[str, Leaves]()
        sources = {path: reference.source for path, reference in expected.items()}
        for path, source in actual.items():
            # The rows of a table may have moved under labels that stayed.
            if same and path in same and not self._moves_with(path, same):
                continue
            reference = expected.get(path)
            if reference is None:
                differences.append(Difference(path, source.dtype, whole_shape(source), "is new"))
                continue
            if problem := self._problem(source, reference.source):
                found = Difference(path, source.dtype, whole_shape(source), problem)
                _find_fork(source, reference.source, found)
                differences.append(found)
                continue
            source, reference = self.aligned(actual, expected, path, tables)
            pair = Pair(source, reference.source, self.rules.error_bars(path))
            found = self._measure(path, pair, reference)
            found.other_bits = same is not None and path not in same
            if found.failed and not found.problem and explained < MOST_EXPLAINED:
                explained += 1
                self._explain(pair, found)
                if self.diagnoses and found.beyond and not found.up_to:
                    diagnose_with_neighbours(actual, sources, found)
            differences.append(found)
        if self.diagnoses and (fork := next((x for x in differences if x.first), None)):
            diagnose_with_neighbours(actual, sources, fork)
        return with_lines(_with_missing(differences, actual, expected), actual, sources)

    def _moves_with(self, path: str, same: Collection[str]) -> bool:
        rows = getattr(self.rules.up_to.get(path), "rows", None)
        others = (x for x, rule in self.rules.up_to.items() if getattr(rule, "rows", None) == rows)
        return rows is not None and any(other not in same for other in others)

    def aligned(
        self,
        actual: Mapping[str, Source],
        expected: Mapping[str, Reference],
        path: str,
        tables: dict[str, Leaves] | None = None,
    ) -> tuple[Source, Reference]:
        """One array moved as close to its reference as its rule of `compare=` allows.

        `tables` keeps those whose rows have been put in order, for their other arrays.
        """
        reference, rule = expected[path], self.rules.up_to.get(path)
        if rule is None or reference.source.sketch_of:
            return actual[path], reference

        def allowed(path: str) -> float:
            dtype = coarser(actual.get(path, reference.source).dtype, expected[path].source.dtype)
            allowance = expected[path].allowance(self.rules.of(path), self.defaults, dtype)
            return allowed_at(allowance, expected[path].magnitude)

        sources = {path: each.source for path, each in expected.items()}
        if isinstance(rule, Order) and rule.rows is not None:
            tables = {} if tables is None else tables
            if rule.rows not in tables:
                members = {
                    x: y
                    for x, y in self.rules.up_to.items()
                    if getattr(y, "rows", None) == rule.rows
                }
                tables[rule.rows] = in_common_order(members, actual, sources, allowed)
            return tables[rule.rows].get(path, actual[path]), reference
        now, was = align(rule, actual, sources, path, allowed)
        if not isinstance(rule, Offset):
            return now, reference._replace(source=was)
        return now, _live_reference(was, now)._replace(measured=reference.measured)

    def _measure(self, path: str, pair: Pair, reference: Reference) -> Difference:
        rule = self.rules.of(path)
        allowance = EXACT if pair.exact else reference.allowance(rule, self.defaults, pair.dtype)
        found = pair.measure(path, allowance, reference.magnitude)
        if path in self.rules.up_to:
            found.up_to = name_of(self.rules.up_to[path])
        found.sketched = pair.expected.sketch_of is not None
        if found.tolerated and pair.actual.sketch_of != pair.expected.sketch_of:
            found.problem = "has other values, as its sketch shows"
            if float_format(pair.dtype) and not pair.exact:
                found.problem = "has NaNs, infinities or masks in other places, as its sketch shows"
        elif found.tolerated:
            found.blindness = reference.blindness(allowance)
        return found

    def of_equals(self, actual: Leaves, expected: Mapping[str, Reference]) -> list[Difference]:
        """What `run` would say of the tolerances, without reading the reference's arrays."""
        differences = []
        for path, reference in expected.items():
            source, allowance = (
                reference.source,
                reference.allowance(self.rules.of(path), self.defaults),
            )
            found = Difference(
                path, source.dtype, source.shape, None, allowance, reference.magnitude
            )
            stand_in = reference if source.sketch_of else reference._replace(source=actual[path])
            found.blindness = None if actual[path].exact else stand_in.blindness(allowance)
            differences.append(found)
        return differences

    def run_live(self, actual: Leaves, expected: Leaves, *, bitwise: bool) -> list[Difference]:
        """The arrays that fail, of two values in memory."""
        same = {
            path
            for path, leaf in actual.items()
            if bitwise and path in expected and identity(leaf) == identity(expected[path])
        }
        references = {
            path: Reference(leaf, 0.0)
            if path in same and not self.rules.up_to
            else _live_reference(leaf, actual.get(path, leaf))
            for path, leaf in expected.items()
        }
        differences = self.run(actual, references, same=same if bitwise else None)
        return [each for each in differences if each.failed]

    def _problem(self, actual: Source, expected: Source) -> str | None:
        dtypes = actual.dtype, expected.dtype
        if dtypes[0] != dtypes[1] and not (self.mixed_dtypes and all(map(is_number, dtypes))):
            return f"has dtype {dtypes[0]}, expected {dtypes[1]}"
        if whole_shape(actual) != whole_shape(expected):
            return f"has shape {whole_shape(actual)}, expected {whole_shape(expected)}"
        if actual.shape != expected.shape:
            return "is a sketch in only one of the two values, or of another kind in each"
        return None

    def _explain(self, pair: Pair, found: Difference) -> None:
        if not found.changed and float_format(pair.dtype):
            pair.find_signed_zeros(found)
        elif found.changed and is_number(pair.dtype):
            if self.diagnoses:
                found.cause, found.diagnosis = diagnose(pair, found, tf32=self.tf32)
            if self.pictures and math.prod(found.shape) > 1:
                found.picture = draw(pair)


def _with_missing(
    differences: list[Difference], actual: Mapping[str, Source], expected: Mapping[str, Reference]
) -> list[Difference]:
    """Each missing array goes where it used to be, since a trace's order names the culprit."""
    after: dict[str | None, list[Difference]] = {None: []}
    previous = None
    for path, (source, *_) in expected.items():
        if path in actual:
            previous = path
        else:
            gone = Difference(path, source.dtype, whole_shape(source), "is gone")
            after.setdefault(previous, []).append(gone)
    return after[None] + [x for found in differences for x in (found, *after.get(found.path, ()))]


def _live_reference(expected: Leaf, actual: Leaf) -> Reference:
    statistics = summarize(expected, min(expected.dtype, actual.dtype, key=largest_value))
    return Reference(expected, statistics.magnitude, statistics.has_outliers)


def _find_fork(actual: Source, expected: Source, found: Difference) -> None:
    """Token sequences that fork often end at different lengths, so compare their common start."""
    comparable = (
        is_integer(actual.dtype)
        and not (actual.sketch_of or expected.sketch_of)
        and actual.dtype == expected.dtype
        and len(actual.shape) == len(expected.shape) > 0
        and actual.shape[:-1] == expected.shape[:-1]
        and max(math.prod(actual.shape), math.prod(expected.shape)) <= 16 * BLOCK_SIZE
    )
    if comparable:
        common = np.s_[..., : min(actual.shape[-1], expected.shape[-1])]
        now, was = (Leaf(gather(source)[common], source.dtype) for source in (actual, expected))
        found.first = Pair(now, was).measure(found.path, EXACT, 0.0).first
