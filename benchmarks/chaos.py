"""False alarms and caught shifts for a calibrated statistic of a chaotic run.

Runs of the Lorenz system that differ in the last bits of their start stand both for the samples of
a calibration and for other machines. That allows far more of each than real probes would.
"""

import numpy as np

from pytest_numgold.noise import chaos
from pytest_numgold.noise.measure import Scale, measure
from pytest_numgold.noise.probes import Probe
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Leaf

RUNS, STEPS, CALIBRATIONS = 8000, 20_000, 400
PROBES = 4  # a calibration also has the recording's own run, and the usual probes

generator = np.random.default_rng(0)
x, y, z = 1 + generator.integers(-2000, 2000, (3, RUNS)) * 2.0**-52
means = np.zeros(RUNS)
for _ in range(STEPS):
    x, y, z = x + 0.1 * (y - x), y + 0.01 * (x * (28 - z) - y), z + 0.01 * (x * y - 8 / 3 * z)
    means += z / STEPS

alarms, caught = [], []
for _ in range(CALIBRATIONS):
    drawn = generator.choice(means, chaos.SAMPLES + PROBES, replace=False)
    first, down, up, *samples = (Leaf(np.array([mean]), "float64") for mean in drawn)
    probed = {Probe.DOWN: [down], Probe.UP: [up], Probe.SAMPLE: samples}
    noise = measure(first, probed, Scale.of(float_format("float64"), drawn[0]), by_element=True)
    allowed = chaos.sampled(noise, 0).atol
    alarms.append(abs(means - drawn[0]) > allowed)
    caught.append(abs(means + 10 * means.std() - drawn[0]) > allowed)
print(f"false alarms: 1 in {1 / np.mean(alarms):,.0f}")
print(f"shifts of ten standard errors that fail: {np.mean(caught):.1%}")
