"""A calibration stores the tolerances that a test's probe runs call for.

It refuses a value whose runs differ by more than rounding explains.
"""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from pytest_numgold.calibration import spread
from pytest_numgold.calibration.conventions import moved_by_convention
from pytest_numgold.calibration.probed import ProbeRun
from pytest_numgold.compare.arrays import Pair
from pytest_numgold.compare.diagnosis.causes import coarsest_fit
from pytest_numgold.compare.differences import Allowance, Difference, Growth
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.statistics import outlier_bound
from pytest_numgold.compare.tolerance import EXACT, default_tolerance, resolve, round_up, widest
from pytest_numgold.compare.values import Comparison, Reference
from pytest_numgold.environment.matching import matches, tf32_switches, usual_width, width_of
from pytest_numgold.errors import CaseError
from pytest_numgold.moved import Unreached
from pytest_numgold.noise import chaos, tolerance
from pytest_numgold.noise.measure import Noise, Scale, measure
from pytest_numgold.noise.probes import DIRECTED, PRECISIONS, SAMPLES, Probe, unreached_by_all
from pytest_numgold.report import calibration as remarks
from pytest_numgold.report.calibration import Remark
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.results import Note
from pytest_numgold.store.folder import Golden
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.values.dtypes import Array, float_format, is_integer
from pytest_numgold.values.leaf import Source, whole_shape

# A width is refused at an early step of a chaotic path only at this many times its allowance,
# since more threads may err sooner than the probes did.
_EARLY_MARGIN = 16


class _Sample(NamedTuple):
    """This is the value in one run. Those of the recording itself count as PLAIN."""

    probe: Probe
    run: StagedCapture
    arrays: Mapping[str, Source]


def calibrate(
    target: Golden, runs: Sequence[StagedCapture], probes: Sequence[ProbeRun], defaults: Defaults
) -> Iterator[Note]:
    """Set the tolerances of an entry, and yield a note on what was measured and what wasn't."""
    structure = runs[0].entry.structure
    if any(run.entry.structure != structure for run in runs):
        return  # the check of the spread refuses this
    probes = [run for run in probes if run.probe not in PRECISIONS]
    # One direction alone has crossed a threshold, as in np.arange(0, 0.9, 0.3) rounded up.
    reshaped = [
        x for x in probes if x.probe not in SAMPLES and x.capture.entry.structure != structure
    ]
    has_crossed = len(reshaped) == 1 and reshaped[0].probe in DIRECTED
    if has_crossed:
        probes = [run for run in probes if run is not reshaped[0]]
    kinds = [run.probe for run in probes]
    directions = len({*DIRECTED}.intersection(kinds))
    if not directions and kinds.count(Probe.RANDOM) < 2:
        yield from remarks.in_one_note([remarks.TOO_FEW_PROBES])
        return
    captures = [(Probe.PLAIN, run) for run in runs]
    for probe, capture, *_ in probes:
        if probe not in SAMPLES or capture.entry.structure == structure:
            captures.append((probe, capture))
    target = target._replace(at_hand=ChainMap(*(run.at_hand for _, run in captures)))
    samples = [_Sample(x, run, target._replace(entry=run.entry).sources) for x, run in captures]
    references = target.references
    eps = chaos.coarsest_eps(x.source for x in references.values())
    unreached = unreached_by_all(run.unreached for run in probes)
    # Other kernels may well give the same bits, so only other rounding shows a result to be exact.
    unrounded = unreached_by_all(x.unreached for x in probes if x.probe is not Probe.PORTABLE)
    found: list[Remark] = []
    for array in target.entry.arrays:
        found += _Calibration(array, references, samples, defaults, eps, unreached, unrounded).run()
    if has_crossed:
        found.append(remarks.threshold(runs[0].name))
    if directions == 1:
        found.append(remarks.ONE_DIRECTION)
    if programs := sorted({name for run in probes for name in run.programs}):
        found.append(remarks.unreached_programs(programs))
    if switches := tf32_switches(runs[0].environment):
        found.append(remarks.with_tf32(switches))
    yield from remarks.in_one_note(found)


def computed_in(runs: Sequence[Source], *, is_reached: bool) -> str:
    """Return the dtype that an array was computed in, given its results in all runs.

    A float64 array may only hold float32 results, as the losses from `.item()` do.
    """
    dtype = runs[0].dtype
    if dtype != "float64" or runs[0].sketch_of:
        return dtype
    if coarsest_fit(_first_blocks(runs), dtype) != "float32":
        return dtype
    # An exact result, such as a count over 2 ** 20, may fit by chance.
    is_exact = is_reached and len({block.tobytes() for block in _first_blocks(runs)}) == 1
    return dtype if is_exact else "float32"


def _first_blocks(runs: Sequence[Source]) -> Iterator[Array]:
    return (block for run in runs for block in islice(run.blocks({0}), 1))


def scale_of(reference: Reference, dtype: str, defaults: Defaults) -> Scale:
    """Return the scale of a stored array that was computed in `dtype`, without its outliers."""
    limits = float_format(dtype)
    assert limits is not None
    bound = min(limits.largest, outlier_bound(reference.magnitude, reference.has_outliers))
    tol = default_tolerance(dtype, defaults)
    return Scale(limits._replace(largest=bound), reference.magnitude, tol)


class _Calibration:
    """This calibrates one array. The first sample is the recording's first run."""

    def __init__(
        self,
        array: StoredArray,
        references: Mapping[str, Reference],
        samples: list[_Sample],
        defaults: Defaults,
        coarsest_eps: float,
        unreached: frozenset[Unreached],
        unrounded: frozenset[Unreached],
    ) -> None:
        self.array = array
        self.path = array.path
        self.label = samples[0].run.name + array.path
        self.references = references
        self.samples = samples
        self.rules = samples[0].run.rules
        self.defaults = defaults
        self.coarsest_eps = coarsest_eps
        self.unreached = unreached
        self.unrounded = unrounded

    def run(self) -> Iterator[Remark]:
        array = self.array
        if array.tolerance and array.tolerance.source == tolerance.SOURCE:
            array.tolerance = None
        form = array.dtype, array.whole_shape
        found = (sample.arrays.get(self.path) for sample in self.samples)
        if any(x is None or (x.dtype, whole_shape(x)) != form for x in found):
            yield remarks.unsteady_shape(self.label, self.path)
            return
        limits = float_format(array.dtype)
        if array.exact or array.min is None or not (limits or is_integer(array.dtype)):
            return
        yield from self._adopt_convention()
        comparison = Comparison(self.rules, self.defaults)
        pairs = [comparison.aligned(x.arrays, self.references, self.path) for x in self.samples]
        self.reference = pairs[0][1]._replace(measured=None)
        self.values = [value for value, _ in pairs]
        if limits:
            self.dtype = computed_in(self.values, is_reached=not self.unrounded)
            self.scale = scale_of(self.reference, self.dtype, self.defaults)
            self.usual = resolve(self.dtype, self.scale.magnitude, {}, self.defaults).atol
            yield from self._calibrate_floats()
        else:
            yield from self._look_at_integers()

    def _adopt_convention(self) -> Iterator[Remark]:
        """Measure the rest as if the test allowed for signs and order, which are no noise."""
        others = [sample.arrays for sample in self.samples[1:] if sample.probe not in SAMPLES]
        comparison = Comparison(self.rules, self.defaults, diagnoses=False)
        if rule := moved_by_convention(others, self.references, self.path, comparison):
            self.rules = self.rules._replace(up_to={**self.rules.up_to, self.path: rule})
            yield remarks.convention(self.label, self.path, rule)

    def _of(self, *probes: Probe) -> list[Source]:
        return [x for x, s in zip(self.values, self.samples, strict=True) if s.probe in probes]

    def _look_at_integers(self) -> Iterator[Remark]:
        """Give advice, but no allowance: only the user can tell a count from a label."""
        self._refuse_variation(0)
        probed = self._of(*DIRECTED, Probe.RANDOM, Probe.PORTABLE)
        moved = max(self._difference(x, self.values[0], EXACT).largest_error for x in probed)
        if moved and not self.rules.has_tolerance(self.path):
            yield remarks.moved_integers(self.label, self.path, moved, self.reference.magnitude)

    @cached_property
    def _serial(self) -> Source | None:
        """Return the recording's own run on one thread, if it made one."""
        for value, sample in zip(self.values, self.samples, strict=True):
            if sample.probe is Probe.PLAIN and usual_width(sample.run.environment) == 1:
                return value
        return None

    def _noise(self, *, by_element: bool = False) -> Noise:
        probed = {probe: self._of(probe) for probe in Probe}
        plain = probed[Probe.PLAIN].pop(0)
        return measure(
            plain,
            probed,
            self.scale,
            serial=self._serial,
            unreached=self.unreached,
            by_element=by_element,
        )

    def _calibrate_floats(self) -> Iterator[Remark]:
        if not self.scale.may_be_zero:
            self._refuse_variation(tolerance.UNSEEDED_SHARE * self.scale.magnitude)
        for run, again, value in self._repeats():
            error = self._difference(again, value, EXACT).largest_error
            if error and not run.has_variation:  # which has a note of its own
                yield remarks.variation(self.label, width_of(run.environment), error)
        noise = self._noise()
        limit = tolerance.explained_spread(noise, self.usual)
        if noise.jumping:
            yield remarks.threshold(self.label)
        if not (math.isfinite(noise.lean) and math.isfinite(noise.centred)):
            yield remarks.not_finite(self.label)
        elif not noise.spread <= limit:
            self._refuse_spread(limit)
            yield remarks.unexplained_spread(self.label)
        elif not noise.moving:
            yield from self._store_for_unmoved(noise)
        else:
            yield from self._store_allowance(noise, limit)

    def _store_for_unmoved(self, noise: Noise) -> Iterator[Remark]:
        usual = Allowance(tolerance.SOURCE, round_up(self.usual))
        if noise.unreached or self.unrounded:
            yield remarks.unmoved(self.label)
            if self.dtype != self.array.dtype:
                self.array.tolerance = usual
        elif tight := tolerance.of_unmoved(noise, self.usual):
            self.array.tolerance = self._tightest(tight, usual)

    def _store_allowance(self, noise: Noise, limit: float) -> Iterator[Remark]:
        shape, magnitude = self.values[0].shape, self.scale.magnitude
        whole = tolerance.widened(noise, self.usual)
        sampled = in_parts = None
        is_noisy = whole.atol >= tolerance.LEAST_GAIN * self.usual or self._of(*SAMPLES)
        if is_noisy and math.prod(shape) <= tolerance.MOST_ELEMENTS:
            noise = self._noise(by_element=True)
            if self._of(*SAMPLES) and chaos.is_chaotic(noise, self.coarsest_eps):
                sampled = chaos.sampled(noise, self.usual)
            whole = sampled or whole
            in_parts = self._in_parts(noise, whole, limit)
        # Tightening rests on the probes alone, and the samples may show far more noise.
        measured = in_parts or sampled or self._tightest(tolerance.tightened(noise, whole), whole)
        if self.scale.may_be_zero and 10 * widest(measured) >= magnitude and not measured.growth:
            measured = replace(measured, near_zero=True)
        if not (sampled or self.defaults.floor):
            measured = tolerance.with_shifts(noise, measured)
        self.array.tolerance = measured
        if self.rules.has_tolerance(self.path):
            yield remarks.given_tolerance(self.label, measured)
        elif sampled and measured.atol < magnitude and not in_parts:
            count = len(self._of(*SAMPLES))
            yield remarks.sampled(self.label, measured.atol, magnitude, count, chaos.FALSE_ALARMS)
        else:
            limits = self.scale.limits._replace(eps=max(self.scale.limits.eps, self.coarsest_eps))
            yield from remarks.on_allowance(
                self.label, measured, self.reference, self.usual, limits
            )

    def _in_parts(self, noise: Noise, whole: Allowance, limit: float) -> Allowance | None:
        """Return an allowance that is tighter than `whole` in the early steps or most rows."""
        shape = self.values[0].shape
        if whole.atol < tolerance.LEAST_GAIN * self.usual:
            return None
        if not self.values[0].sketch_of:
            self._refuse_early_spread(whole, limit)
            if growing := chaos.growing(noise, shape, whole, self.usual):
                return growing
        return tolerance.confined(noise, shape, whole, self.usual)

    def _tightest(self, tight: Allowance, scaled: Allowance) -> Allowance:
        """Return `tight`, unless the first run fails it, as against another machine's reference."""
        if tight.cap is not None:  # the project's floor holds for the small elements too
            tight = replace(tight, atol=max(tight.atol, self.scale.tol * self.defaults.floor))
        allowance = self.reference._replace(measured=tight).allowance({}, self.defaults)
        found = self._difference(self.values[0], self.reference.source, allowance)
        return tight if found.tolerated else scaled

    def _difference(self, actual: Source, expected: Source, allowance: Allowance) -> Difference:
        return Pair(actual, expected).measure(self.path, allowance, self.reference.magnitude)

    def _unexplained(
        self, actual: Source, expected: Source, limit: float, growth: Growth | None = None
    ) -> list[Difference]:
        """Return a difference that is beyond both `limit` and the tolerance that the test gives."""
        asked = self.reference.allowance(self.rules.of(self.path), self.defaults)
        explained = Allowance(
            "what rounding explains", limit, outlier_rtol=asked.outlier_rtol, growth=growth
        )
        found = self._difference(actual, expected, explained)
        return [found] if found.beyond and self._difference(actual, expected, asked).beyond else []

    def _repeats(self) -> Iterator[tuple[StagedCapture, Source, Source]]:
        """Yield each run of the recording that was repeated, with its second and first value."""
        samples = list(zip(self.values, self.samples, strict=True))
        for again, repeat in (x for x in samples if x[1].probe is Probe.REPEAT):
            for value, own in (x for x in samples if x[1].probe is Probe.PLAIN):
                if matches(own.run.environment, repeat.run.environment):
                    yield own.run, again, value

    def _refuse_variation(self, limit: float) -> None:
        for run, again, value in self._repeats():
            if found := self._unexplained(again, value, limit):
                raise _varies(run, found)

    def _refuse_early_spread(self, whole: Allowance, limit: float) -> None:
        """Refuse widths that part in the first steps of a chaotic path, where only a bug does."""
        probed = {x: self._of(x) for x in (*DIRECTED, *SAMPLES, Probe.RANDOM)}
        serial = next(iter(self._of(Probe.PORTABLE)), self._serial or self.values[0])
        noise = measure(serial, probed, self.scale, by_element=True)
        early = chaos.growing(noise, serial.shape, whole, self.usual)
        if early and early.growth:
            atols = tuple(_EARLY_MARGIN * x for x in early.growth.atols)
            self._refuse_spread(limit, replace(early.growth, atols=atols))

    def _refuse_spread(self, limit: float, growth: Growth | None = None) -> None:
        self._refuse_variation(limit)
        # Without a serial run of its own, the serial probe is the only other width.
        kinds = (Probe.PLAIN,) if self._serial else (Probe.PLAIN, Probe.PORTABLE)
        for value, other in zip(self.values[1:], self.samples[1:], strict=True):
            if other.probe not in kinds:
                continue
            if found := self._unexplained(value, self.values[0], limit, growth):
                raise spread.width_error(other.run, found, spread.EXPECTED_ADVICE)


def _varies(run: StagedCapture, found: list[Difference]) -> CaseError:
    lines = [
        f"{run.name!r} varies from run to run by more than rounding explains, as with an unseeded "
        f"generator. In two runs at width {width_of(run.environment)}:",
        *difference_lines(run.name, found, "before", traced=run.entry.trace),
        "Next: seed it, or pass a tol= that covers the variation.",
    ]
    return CaseError(run.case, "\n".join(lines))
