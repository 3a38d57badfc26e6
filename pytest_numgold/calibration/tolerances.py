"""Storing the tolerances that a test's probe runs call for, and naming what no tolerance cures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from pytest_numgold.calibration import chaos, noise, spread
from pytest_numgold.calibration.probes import DIRECTED, RANDOM, Probe, ProbeRun
from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.diagnosis import cures
from pytest_numgold.compare.diagnosis.conventions import left_unexplained, plausible_rules
from pytest_numgold.compare.differences import Allowance, Difference, Growth
from pytest_numgold.compare.equivalences import BuiltIn, Sign
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.statistics import outlier_bound
from pytest_numgold.compare.tolerance import EXACT, default_tolerance, resolve, widest
from pytest_numgold.compare.values import Comparison, Reference
from pytest_numgold.environment.matching import matches, tf32_switches, usual_width, width_of
from pytest_numgold.errors import CaseError
from pytest_numgold.report import words
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.report.notices import growth_text
from pytest_numgold.results import Note
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import FloatFormat, float_format, is_integer
from pytest_numgold.values.leaf import Source, whole_shape

# An allowance counts as wider than the default from this factor on.
_WIDER = 1.2
# From this share of the magnitude, an allowance checks little.
_BLIND = 0.1
# Half of a 16-bit type's digits are few, and an allowance is several times the noise.
_NARROW_MARGIN = 4
# An early step of a chaotic path is refused at this many times its allowance.
_EARLY_MARGIN = 16
# No kernel's order of summation varies a result by this share of its magnitude.
_UNSEEDED_SHARE = 0.05

# A flip or a swap moves some element by at least this share of the magnitude.
_LEAST_MOVE = 0.01


class _Remark(NamedTuple):
    kind: str
    text: str
    size: float = 0.0
    is_warning: bool = False


class _Sample(NamedTuple):
    probe: Probe | None  # None for a run of the recording itself
    run: StagedCapture
    arrays: Mapping[str, Source]


class Calibration:
    """Of one entry."""

    def __init__(self, target: Golden, defaults: Defaults) -> None:
        self.target, self.defaults = target, defaults

    def apply(
        self,
        runs: Sequence[StagedCapture],
        probes: Sequence[ProbeRun],
        programs: Sequence[str] = (),
    ) -> Iterator[Note]:
        """One note says what was measured, and what couldn't be."""
        if any(run.entry.structure != runs[0].entry.structure for run in runs):
            return  # the check of the spread refuses this
        kinds, remarks = {probe for probe, _ in probes}, list[_Remark]()
        if kinds.isdisjoint(DIRECTED) and not kinds >= {*RANDOM}:
            yield Note("not calibrated: too few probes ran")
            return
        structure = runs[0].entry.structure
        probes = [
            x for x in probes if x[0] is not Probe.SAMPLE or x[1].entry.structure == structure
        ]
        samples = [
            _Sample(probe, run, self.target._replace(entry=run.entry).sources)
            for probe, run in (*((None, run) for run in runs), *probes)
        ]
        references, test = self.target.references, PurePosixPath(self.target.path).stem
        eps = chaos.coarsest_eps(x.source for x in references.values())
        for array in self.target.entry.arrays:
            measurement = _Measurement(
                array, references, samples, self.defaults, eps, bool(programs)
            )
            remarks += measurement.run(test)
        if len(kinds & {*DIRECTED}) == 1:
            remarks.append(
                _Remark(
                    "one", "measured with one direction of rounding, which overstates the noise"
                )
            )
        if programs:
            text = (
                f"no probe reaches the program {', '.join(programs)}, so its noise wasn't "
                "measured. If it is larger than the default tolerance, pass tol="
            )
            remarks.append(_Remark("programs", text, is_warning=True))
        if switches := tf32_switches(runs[0].environment):
            remarks.append(
                _Remark("tf32", f"the noise was measured with TF32 on ({', '.join(switches)})")
            )
        yield from _in_one_line(remarks)


class _Measurement:
    """Of one array. The first sample is the recording's first run."""

    def __init__(
        self,
        array: StoredArray,
        references: Mapping[str, Reference],
        samples: list[_Sample],
        defaults: Defaults,
        coarsest_eps: float,
        starts_programs: bool,
    ) -> None:
        self.array, self.path, self.defaults = array, array.path, defaults
        self.references, self.samples = references, samples
        self.label, self.rules = samples[0].run.name + array.path, samples[0].run.rules
        self.coarsest_eps, self.starts_programs = coarsest_eps, starts_programs

    def run(self, test: str) -> Iterator[_Remark]:
        """The name of the test says what integers are, where the value has no name."""
        array = self.array
        if array.tolerance and array.tolerance.source == noise.SOURCE:
            array.tolerance = None
        form = array.dtype, array.whole_shape
        found = (sample.arrays.get(self.path) for sample in self.samples)
        if any(x is None or (x.dtype, whole_shape(x)) != form for x in found):
            yield _warning(
                "shape",
                f"rounding changes the shape or dtype of {self.label}, as with adaptive steps, so "
                "it will fail on other machines. Assert it at fixed points"
                + (f", or pass ignore=[{cures.quoted_key(self.path)}]." if self.path else "."),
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

    def _adopt_convention(self) -> Iterator[_Remark]:
        """Signs and order are no noise, so the rest is measured as if the test allowed for them."""
        others = [sample.arrays for sample in self.samples[1:] if sample.probe is not Probe.SAMPLE]
        comparison = Comparison(self.rules, self.defaults, diagnoses=False)
        if rule := moved_by_convention(others, self.references, self.path, comparison):
            self.rules = self.rules._replace(up_to={**self.rules.up_to, self.path: rule})
            yield _warning(
                repr(rule),
                f"rounding changes {self.label} in a way that {rule!r} accepts, so it may fail on "
                f"other machines. Pass {cures.keyword('compare', self.path, rule)}",
            )

    def _of(self, *probes: Probe | None) -> list[Source]:
        return [x for x, s in zip(self.values, self.samples, strict=True) if s.probe in probes]

    def _measure_integers(self, test: str) -> Iterator[_Remark]:
        probed = self._of(*DIRECTED, *RANDOM, Probe.PORTABLE)
        is_named = self.path or not self.label.startswith("#")
        name = self.label if is_named else test
        verdict = noise.measure_count(self.values[0], probed, self._of(None, Probe.REPEAT), name)
        if verdict.allowed:
            self.array.tolerance = Allowance(noise.SOURCE, verdict.allowed)
            yield _Remark(
                "count",
                f"rounding moves the integers of {self.label}, so they may be off by "
                f"{verdict.allowed:g} where the environment isn't recorded",
            )
        elif verdict.moved and not self.rules.has_tolerance(self.path):
            # One that covers much of their range would pass anything.
            is_small = 2 * verdict.moved <= max(2, _BLIND * self.reference.magnitude)
            atol = cures.keyword("atol", self.path, round(2 * verdict.moved))
            yield _warning(
                "integers",
                f"rounding changes {self.label}, whose integers are compared exactly, so it may "
                "fail on other machines. For tokens or labels, assert the scores that chose them"
                + (f"; for a count, pass {atol}" if is_small else ""),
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

    def _measure_floats(self, limits: FloatFormat) -> Iterator[_Remark]:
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
            yield _warning(
                "unseeded", f"{self.label} not calibrated, and may fail in any run: {unseeded}"
            )
            return
        yield from self._variation_notes()
        found = noise.measure_noise(runs, scale)
        limit = noise.explained_spread(found, usual, limits, magnitude)
        if found.jumping:
            yield _Remark(
                "threshold",
                f"{self.label} sits on a threshold that a probe crossed; that jump is ignored",
            )
        if not (math.isfinite(found.lean) and math.isfinite(found.centred)):
            yield _Remark(
                "not finite", f"{self.label} not calibrated: a probe gave NaN or infinity"
            )
        elif not found.spread <= limit:
            self._refuse_spread(limit, ran_serially=ran_serially)
            yield _Remark(
                "spread", f"{self.label} not calibrated: its runs differ by more than rounding"
            )
        elif not found.moving:
            yield _Remark("unmoved", f"{self.label} not calibrated: no probe moved it")
        else:
            samples = self._of(Probe.SAMPLE)
            is_scrambled = chaos.is_scrambled(
                runs.first, [*runs.directed, *runs.random, runs.baseline], self.coarsest_eps
            )
            # The directed probes lean, but a scrambled result forgets how it was pushed.
            drawn = [*samples, *runs.others, runs.baseline, *runs.random, *runs.directed]
            sampled = chaos.sampled(runs.first, drawn, usual) if samples and is_scrambled else None
            scaled = sampled or noise.widened(found, usual)
            # Chaos parts the widths in the end, but in the first steps only a bug does.
            probed = runs._replace(first=runs.baseline, others=())
            if (early := chaos.growing(probed, samples, scaled, usual)) and early.growth:
                atols = tuple(_EARLY_MARGIN * x for x in early.growth.atols)
                growth = replace(early.growth, atols=atols)
                self._refuse_spread(limit, ran_serially=ran_serially, growth=growth)
            tight = scaled if self.starts_programs else noise.tightened(found, scaled, limits, tol)
            measured = (
                chaos.growing(runs, samples, scaled, usual)
                or noise.confined(runs, scale, scaled, usual)
                or self._tightest(tight, scaled)
            )
            near_zero = is_residue and 10 * widest(measured) >= magnitude and not measured.growth
            self.array.tolerance = measured = replace(measured, near_zero=near_zero)
            if self.rules.has_tolerance(self.path):
                yield _Remark(
                    "given",
                    f"{self.label} keeps the tolerance that its test gives; without that, "
                    f"calibration would allow {widest(measured):.2g}",
                )
            elif sampled and measured.atol < magnitude and not (measured.growth or measured.region):
                yield _Remark(
                    "scrambled",
                    f"rounding scrambles {self.label}, as in a chaotic run or a solver that "
                    f"stops early. From {len(samples)} more samples it may be off by "
                    f"{measured.atol:.2g}, for about 1 false alarm in "
                    f"{1 / chaos.FALSE_ALARMS:,.0f} if its noise is normal",
                    measured.atol / magnitude,
                )
            else:
                limits = limits._replace(eps=max(limits.eps, self.coarsest_eps))
                yield from _result_remarks(self.label, measured, self.reference, usual, limits)

    def _tightest(self, tight: Allowance, scaled: Allowance) -> Allowance:
        """The first run may not be the reference, which another machine may have recorded."""
        allowance = self.reference._replace(measured=tight).allowance({}, self.defaults)
        found = self._difference(self.values[0], self.reference.source, allowance)
        return tight if found.tolerated else scaled

    def _difference(self, actual: Source, expected: Source, allowance: Allowance) -> Difference:
        return Pair(actual, expected).measure(self.path, allowance, self.reference.magnitude)

    def _unexplained(
        self, actual: Source, expected: Source, limit: float, growth: Growth | None = None
    ) -> list[Difference]:
        """Beyond both `limit` and the tolerance that the test asks for."""
        asked = self.reference.allowance(self.rules.of(self.path), self.defaults)
        explained = Allowance(
            "what rounding explains", limit, outlier_rtol=asked.outlier_rtol, growth=growth
        )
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

    def _variation_notes(self) -> Iterator[_Remark]:
        for run, again, value in self._repeats():
            if error := self._difference(again, value, EXACT).largest_error:
                width = width_of(run.environment)
                yield _Remark(
                    "varies",
                    f"{self.label} varies from run to run at width {width}, by {error:.2g}",
                )

    def _refuse_spread(
        self, limit: float, *, ran_serially: bool, growth: Growth | None = None
    ) -> None:
        if error := self._variation(limit):
            raise error
        # Without a serial run of its own, the serial probe is the only other width.
        kinds = (None,) if ran_serially else (None, Probe.PORTABLE)
        for value, other in zip(self.values[1:], self.samples[1:], strict=True):
            if other.probe in kinds and (
                found := self._unexplained(value, self.values[0], limit, growth)
            ):
                raise spread.width_error(other.run, found, spread.EXPECTED_ADVICE)


def _in_one_line(remarks: list[_Remark]) -> Iterator[Note]:
    """A model has hundreds of arrays, so the largest of each kind speaks for the others."""
    kinds: dict[str, list[_Remark]] = {}
    for remark in sorted(remarks, key=lambda x: (not x.is_warning, -x.size)):
        kinds.setdefault(remark.kind, []).append(remark)
    texts = [
        first.text.rstrip(".")
        + (f" (likewise {words.count(len(rest), 'more array')})" if rest else "")
        for first, *rest in kinds.values()
    ]
    if texts:
        yield Note("; ".join(texts), is_warning=any(remark.is_warning for remark in remarks))


def _varies(run: StagedCapture, found: list[Difference]) -> CaseError:
    lines = [
        f"{run.name!r} varies from run to run by more than rounding explains, as with an unseeded "
        f"generator. In two runs at width {width_of(run.environment)}:",
        *difference_lines(run.name, found, "before", traced=run.entry.trace),
        "Next: seed it, or pass a tol= that covers the variation.",
    ]
    return CaseError(run.case, "\n".join(lines))


def _warning(kind: str, text: str, size: float = 0.0) -> _Remark:
    return _Remark(kind, text, size, is_warning=True)


def _result_remarks(
    label: str, measured: Allowance, reference: Reference, usual: float, limits: FloatFormat
) -> Iterator[_Remark]:
    magnitude, most = reference.magnitude, widest(measured)
    is_wider, tol = most > _WIDER * usual, most / magnitude if magnitude else math.inf
    if measured.region:
        yield _warning(
            "region",
            f"{label}{words.region(measured.region)} is far noisier than the rest, and may be off "
            f"by {measured.region_atol:.2g}; the other elements by {most:.2g}",
        )
    elif measured.near_zero:
        yield _warning(
            "zero",
            f"{label} is zero but for rounding, so zeros pass: other machines check only that it "
            f"stays within {most:.2g}",
        )
    elif measured.growth:
        text = growth_text(label, measured, magnitude, reference.source.shape)
        yield _Remark("growth", text, tol, is_warning=tol > _BLIND)
    elif is_wider and most >= magnitude:
        yield _warning(
            "chaos",
            f"the noise of {label} is as large as its values, as in a chaotic system, so on other "
            "machines its check is empty but for a size limit. Assert an earlier step, or a "
            "statistic.",
        )
    elif is_wider and tol > math.sqrt(limits.eps) * (_NARROW_MARGIN if limits.eps > 1e-4 else 1):
        yield _warning(
            "digits",
            f"{label} widened to tol={tol:.2g}, which leaves under half of its digits. If it isn't "
            "that ill-conditioned, look for a set's order or a threading bug.",
            tol,
        )
    elif is_wider:
        small = f", with rtol={measured.rtol:g} for small elements" if measured.rtol else ""
        yield _Remark("wider", f"{label} widened to tol={tol:.2g}{small}", tol)
    elif measured.cap is not None:
        # An atol near the smallest normal number only allows for flushing to zero.
        atol = f", atol={measured.atol:g}" if measured.atol > 100 * limits.tiny else ""
        yield _Remark("tighter", f"{label} tightened to rtol={measured.rtol:g}{atol}")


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
