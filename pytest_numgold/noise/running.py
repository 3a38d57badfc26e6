"""This measures a `Noise` from the errors of many runs, and keeps only their running sums."""

import math
from itertools import pairwise

import numpy as np

from pytest_numgold.noise.backends import Numbers, largest, library_of, mean, rms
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
    def __init__(self, exact: Numbers) -> None:
        """The values are flat and finite."""
        self._signs = library_of(exact).sign(exact)
        centred = exact - mean(exact)
        self._slopes = centred / (rms(abs(centred)) or 1)
        cuts = sorted({part * len(exact) // _PARTS for part in range(_PARTS + 1)})
        self._parts = [slice(*ends) for ends in pairwise(cuts)] or [slice(0)]

    def of(self, errors: Numbers) -> Array:
        """Return the weighted sum of some errors for each trend. The whole factor comes first."""
        return self._sums(errors * self._signs, errors, errors @ self._slopes)

    def by_chance(self, deviation: Numbers) -> Array:
        """Return the deviation of each sum, where the errors are independent."""
        top = largest(deviation) or 1
        squares = (deviation / top) ** 2
        return top * np.sqrt(self._sums(squares, squares, squares @ self._slopes**2))

    def at_most(self, sizes: Numbers) -> Array:
        """Return each sum where all errors have these sizes, and follow the trend."""
        return self._sums(sizes, sizes, sizes @ abs(self._slopes))

    def _sums(self, signed: Numbers, plain: Numbers, sloped: Numbers) -> Array:
        parts = [float(signed[part].sum()) for part in self._parts]
        return np.array([sum(parts), *parts, float(plain.sum()), float(sloped)])


class RunningNoise:
    """This adds up the errors of one array against float64, in runs on slightly other inputs."""

    def __init__(self, exact: Numbers) -> None:
        self._xp = xp = library_of(exact)
        self.trends = Trends(xp.where(xp.isfinite(exact), exact, 0))
        self._sizes = xp.zeros_like(exact)
        self._has_erred = self._sizes == 0
        self._means: list[float] = []
        self._trends: list[Array] = []

    @property
    def runs(self) -> int:
        return len(self._means)

    @np.errstate(all="ignore")
    def add(self, errors: Numbers) -> None:
        """Add one run's flat errors, which this overwrites."""
        if not math.isfinite(errors.sum()):
            errors[~self._xp.isfinite(errors)] = 0
        self._trends.append(self.trends.of(errors))
        self._xp.abs(errors, out=errors)
        self._sizes += errors
        self._has_erred &= errors != 0
        self._means.append(mean(errors))

    def noise(self, scale: Scale) -> Noise:
        """Return the noise so far, which takes at least two runs."""
        usual = float(np.mean(self._means))
        errors = Errors(
            deviation=self._sizes * (_DEVIATION / self.runs),
            has_erred=self._has_erred,
            runs=self.runs,
            variation=float(np.std(self._means)) / usual if np.ptp(self._means) else 0.0,
            bias=np.mean(self._trends, axis=0),
            scatter=np.std(self._trends, axis=0, ddof=1),
        )
        return Noise(method=Method.FLOAT64, scale=scale, rms=_DEVIATION * usual, errors=errors)
