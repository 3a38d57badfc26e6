"""Storing the tolerances that a test's probe runs call for, and naming what no tolerance cures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from pytest_numgold.calibration import noise, spread
from pytest_numgold.calibration.probes import DIRECTED, RANDOM, Probe, ProbeRun
from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.diagnosis import cures
from pytest_numgold.compare.diagnosis.conventions import left_unexplained, plausible_rules
from pytest_numgold.compare.differences import Allowance, Difference
from pytest_numgold.compare.equivalences import BuiltIn, Sign
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.statistics import outlier_bound
from pytest_numgold.compare.tolerance import EXACT, default_tolerance, resolve, widest
from pytest_numgold.compare.values import Comparison, Reference
from pytest_numgold.environment.matching import matches, tf32_switches, usual_width, width_of
from pytest_numgold.errors import CaseError
from pytest_numgold.report import words
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.results import Note
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import FloatFormat, float_format, is_integer
from pytest_numgold.values.leaf import Source, whole_shape

# An allowance counts as wider than the default from this factor on.
_WIDER = 1.2
_MOST_REMARKS = 6
# No kernel's order of summation varies a result by this share of its magnitude.
_UNSEEDED_SHARE = 0.05

# A flip or a swap moves some element by at least this share of the magnitude.
_LEAST_MOVE = 0.01


class _Sample(NamedTuple):
    probe: Probe | None  # None for a run of the recording itself
    run: StagedCapture
    arrays: Mapping[str, Source]


class Calibration:
    """Of one entry."""

    def __init__(self, target: Golden, defaults: Defaults) -> None:
        self.target, self.defaults = target, defaults

    def apply(self, runs: Sequence[StagedCapture], probes: Sequence[ProbeRun]) -> Iterator[Note]:
        """The notes say what was measured, and what couldn't be."""
        if any(run.entry.structure != runs[0].entry.structure for run in runs):
            return  # the check of the spread refuses this
        kinds = {probe for probe, _ in probes}
        if kinds.isdisjoint(DIRECTED) and not kinds >= {*RANDOM}:
            yield Note("not calibrated: too few probes ran")
            return
        if len(kinds & {*DIRECTED}) == 1:
            yield Note("measured with one direction of rounding, which overstates the noise")
        samples = [
            _Sample(probe, run, self.target._replace(entry=run.entry).sources)
            for probe, run in (*((None, run) for run in runs), *probes)
        ]
        references, unmoved, notes = self.target.references, [], list[Note]()
        for array in self.target.entry.arrays:
            measurement = _Measurement(array, references, samples, self.defaults)
            notes += measurement.run(PurePosixPath(self.target.path).stem)
            unmoved += [measurement.label] if measurement.is_unmoved else []
        yield from _first_of(notes)
        if unmoved:
            others = f" (and {len(unmoved) - 1} more)" if unmoved[1:] else ""
            yield Note(f"{unmoved[0]}{others} not calibrated: no probe moved it")
        if switches := tf32_switches(runs[0].environment):
            yield Note(f"the noise was measured with TF32 on ({', '.join(switches)})")


class _Measurement:
    """Of one array. The first sample is the recording's first run."""

    def __init__(
        self,
        array: StoredArray,
        references: Mapping[str, Reference],
        samples: list[_Sample],
        defaults: Defaults,
    ) -> None:
        self.array, self.path, self.defaults = array, array.path, defaults
        self.references, self.samples = references, samples
        self.label, self.rules = samples[0].run.name + array.path, samples[0].run.rules
        self.is_unmoved = False

    def run(self, test: str) -> Iterator[Note]:
        """The name of the test says what integers are, where the value has no name."""
        array = self.array
        if array.tolerance and array.tolerance.source == noise.SOURCE:
            array.tolerance = None
        form = array.dtype, array.whole_shape
        found = (sample.arrays.get(self.path) for sample in self.samples)
        if any(x is None or (x.dtype, whole_shape(x)) != form for x in found):
            yield _warning(
                f"rounding changes the shape or dtype of {self.label}, as with adaptive steps, so "
                "it will fail on other machines. Assert it at fixed points"
                + (f", or pass ignore=[{cures.quoted_key(self.path)}]." if self.path else ".")
            )
            return
        limits = float_format(array.dtype)
        if array.exact or array.min is None or not (limits or is_integer(array.dtype)):
            return
        yield from self._adopt_convention()
        comparison = Comparison(self.rules, self.defaults)
        pairs = [comparison.aligned(x.arrays, self.references, self.path) for x in self.samples]
        self.reference = pairs[0][1]._replace(measured=None)
        self.values = [value for value, _ in pairs]
        yield from self._measure_floats(limits) if limits else self._measure_integers(test)

    def _adopt_convention(self) -> Iterator[Note]:
        """Signs and order are no noise, so the rest is measured as if the test allowed for them."""
        others = [sample.arrays for sample in self.samples[1:]]
        comparison = Comparison(self.rules, self.defaults, diagnoses=False)
        if rule := moved_by_convention(others, self.references, self.path, comparison):
            self.rules = self.rules._replace(up_to={**self.rules.up_to, self.path: rule})
            yield _warning(
                f"rounding changes {self.label} in a way that {rule!r} accepts, so it may fail on "
                f"other machines. Pass {cures.keyword('compare', self.path, repr(rule))}"
            )

    def _of(self, *probes: Probe | None) -> list[Source]:
        return [x for x, s in zip(self.values, self.samples, strict=True) if s.probe in probes]

    def _measure_integers(self, test: str) -> Iterator[Note]:
        probed = self._of(*DIRECTED, *RANDOM, Probe.PORTABLE)
        is_named = self.path or not self.label.startswith("#")
        name = self.label if is_named else test
        verdict = noise.measure_count(self.values[0], probed, self._of(None, Probe.REPEAT), name)
        if verdict.allowed:
            self.array.tolerance = Allowance(noise.SOURCE, verdict.allowed)
            yield Note(
                f"rounding moves the integers of {self.label}, so they may be off by "
                f"{verdict.allowed:g} where the environment isn't recorded"
            )
        elif verdict.moved and not self.rules.has_tolerance(self.path):
            yield _warning(
                f"rounding changes {self.label}, whose integers are compared exactly, so it may "
                "fail on other machines. For tokens or labels, assert the scores that chose them; "
                f"for a count, pass {cures.keyword('atol', self.path, f'{2 * verdict.moved:g}')}"
            )

    def _runs(self) -> tuple[noise.Runs, bool]:
        """And whether the recording itself ran on one thread."""
        own = [(x, s.run) for x, s in zip(self.values, self.samples, strict=True) if not s.probe]
        serial = [value for value, run in own if usual_width(run.environment) == 1]
        baseline = [*self._of(Probe.PORTABLE), *serial, self.values[0]][0]
        directed = self._of(*DIRECTED)
        runs = noise.Runs(
            self.values[0],
            baseline,
            directed if len(directed) == 2 else directed * 2,
            self._of(*RANDOM),
            self._of(None, Probe.REPEAT)[1:],
        )
        return runs, bool(serial)

    def _measure_floats(self, limits: FloatFormat) -> Iterator[Note]:
        magnitude, (runs, ran_serially) = self.reference.magnitude, self._runs()
        tol = default_tolerance(self.array.dtype, self.defaults)
        usual = resolve(self.array.dtype, magnitude, {}, self.defaults).atol
        bound = min(limits.largest, outlier_bound(magnitude, self.reference.has_outliers))
        scale = noise.Scale(limits._replace(largest=bound), tol, magnitude)
        is_residue = magnitude <= min(math.sqrt(limits.eps), 1e-3)
        unseeded = self._variation(math.inf if is_residue else _UNSEEDED_SHARE * magnitude)
        # Other widths would be refused for the same cause, under the wrong name.
        if unseeded and len(self._of(None)) > 1:
            raise unseeded
        if unseeded:
            yield _warning(f"{self.label} not calibrated, and may fail in any run: {unseeded}")
            return
        yield from self._variation_notes()
        found = noise.measure_noise(runs, scale)
        limit = noise.explained_spread(found, usual, limits, magnitude)
        if found.jumping:
            yield Note(
                f"{self.label} sits on a threshold that a probe crossed; that jump is ignored"
            )
        if not (math.isfinite(found.lean) and math.isfinite(found.centred)):
            yield Note(f"{self.label} not calibrated: a probe gave NaN or infinity")
        elif not found.spread <= limit:
            self._refuse_spread(limit, ran_serially=ran_serially)
            yield Note(f"{self.label} not calibrated: its runs differ by more than rounding")
        elif not found.moving:
            self.is_unmoved = True
        else:
            scaled = noise.widened(found, usual)
            measured = noise.confined(runs, scale, scaled, usual) or self._tightest(
                noise.tightened(found, scaled, limits, tol), scaled
            )
            near_zero = is_residue and 10 * widest(measured) >= magnitude
            self.array.tolerance = replace(measured, near_zero=near_zero)
            if self.rules.has_tolerance(self.path):
                yield Note(
                    f"{self.label} keeps the tolerance that its test gives; without that, "
                    f"calibration would allow {widest(measured):.2g}"
                )
            else:
                yield from _result_notes(self.label, self.array.tolerance, magnitude, usual, limits)

    def _tightest(self, tight: Allowance, scaled: Allowance) -> Allowance:
        """The first run may not be the reference, which another machine may have recorded."""
        allowance = self.reference._replace(measured=tight).allowance({}, self.defaults)
        found = self._difference(self.values[0], self.reference.source, allowance)
        return tight if found.tolerated else scaled

    def _difference(self, actual: Source, expected: Source, allowance: Allowance) -> Difference:
        return Pair(actual, expected).measure(self.path, allowance, self.reference.magnitude)

    def _unexplained(self, actual: Source, expected: Source, limit: float) -> list[Difference]:
        """Beyond both `limit` and the tolerance that the test asks for."""
        asked = self.reference.allowance(self.rules.of(self.path), self.defaults)
        explained = Allowance("what rounding explains", limit, outlier_rtol=asked.outlier_rtol)
        found = self._difference(actual, expected, explained)
        return [found] if found.beyond and self._difference(actual, expected, asked).beyond else []

    def _repeats(self) -> Iterator[tuple[StagedCapture, Source, Source]]:
        """Each run of the recording that was repeated, with its two values."""
        samples = list(zip(self.values, self.samples, strict=True))
        for again, repeat in (x for x in samples if x[1].probe is Probe.REPEAT):
            for value, own in (x for x in samples if not x[1].probe):
                if matches(own.run.environment, repeat.run.environment):
                    yield own.run, again, value

    def _variation(self, limit: float) -> CaseError | None:
        for run, again, value in self._repeats():
            if found := self._unexplained(again, value, limit):
                return _varies(run, found)
        return None

    def _variation_notes(self) -> Iterator[Note]:
        for run, again, value in self._repeats():
            if error := self._difference(again, value, EXACT).largest_error:
                width = width_of(run.environment)
                yield Note(f"{self.label} varies from run to run at width {width}, by {error:.2g}")

    def _refuse_spread(self, limit: float, *, ran_serially: bool) -> None:
        if error := self._variation(limit):
            raise error
        # Without a serial run of its own, the serial probe is the only other width.
        kinds = (None,) if ran_serially else (None, Probe.PORTABLE)
        for value, other in zip(self.values[1:], self.samples[1:], strict=True):
            if other.probe in kinds and (found := self._unexplained(value, self.values[0], limit)):
                raise spread.width_error(other.run, found, spread.EXPECTED_ADVICE)


def _first_of(notes: list[Note]) -> Iterator[Note]:
    """A model has hundreds of arrays. Every warning is kept."""
    remarks = [note for note in notes if not note.is_warning]
    yield from (note for note in notes if note.is_warning)
    yield from remarks[:_MOST_REMARKS]
    if rest := remarks[_MOST_REMARKS:]:
        yield Note(f"and {len(rest):,} more; numgold show lists the tolerances")


def _varies(run: StagedCapture, found: list[Difference]) -> CaseError:
    lines = [
        f"{run.name!r} varies from run to run by more than rounding explains, as with an unseeded "
        f"generator. In two runs at width {width_of(run.environment)}:",
        *difference_lines(run.name, found, "before", traced=run.entry.trace),
        "Next: seed it, or pass a tol= that covers the variation.",
    ]
    return CaseError(run.case, "\n".join(lines))


def _warning(text: str) -> Note:
    return Note(text, is_warning=True)


def _result_notes(
    label: str, measured: Allowance, magnitude: float, usual: float, limits: FloatFormat
) -> Iterator[Note]:
    most, is_wider = widest(measured), widest(measured) > _WIDER * usual
    if measured.region:
        yield _warning(
            f"{label}{words.region(measured.region)} is far noisier than the rest, and may be off "
            f"by {measured.region_atol:.2g}; the other elements by {most:.2g}"
        )
    elif measured.near_zero:
        yield _warning(
            f"{label} is zero but for rounding, so zeros pass: other machines check only that it "
            f"stays within {most:.2g}"
        )
    elif is_wider and most >= magnitude:
        yield _warning(
            f"the noise of {label} is as large as its values, as in a chaotic system, so on other "
            "machines its check is empty but for a size limit. Assert an earlier step, or a "
            "statistic."
        )
    elif is_wider and most > math.sqrt(limits.eps) * magnitude:
        yield _warning(
            f"{label} widened to tol={most / magnitude:.2g}, which leaves under half of its "
            "digits. If it isn't that ill-conditioned, look for a set's order or a threading bug."
        )
    elif is_wider:
        small = f", with rtol={measured.rtol:g} for small elements" if measured.rtol else ""
        yield Note(f"{label} widened to tol={most / magnitude:.2g}{small}")
    elif measured.cap is not None:
        # An atol near the smallest normal number only allows for flushing to zero.
        atol = f", atol={measured.atol:g}" if measured.atol > 100 * limits.tiny else ""
        yield Note(f"{label} tightened to rtol={measured.rtol:g}{atol}")


def moved_by_convention(
    samples: Sequence[Mapping[str, Source]],
    references: Mapping[str, Reference],
    path: str,
    comparison: Comparison,
) -> BuiltIn | None:
    """The rule that accounts for the far moves that the test's own rule leaves."""
    own_rule, moved = comparison.rules.up_to.get(path), []
    for sample in samples:
        value, reference = comparison.aligned(sample, references, path)
        found = Pair(value, reference.source).measure(path, EXACT, reference.magnitude)
        found.sketched = value.sketch_of is not None
        least = _LEAST_MOVE * found.magnitude if float_format(found.dtype) else 0
        if least < found.largest_error < math.inf:
            moved.append((sample, found))
    if not moved or not isinstance(own_rule, BuiltIn | None):
        return None
    sources = {path: each.source for path, each in references.items()}

    def left(rule: BuiltIn | None) -> int:
        return sum(left_unexplained(rule, sample, sources, found) for sample, found in moved)

    # Where some vectors are noisy as well, a rule for signs still saves the others.
    best, fewest = None, min(left(own_rule), len(moved) * math.prod(sources[path].shape) // 2)
    for rule in plausible_rules(sources, path):
        count = left(rule)
        if count == 0:
            return None if rule == own_rule else rule
        if isinstance(rule, Sign) and rule.axis is not None:
            is_better = count <= fewest - sources[path].shape[rule.axis]
            best, fewest = (rule, count) if is_better else (best, fewest)
    return best
