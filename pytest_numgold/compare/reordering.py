"""Pairs the slices, or the labels, of an array with those of its reference."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from pytest_numgold.values.dtypes import Array, float_format, is_number, largest_value
from pytest_numgold.values.leaf import Leaf

_UNPAIRED = -1
# The closest pairs are made first, so that a near tie doesn't show as an error.
_SHARES_OF_ALLOWANCE = (0.0, 1 / 256, 1 / 16)
# These limit the searches that only sharpen the report: in slices, and in numbers of all their
# pairs.
_MOST_SEARCHED = 2000
_MOST_COMPARED = 1 << 26
# A few columns rule out most rows, so the others are compared only for the rest.
_FIRST_COLUMNS = 8


def reordered(actual: Leaf, reference: Leaf, axis: int | None, allowance: float) -> Array:
    """Reorder an array so that each element is within `allowance`, if any order does that."""
    slices, targets = (
        leaf.array.reshape(-1) if axis is None else np.moveaxis(leaf.array, axis, 0)
        for leaf in (actual, reference)
    )
    order = common_order([(Leaf(slices, actual.dtype), Leaf(targets, reference.dtype), allowance)])
    ordered = slices[order]
    return ordered.reshape(actual.shape) if axis is None else np.moveaxis(ordered, 0, axis)


def common_order(columns: Sequence[tuple[Leaf, Leaf, float]]) -> Array:
    """Return one order of the first axis for several arrays, each with its own allowance."""
    unit = max(allowance for _, _, allowance in columns)
    rows = []
    targets = []
    for actual, reference, allowance in columns:
        dtypes = (actual.dtype, reference.dtype)
        arrays = (actual.array, reference.array)
        is_inexact = any(map(float_format, dtypes)) and not unit
        if is_inexact or (allowance and is_number(dtypes[0])):
            pair = _as_numbers(*arrays, dtypes, allowance)
            scale = unit / allowance if unit else 1
        else:
            pair = _as_codes(*arrays)
            scale = min(4 * unit, 1e300) or 1
        # The scale turns each array's own allowance into the common one.
        rows.append(pair[0] * scale)
        targets.append(pair[1] * scale)
    return _Pairing(np.hstack(rows), np.hstack(targets)).partners(unit)


def _as_codes(slices: Array, targets: Array) -> tuple[Array, Array]:
    """Return small numbers that are equal exactly where the elements are."""
    if slices.dtype.kind == "O":
        slices, targets = (np.vectorize(ascii, [object])(x) for x in (slices, targets))
    elif slices.dtype != targets.dtype:
        slices = slices.astype(object)
        targets = targets.astype(object)
    both = np.concatenate([slices, targets])
    codes = np.unique(both, return_inverse=True)[1].reshape(len(both), -1).astype(np.float64)
    return codes[: len(slices)], codes[len(slices) :]


def _as_numbers(
    slices: Array, targets: Array, dtypes: tuple[str, str], allowance: float
) -> tuple[Array, Array]:
    """Return finite rows. A NaN, an infinity or a mask becomes 0, and a code in a new column."""
    is_complex = any("complex" in dtype for dtype in dtypes)
    both = np.concatenate([x.astype(complex if is_complex else float) for x in (slices, targets)])
    both = both.reshape(len(both), -1)
    special = ~(np.abs(both) < min(map(largest_value, dtypes)))
    columns = special.any(axis=0)
    if columns.any():
        codes = np.where(np.isnan(both), 2, np.sign(both.real)) * special
        spacing = min(2 * allowance, 1e300) or 1.0
        both = np.hstack([np.where(special, 0, both), codes[:, columns] * spacing])
    return both[: len(slices)], both[len(slices) :]


class _Pairing:
    """Matches rows to targets by augmenting paths.

    Sorting alone fails where noise swaps two rows that nearly tie in their leading column.
    """

    def __init__(self, rows: Array, targets: Array) -> None:
        self.rows = rows
        self.targets = targets
        self.row_of = np.full(len(targets), _UNPAIRED)
        self.target_of = np.full(len(rows), _UNPAIRED)
        # Rows within a distance have shadows within it too, so sorted shadows narrow the search.
        weights = np.random.default_rng(0).uniform(0.5, 1, rows.shape[1])
        weights /= weights.sum()
        row_shadows, self.target_shadows = (
            ((x.real + x.imag) * (weights / 2) if x.dtype.kind == "c" else x * weights).sum(axis=1)
            for x in (rows, targets)
        )
        self.sorted_rows = np.argsort(row_shadows, kind="stable")
        self.sorted_targets = np.argsort(self.target_shadows, kind="stable")
        self.sorted_shadows = row_shadows[self.sorted_rows]
        self.rounding = 64 * np.finfo(float).eps * np.abs(targets).max(axis=1)

    def partners(self, allowance: float) -> Array:
        """Return the row for each target."""
        if self.rows.shape[1] == 1 and self.rows.dtype.kind != "c":
            self._pair(*self._unpaired())  # on a line, no order beats the sorted one
            return self.row_of
        for distance in sorted({allowance * share for share in (*_SHARES_OF_ALLOWANCE, 1)}):
            rows, targets = self._unpaired()
            near = np.abs(self.rows[rows] - self.targets[targets]).max(axis=1) <= distance
            self._pair(rows[near], targets[near])
            if distance == allowance or np.count_nonzero(~near) <= _MOST_SEARCHED:
                self._augment(targets[~near], distance)
        self._pair_the_rest()
        return self.row_of

    def _unpaired(self) -> tuple[Array, Array]:
        rows = self.sorted_rows
        targets = self.sorted_targets
        return rows[self.target_of[rows] == _UNPAIRED], targets[self.row_of[targets] == _UNPAIRED]

    def _pair(self, rows: Array | int, targets: Array | int) -> None:
        self.row_of[targets] = rows
        self.target_of[rows] = targets

    def _augment(self, targets: Array, distance: float) -> None:
        """Find a row within `distance` for as many of these targets as possible."""
        # A row that a failed search has seen can't help a later one.
        seen = np.zeros(len(self.rows), bool)
        failures = 0
        for target in targets.tolist():
            if not self._find_row(target, distance, seen):
                failures += 1
            if failures > _MOST_SEARCHED:
                return

    def _find_row(self, start: int, distance: float, seen: Array) -> bool:
        """Give `start` a row, by moving other targets on to other rows if it must."""
        steps: list[tuple[int, Array]] = []
        waiting = deque([start])
        while waiting:
            target = waiting.popleft()
            rows = self._near(target, distance, seen)
            free = rows[self.target_of[rows] == _UNPAIRED]
            if free.size:
                self._pass_along(int(free[0]), target, steps)
                for _, earlier in steps:
                    seen[earlier] = False
                return True
            if rows.size:
                seen[rows] = True
                steps.append((target, rows))
                waiting.extend(self.target_of[rows].tolist())
        return False

    def _pass_along(self, row: int, target: int, steps: list[tuple[int, Array]]) -> None:
        """Give `row` to `target`, and its old row to the target whose search had reached it."""
        released = int(self.row_of[target])
        self._pair(row, target)
        for seeker, rows in reversed(steps):
            if released in rows:
                row = released
                released = int(self.row_of[seeker])
                self._pair(row, seeker)

    def _near(self, target: int, distance: float, seen: Array) -> Array:
        """Return the rows within `distance` of a target that the search hasn't seen."""
        shadow = self.target_shadows[target]
        reach = distance * 1.001 + self.rounding[target]
        low = self.sorted_shadows.searchsorted(shadow - reach, "left")
        rows = self.sorted_rows[low : self.sorted_shadows.searchsorted(shadow + reach, "right")]
        rows = rows[~seen[rows]]
        for columns in (slice(_FIRST_COLUMNS), slice(_FIRST_COLUMNS, None)):
            gaps = np.abs(self.rows[rows, columns] - self.targets[target, columns])
            rows = rows[(gaps <= distance).all(axis=1)]
        return rows

    def _pair_the_rest(self) -> None:
        """Pair what is left by nearness, which shows best by how much the comparison fails."""
        rows, targets = self._unpaired()
        if 0 < len(rows) <= _MOST_SEARCHED and len(rows) * self.rows[rows].size <= _MOST_COMPARED:
            candidates = self.rows[rows]
            gaps = np.array([np.abs(candidates - x).max(axis=1) for x in self.targets[targets]])
            free = np.arange(len(rows))
            for target in np.argsort(gaps.min(axis=1), kind="stable"):
                nearest = gaps[target, free].argmin()
                self._pair(rows[free[nearest]], targets[target])
                free = np.delete(free, nearest)
        else:
            self._pair(rows, targets)


def renumbered(actual: Array, reference: Array) -> Array:
    """Give each label the number of the reference's label that it overlaps most, one to one.

    Negative labels mark noise and outliers, which are no cluster, so they keep their numbers.
    """
    labels, codes = np.unique(actual.ravel(), return_inverse=True)
    targets, target_codes = np.unique(reference.ravel(), return_inverse=True)
    pairs, overlaps = np.unique(codes * len(targets) + target_codes, return_counts=True)
    ours = labels.tolist()
    theirs = targets.tolist()
    largest = np.iinfo(actual.dtype).max
    numbers = {label: label for label in ours if label < 0}
    taken = set()
    for pair in pairs[np.argsort(-overlaps, kind="stable")].tolist():
        label = ours[pair // len(theirs)]
        target = theirs[pair % len(theirs)]
        if label not in numbers and target not in taken and 0 <= target <= largest:
            numbers[label] = target
            taken.add(target)
    spare = (number for number in range(len(ours)) if number not in taken)
    new = [numbers[label] if label in numbers else next(spare) for label in ours]
    result: Array = np.array(new, actual.dtype)[codes].reshape(actual.shape)
    return result
