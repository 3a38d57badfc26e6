"""A domain says what all the tests' calls of one function have in common.

An input within it is near. A right rewrite may rely on any of that, such as a sorted grid or a
symmetric matrix, so an input outside it is far.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import islice, permutations

import numpy as np

from pytest_numgold.inputs.slots import Changes, Slots, role_of
from pytest_numgold.values.dtypes import Array

ORDERS = frozenset({"ascending", "descending"})
_CLOSE = 1e-5  # which a sum or a norm in float32 is to 1
_SPARSE = 0.25  # a triangular matrix has at least this share of zeros
_MOST_COMPARED = 12  # slots of one call, since each pair of them is
_LARGEST_MATRIX = 200  # whose eigenvalues take a few milliseconds


class Domain:
    """This holds the range and the traits of each argument, and which lie below which."""

    def __init__(
        self,
        samples: Sequence[Slots],
        ranges: Mapping[str, tuple[float, float]],
        rewired: Collection[str] = (),
    ) -> None:
        """`ranges` are those of scalars in all calls, and not only in the samples.

        The `rewired` attributes are read by only one version, which may derive them from others.
        """
        self._rewired = rewired
        self._ranges = dict(ranges)
        self._traits: dict[str, set[str]] = {}
        broken: set[tuple[str, str]] = set()
        self._ordered: set[tuple[str, str]] = set()
        for slots in samples:
            for path, slot in slots.items():
                self._add(role_of(path), slot.numbers)
            for pair in permutations(islice(slots, _MOST_COMPARED), 2):
                first, second = (slots[path].numbers for path in pair)
                if first.shape == second.shape:
                    (broken if (first > second).any() else self._ordered).add(pair)
        self._ordered -= broken

    def _add(self, role: str, numbers: Array) -> None:
        finite = numbers[np.isfinite(numbers)]
        if finite.size:
            low, high = self._ranges.get(role, (math.inf, -math.inf))
            self._ranges[role] = min(low, float(finite.min())), max(high, float(finite.max()))
        traits = traits_of(numbers)
        self._traits[role] = self._traits.get(role, traits) & traits

    def range_of(self, path: str) -> tuple[float, float]:
        return self._ranges.get(role_of(path), (0, 0))

    def departures(self, slots: Slots, changes: Changes) -> set[str]:
        """Return the ways in which a variation of a sample leaves the domain."""
        found = set()
        for path, (numbers, _) in changes.items():
            slot = slots[path]
            low, high = self.range_of(path)
            traits = self._traits[role_of(path)]
            if (numbers < low).any() or (numbers > high).any():
                found.add("range")
            if not slot.siblings.isdisjoint(self._rewired):
                found.add("attributes")
            if np.isnan(numbers).any():
                # It stands for a missing measurement, which no array with another trait holds.
                found |= traits - ORDERS
            else:
                found |= traits - traits_of(numbers)
            is_whole = numbers.shape == slot.numbers.shape
            if "sparse" in traits and is_whole and numbers[slot.numbers == 0].any():
                found.add("sparse")
        for pair in self._ordered:
            if not changes.keys().isdisjoint(pair) and slots.keys() >= set(pair):
                first, second = (changes.get(path, slots[path]).numbers for path in pair)
                if first.shape == second.shape and (first > second).any():
                    found.add("order of arguments")
        return found


@np.errstate(all="ignore")
def traits_of(numbers: Array) -> set[str]:
    """Return the properties of an array that code may rely on."""
    if numbers.size < 2:
        return set()
    traits: dict[str, object] = {
        "binary": np.isin(numbers, (0, 1)).all() or np.isin(numbers, (-1, 1)).all(),
    }
    if numbers.dtype.kind == "i":
        traits["distinct"] = len(np.unique(numbers)) == numbers.size
    if numbers.ndim == 1:
        steps = np.diff(numbers)
        traits |= {"ascending": (steps >= 0).all(), "descending": (steps <= 0).all()}
    else:
        traits["sparse"] = np.mean(numbers == 0) >= _SPARSE
    for axis in dict.fromkeys((None, 0, -1, *((1,) if numbers.ndim > 2 else ()))):
        traits[f"unit sum along {axis}"] = _is_close(numbers.sum(axis), 1)
        traits[f"unit norm along {axis}"] = _is_close(np.square(numbers, dtype=float).sum(axis), 1)
    if numbers.ndim > 1 and 1 < numbers.shape[-1] == numbers.shape[-2] <= _LARGEST_MATRIX:
        traits |= _matrix_traits(numbers.astype(float))
    return {name for name, holds in traits.items() if holds}


def _matrix_traits(matrices: Array) -> dict[str, bool]:
    transposed = matrices.swapaxes(-1, -2)
    size = np.abs(matrices).max()
    is_symmetric = _is_close((matrices - transposed) / size, 0)
    return {
        "symmetric": is_symmetric,
        "antisymmetric": _is_close((matrices + transposed) / size, 0),
        "definite": is_symmetric and np.linalg.eigvalsh(matrices).min() > 0,
        "orthogonal": _is_close(matrices @ transposed, np.eye(matrices.shape[-1])),
        "homogeneous": _is_close(matrices[..., -1, :], np.eye(matrices.shape[-1])[-1]),
    }


def _is_close(numbers: Array, target: Array | float) -> bool:
    return bool((np.abs(numbers - target) < _CLOSE).all())
