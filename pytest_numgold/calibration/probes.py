"""Storing the tolerances that a test's probe runs call for."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_numgold.calibration import noise
from pytest_numgold.calibration.spread import threading_bug
from pytest_numgold.compare.measure import Pair
from pytest_numgold.compare.records import Allowance, Note
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.statistics import outlier_bound
from pytest_numgold.compare.tolerance import default_tolerance, resolve, widest
from pytest_numgold.environment.matching import on_accelerator, usual_width
from pytest_numgold.store.folder import Folder, Version
from pytest_numgold.store.manifest import StoredArray
from pytest_numgold.store.staged import Observation
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Source

DIRECTED = ("down", "up")
PORTABLE = "portable"


class _Sample(NamedTuple):
    run: Observation
    arrays: Mapping[str, Source]


class Calibration:
    """Of one entry. `notes` say what was measured, and what couldn't be."""

    def __init__(self, target: Version, staging: Folder, defaults: Defaults) -> None:
        self.target, self.staging, self.defaults = target, staging, defaults
        self.notes: list[Note] = []
        self._references = target.references

    def apply(self, runs: Sequence[Observation], probes: Mapping[str, Observation]) -> None:
        if any(on_accelerator(run.environment) for run in runs):
            self._note("not calibrated: the probe can't reach a GPU's rounding")
            return
        structure = self.target.entry.structure
        if any(run.entry.structure != structure for run in runs):
            return  # the check of the spread refuses this
        usable = {kind: x for kind, x in probes.items() if x.entry.structure == structure}
        for kind in sorted(probes.keys() - usable.keys()):
            self._note(f"discarded the probe '{kind}': it changed a shape, dtype or key")
        serial = [run for run in runs if usual_width(run.environment) == 1]
        baseline = usable.get(PORTABLE) or next(iter(serial), None)
        if baseline is None or not all(kind in usable for kind in DIRECTED):
            self._note("not calibrated: too few probes ran")
            return
        samples = [self._sample(run) for run in (usable["down"], usable["up"], baseline, *runs)]
        for array in self.target.entry.arrays:
            if float_format(array.dtype) and array.min is not None and not array.exact:
                self._calibrate(array, samples, ran_serially=bool(serial))

    def _note(self, text: str) -> None:
        self.notes.append(Note(text))

    def _warn(self, text: str) -> None:
        self.notes.append(Note(text, is_warning=True))

    def _sample(self, run: Observation) -> _Sample:
        references = self.staging.references(self.target.path, run.entry)
        return _Sample(run, {path: each.source for path, each in references.items()})

    def _calibrate(self, array: StoredArray, samples: list[_Sample], ran_serially: bool) -> None:
        limits, label = float_format(array.dtype), samples[0].run.name + array.path
        assert limits is not None
        down, up, baseline, first, *others = (sample.arrays[array.path] for sample in samples)
        tol = default_tolerance(array.dtype, self.defaults)
        usual = resolve(array.dtype, array.magnitude, {}, self.defaults).atol
        bound = min(limits.largest, outlier_bound(array.magnitude, array.has_outliers))
        found = noise.measure_noise(
            first,
            down,
            up,
            [baseline, *others],
            limits._replace(largest=bound),
            tol,
            array.magnitude,
        )
        if array.tolerance and array.tolerance.source == noise.SOURCE:
            array.tolerance = None
        limit = noise.explained_spread(found, usual, limits, array.magnitude)
        if found.jumping:
            self._note(
                f"{label} sits on a threshold that directed rounding crossed; that jump is ignored"
            )
        if not (math.isfinite(found.lean) and math.isfinite(found.centred)):
            self._note(f"{label} not calibrated: a probe gave NaN or infinity")
        elif not found.spread <= limit:
            # Without a serial run of its own, the serial probe is the only other width.
            self._refuse_spread(
                array, samples[3], samples[4:] if ran_serially else samples[2:], limit
            )
            self._note(f"{label} not calibrated: its runs differ by more than rounding")
        elif not found.moving:
            self._note(f"{label} not calibrated: no probe moved it")
        else:
            scaled = noise.widened(found, usual)
            tight = noise.tightened(found, scaled, limits, tol)
            stored = self._references[array.path]._replace(measured=tight)
            allowance = stored.allowance({}, self.defaults)
            holds = (
                Pair(first, stored.source).measure(array.path, allowance, array.magnitude).tolerated
            )
            array.tolerance = tight if holds else scaled
            self._note_result(label, array.tolerance, array.magnitude, usual, limits.eps)

    def _refuse_spread(
        self, array: StoredArray, first: _Sample, others: list[_Sample], limit: float
    ) -> None:
        reference = self._references[array.path]._replace(measured=None)
        asked = reference.allowance(self.target.entry.asked, self.defaults)
        allowance = Allowance("what the probe explains", limit, outlier_rtol=asked.outlier_rtol)
        for other in others:
            pair = Pair(other.arrays[array.path], first.arrays[array.path])
            found = pair.measure(array.path, allowance, array.magnitude)
            if found.beyond and pair.measure(array.path, asked, array.magnitude).beyond:
                raise threading_bug(other.run, [found], "If it is expected, pass tol= to cover it.")

    def _note_result(
        self, label: str, measured: Allowance, magnitude: float, usual: float, eps: float
    ) -> None:
        if widest(measured) >= magnitude and widest(measured) > 1.2 * usual:
            self._warn(
                f"the noise of {label} is as large as its values (chaotic, unseeded, or "
                "zero but for rounding), so its check elsewhere is empty but for a size limit"
            )
        elif widest(measured) > max(math.sqrt(eps) * magnitude, 1.2 * usual):
            self._warn(
                f"{label} widened to tol={widest(measured) / magnitude:.2g}, which leaves "
                "under half of its digits. If it isn't that ill-conditioned, look for an unseeded "
                "generator, the order of a set, or a threading bug."
            )
        elif measured.cap is not None:
            self._note(f"{label} tightened to rtol={measured.rtol:g}, atol={measured.atol:g}")
        elif measured.atol > 1.2 * usual:
            self._note(f"{label} widened to tol={measured.atol / magnitude:.2g}")
