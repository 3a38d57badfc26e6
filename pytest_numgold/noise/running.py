"""This measures a `Noise` from the errors of many runs, and keeps only their running sums."""

import math

import numpy as np

from pytest_numgold.noise.gaps import rms
from pytest_numgold.noise.measure import Errors, Method, Noise, Scale
from pytest_numgold.values.dtypes import Array

# A normal error's standard deviation is this many times its mean size. Sizes don't overflow as
# squares do, and one rare large error counts for less among them.
_DEVIATION = math.sqrt(math.pi / 2)
# A kernel works in tiles, so a systematic error may lie in only the last rows or in one head.
_PARTS = 4


class Trends:
    """These are the ways in which an error can follow the exact values.

    They are a factor on all of them or on one quarter, an offset, and a slope about their mean.
    """

    @np.errstate(all="ignore")
    def __init__(self, exact: Array) -> None:
        """The values are flat and finite."""
        self._signs = np.sign(exact)
        centred = exact - exact.mean() if exact.size else exact
        self._slopes = centred / (rms(np.abs(centred)) or 1)
        self._starts = np.unique(np.arange(_PARTS) * exact.size // _PARTS)

    def of(self, errors: Array) -> Array:
        """Return the weighted sum of some errors for each trend. The whole factor comes first."""
        return self._sums(errors * self._signs, errors, errors @ self._slopes)

    def by_chance(self, deviation: Array) -> Array:
        """Return the deviation of each sum, where the errors are independent."""
        largest = float(deviation.max(initial=0)) or 1
        squares = np.square(deviation / largest)
        return largest * np.sqrt(self._sums(squares, squares, squares @ np.square(self._slopes)))

    def at_most(self, sizes: Array) -> Array:
        """Return each sum where all errors have these sizes, and follow the trend."""
        return self._sums(sizes, sizes, sizes @ np.abs(self._slopes))

    def _sums(self, signed: Array, plain: Array, sloped: Array) -> Array:
        parts = np.add.reduceat(signed, self._starts) if signed.size else np.zeros(1)
        return np.array([parts.sum(), *parts, plain.sum(), sloped])


class RunningNoise:
    """This adds up the errors of one array against float64, in runs on slightly other inputs."""

    def __init__(self, exact: Array) -> None:
        self.trends = Trends(np.where(np.isfinite(exact), exact, 0))
        self._sizes = np.zeros(exact.size)
        self._has_erred = np.ones(exact.size, bool)
        self._means: list[float] = []
        self._trends: list[Array] = []

    @property
    def runs(self) -> int:
        return len(self._means)

    @np.errstate(all="ignore")
    def add(self, errors: Array) -> None:
        """Add one run's flat errors, which this overwrites."""
        if not math.isfinite(errors.sum()):
            errors[~np.isfinite(errors)] = 0
        self._trends.append(self.trends.of(errors))
        np.abs(errors, out=errors)
        self._sizes += errors
        self._has_erred &= errors != 0
        self._means.append(float(errors.mean()) if errors.size else 0.0)

    def noise(self, scale: Scale) -> Noise:
        """Return the noise so far, which takes at least two runs."""
        mean = float(np.mean(self._means))
        errors = Errors(
            deviation=self._sizes * (_DEVIATION / self.runs),
            has_erred=self._has_erred,
            runs=self.runs,
            variation=float(np.std(self._means)) / mean if np.ptp(self._means) else 0.0,
            bias=np.mean(self._trends, axis=0),
            scatter=np.std(self._trends, axis=0, ddof=1),
        )
        return Noise(method=Method.FLOAT64, scale=scale, rms=_DEVIATION * mean, errors=errors)
