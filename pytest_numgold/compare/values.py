"""Compares all the arrays of two values, and explains those that fail."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pytest_numgold.compare.alignment import align
from pytest_numgold.compare.arrays import Pair, coarser
from pytest_numgold.compare.diagnosis import cures, diagnose
from pytest_numgold.compare.diagnosis.picture import draw
from pytest_numgold.compare.differences import (
    GONE,
    NEW,
    RENAMED,
    Allowance,
    Blindness,
    Difference,
    worst_first,
)
from pytest_numgold.compare.equivalences import Offset, name_of
from pytest_numgold.compare.on_device import surely_agree
from pytest_numgold.compare.pairing import (
    blame_unpaired,
    mark_jump,
    paired_points,
    point_to_blame,
    shaped_like,
)
from pytest_numgold.compare.rule import Defaults, Rule, Rules, is_elementwise
from pytest_numgold.compare.sketch import has_sizes, lone_error
from pytest_numgold.compare.statistics import summarize, typical_size
from pytest_numgold.compare.tables import OrderedTables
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
from pytest_numgold.values.leaf import (
    BLOCK_SIZE,
    DeviceArray,
    Leaf,
    Leaves,
    Source,
    gather,
    has_trace,
    whole_shape,
)
from pytest_numgold.values.text import is_spelling

# A message has room for this many arrays, so no more are diagnosed.
MOST_EXPLAINED = 5


class Reference(NamedTuple):
    """A reference is an expected array, with the figures that set its tolerance."""

    source: Source
    magnitude: float
    has_outliers: bool = False
    measured: Allowance | None = None
    typical: float | None = None  # None where it has to be read from the source

    def allowance(self, rule: Rule, defaults: Defaults, dtype: str | None = None) -> Allowance:
        """Return the allowance under a rule. `dtype` is the coarser one, if the value's differs."""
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
    """Holds the settings of a comparison, and runs it on two values."""

    rules: Rules = Rules()
    defaults: Defaults = Defaults()
    mixed_dtypes: bool = False
    pictures: bool = False
    diagnoses: bool = True
    advises: bool = True  # no argument softens a bitwise check
    traced: bool = False

    def run(
        self,
        actual: Mapping[str, Source],
        expected: Mapping[str, Reference],
        *,
        same: Collection[str] | None = None,
    ) -> list[Difference]:
        """Return a record for every path of either value, in the order of `actual`.

        With `same`, digests have shown those arrays to be equal, and all the others to differ.
        """
        if self.traced and actual.keys() != expected.keys():
            return self._run_paired(actual, expected, same)
        differences = []
        pairs: dict[str, Pair] = {}  # of the arrays that may need a diagnosis
        sources = {path: reference.source for path, reference in expected.items()}
        tables = OrderedTables(self.rules.up_to, sources)
        for path, source in actual.items():
            # The rows of a table may have moved under labels that stayed.
            if same and path in same and all(x in same for x in tables.beside(path)):
                continue
            if path not in expected:
                differences.append(Difference(path, source.dtype, whole_shape(source), NEW))
            elif problem := self._problem(source, sources[path]):
                found = Difference(path, source.dtype, whole_shape(source), problem)
                differences.append(found)
                _find_fork(source, sources[path], found)
            else:
                source, reference = self.aligned(actual, expected, path, tables)
                pair = Pair(source, reference.source, self.rules.error_bars(path))
                found = self._measure(path, pair, reference)
                differences.append(found)
                found.other_bits = same is not None and path not in same
                if (found.failed or self.traced) and not found.problem and not is_spelling(path):
                    pairs[path] = pair
        if self.traced:
            mark_jump(differences)
        failures = [found for found in differences if found.failed and found.path in pairs]
        self._explain_worst(failures, pairs, actual, sources)
        differences = with_lines(_with_missing(differences, actual, expected), actual, sources)
        if self.diagnoses and self.advises:
            self._advise(differences, actual, expected)
        return differences

    def _run_paired(
        self,
        actual: Mapping[str, Source],
        expected: Mapping[str, Reference],
        same: Collection[str] | None,
    ) -> list[Difference]:
        """Compare two traces with other points. That always fails, if only by a name."""
        others = {x: x for x, y in actual.items() if isinstance(y, Leaf) and not y.is_point}
        sources = {path: x.source for path, x in expected.items() if path not in others}
        partners = paired_points({x: y for x, y in actual.items() if x not in others}, sources)
        partners |= {path: path for path in others if path in expected}
        ours = {theirs: path for path, theirs in partners.items()}
        renamed = {}
        for path, reference in expected.items():
            if path in ours:
                renamed[ours[path]] = reference
            elif path in actual:  # The name belongs to another point now, so keep the two apart.
                renamed[f"{path} "] = reference
            else:
                renamed[path] = reference
        shaped = {
            path: shaped_like(source, renamed[path].source) if path in partners else source
            for path, source in actual.items()
        }
        unmoved = None if same is None else {x for x in same if partners.get(x) == x}
        differences = self._replace(traced=False, advises=False).run(shaped, renamed, same=unmoved)
        for found in (x for x in differences if partners.get(x.path, x.path) != x.path):
            found.paired_with = partners[found.path]
            found.other_bits &= bool(found.changed)
            if not found.failed:
                found.problem = RENAMED
        blame_unpaired(differences, actual, {path: x.source for path, x in renamed.items()})
        mark_jump(differences)
        return differences

    def _explain_worst(
        self,
        failures: list[Difference],
        pairs: Mapping[str, Pair],
        actual: Mapping[str, Source],
        sources: Mapping[str, Source],
    ) -> None:
        """Diagnose and draw the few failures that a message has room for."""
        if not failures:
            return
        shown = [*worst_first(failures)[:MOST_EXPLAINED], point_to_blame(failures)]
        for found in {found.path: found for found in shown}.values():
            self._explain(pairs[found.path], found, actual, sources)

    def _advise(
        self,
        differences: list[Difference],
        actual: Mapping[str, Source],
        expected: Mapping[str, Reference],
    ) -> None:
        """Add arguments to a diagnosis, but only if the whole value passes with them."""
        if not (advice := cures.advice_for(differences, actual, self.rules)):
            return
        trial = self._replace(rules=advice.rules, diagnoses=False, pictures=False)
        with suppress(ValueError, TypeError):
            if all(found.tolerated for found in trial.run(actual, expected)):
                first = next(found for found in worst_first(differences) if found.cure)
                first.diagnosis = f"{first.diagnosis}; to accept that, pass {advice.arguments}"

    def aligned(
        self,
        actual: Mapping[str, Source],
        expected: Mapping[str, Reference],
        path: str,
        tables: OrderedTables | None = None,
    ) -> tuple[Source, Reference]:
        """Move one array as close to its reference as its rule of `compare=` allows.

        `tables` keeps those whose rows have been put in order, for their other arrays.
        """
        reference = expected[path]
        rule = self.rules.up_to.get(path)
        if rule is None or reference.source.sketch_of:
            return actual[path], reference

        def allowed(path: str) -> float:
            dtype = coarser(actual.get(path, reference.source).dtype, expected[path].source.dtype)
            allowance = expected[path].allowance(self.rules.of(path), self.defaults, dtype)
            return allowed_at(allowance, expected[path].magnitude)

        if tables is None:
            sources = {path: each.source for path, each in expected.items()}
            tables = OrderedTables(self.rules.up_to, sources)
        if tables.beside(path):
            return tables.ordered(actual, path, allowed), reference
        now, was = align(rule, actual, tables.reference, path, allowed)
        if not isinstance(rule, Offset):
            return now, reference._replace(source=was)
        return now, _live_reference(was, now)._replace(measured=reference.measured)

    def _measure(self, path: str, pair: Pair, reference: Reference) -> Difference:
        """Measure one pair of arrays, with the further checks that a sketch needs."""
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
        elif found.tolerated and (error := _lone_error(pair, found)):
            found.problem = f"has an element that is off by about {error:.1g}, as its sketch shows"
        elif found.tolerated:
            found.blindness = reference.blindness(allowance)
        return found

    def of_equals(self, actual: Leaves, expected: Mapping[str, Reference]) -> list[Difference]:
        """Return what `run` would say of the tolerances, without reading the reference's arrays."""
        differences = []
        for path, reference in expected.items():
            source = reference.source
            allowance = reference.allowance(self.rules.of(path), self.defaults)
            found = Difference(
                path, source.dtype, source.shape, None, allowance, reference.magnitude
            )
            stand_in = reference if source.sketch_of else reference._replace(source=actual[path])
            found.blindness = None if actual[path].exact else stand_in.blindness(allowance)
            differences.append(found)
        return differences

    def run_live(self, actual: Leaves, expected: Leaves, *, bitwise: bool) -> list[Difference]:
        """Compare two values in memory, and return the arrays that fail."""
        # A trace keeps the points that agree, since they show where it went wrong.
        if actual.keys() == expected.keys() and not (self.rules.up_to or has_trace(actual)):
            done = {x for x in actual if self._surely_agree(x, actual[x], expected[x], bitwise)}
            if done:
                actual = {path: leaf for path, leaf in actual.items() if path not in done}
                expected = {path: expected[path] for path in actual}
        same = {
            path
            for path, leaf in actual.items()
            if bitwise and path in expected and identity(leaf) == identity(expected[path])
        }
        references = {
            path: Reference(leaf, 0.0)
            if path in same and not self.rules.up_to and actual.keys() == expected.keys()
            else _live_reference(leaf, actual.get(path, leaf))
            for path, leaf in expected.items()
        }
        comparison = self._replace(traced=has_trace(actual), advises=not bitwise)
        differences = comparison.run(actual, references, same=same if bitwise else None)
        return [each for each in differences if each.failed]

    def _surely_agree(self, path: str, actual: Leaf, expected: Leaf, bitwise: bool) -> bool:
        if not isinstance(actual.data, DeviceArray) or self.rules.error_bars(path) is not None:
            return False
        if actual.dtype != expected.dtype and not self.mixed_dtypes:
            return False
        return surely_agree(actual, expected, self.rules.of(path), self.defaults, bitwise=bitwise)

    def _problem(self, actual: Source, expected: Source) -> str | None:
        """Say why the elements of two arrays can't be compared, if they can't."""
        dtypes = actual.dtype, expected.dtype
        if dtypes[0] != dtypes[1] and _are_times(*dtypes) and actual.shape == expected.shape:
            # Each is stored in the coarsest unit that holds it.
            now, was = gather(actual).ravel(), gather(expected).ravel()
            at = int((now != was).argmax())
            return f"has other times: {now[at]}, expected {was[at]}"
        if dtypes[0] != dtypes[1] and not (self.mixed_dtypes and all(map(is_number, dtypes))):
            return f"has dtype {dtypes[0]}, expected {dtypes[1]}"
        if whole_shape(actual) != whole_shape(expected):
            return f"has shape {whole_shape(actual)}, expected {whole_shape(expected)}"
        if actual.shape != expected.shape:
            return "is a sketch in only one of the two values, or of another kind in each"
        return None

    def _explain(
        self,
        pair: Pair,
        found: Difference,
        actual: Mapping[str, Source],
        sources: Mapping[str, Source],
    ) -> None:
        if not found.changed and float_format(pair.dtype):
            pair.find_signed_zeros(found)
        elif found.changed and is_number(pair.dtype):
            if self.diagnoses and (diagnosis := diagnose(pair, found, actual, sources)):
                found.cause, found.diagnosis, found.cure = diagnosis
            if self.pictures and math.prod(found.shape) > 1 and not found.sketched:
                found.picture = draw(pair, found)


def _lone_error(pair: Pair, found: Difference) -> float | None:
    if not (found.changed and found.allowance and has_sizes(pair.expected)):
        return None
    allowed = max(allowed_at(found.allowance, found.magnitude), found.allowance.region_atol)
    return lone_error(pair.actual, pair.expected, allowed)


def _are_times(first: str, second: str) -> bool:
    return any(first.startswith(x) and second.startswith(x) for x in ("datetime64", "timedelta64"))


def _with_missing(
    differences: list[Difference], actual: Mapping[str, Source], expected: Mapping[str, Reference]
) -> list[Difference]:
    """Return the differences with one more for each expected array that is gone.

    It goes where the array used to be, since a trace's order names the culprit.
    """
    reported = {found.path for found in differences}
    after: dict[str | None, list[Difference]] = {None: []}
    previous = None
    for path, (source, *_) in expected.items():
        if path not in actual:
            gone = Difference(path, source.dtype, whole_shape(source), GONE)
            after.setdefault(previous, []).append(gone)
        elif path in reported:  # an array with equal bits has no difference to follow
            previous = path
    return after[None] + [x for found in differences for x in (found, *after.get(found.path, ()))]


def _live_reference(expected: Leaf, actual: Leaf) -> Reference:
    statistics = summarize(expected, min(expected.dtype, actual.dtype, key=largest_value))
    return Reference(expected, statistics.magnitude, statistics.has_outliers)


def _find_fork(actual: Source, expected: Source, found: Difference) -> None:
    """Find where two token sequences fork, though they end at different lengths."""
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
