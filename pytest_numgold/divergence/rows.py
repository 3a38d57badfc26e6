"""Finds the first step at which a row computed alone parts from the same row in a batch."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pytest_numgold.compare.findings import Explanation, Fault, Finding, Site
from pytest_numgold.divergence.instruments import Stepping
from pytest_numgold.divergence.precision import leaf_ulps, shapes_and_dtype
from pytest_numgold.divergence.search import COMPILED_NOTE, located
from pytest_numgold.divergence.steps import FirstDifference, Sample, Step, leaves_of, sample_of
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.leaf import Leaf, Shape

# A visit is a site, its operator, and how often that has run.
Visit = tuple[Site, str | None, int]
Run = Callable[[], object]


def explain_row(alone: Run, batch: Run, row: int, size: int) -> Explanation:
    """Find where the `row` of a batch of `size` first gets other bits than it does alone."""
    search = _RowSearch(row, size, operators="torch" in sys.modules)
    finding = search.run(alone, batch)
    explanation = Explanation()
    if search.saw_compiled_code:
        finding = _RowSearch(row, size, operators=False).run(alone, batch)
        explanation.notes.append(COMPILED_NOTE)
    if finding:
        explanation.findings.append(located(finding))
    return explanation


class _Divergence(NamedTuple):
    """Says which result of which step differs, and holds the row's part of it in the batch."""

    visit: Visit
    result: int
    part: Leaf
    finding: Finding


class _RowSearch:
    """Samples the row alone, compares the batch with that, and measures the step that differs."""

    def __init__(self, row: int, size: int, *, operators: bool) -> None:
        self.row = row
        self.size = size
        self.operators = operators
        self.saw_compiled_code = False
        self._alone: dict[Visit, list[Sample]] = {}
        self._search: FirstDifference[_Divergence] = FirstDifference()

    def run(self, alone: Run, batch: Run) -> Finding | None:
        self.saw_compiled_code = self._watch(alone, self._remember)
        self._watch(batch, self._compare)
        divergence = self._search.beyond_rounding or self._search.in_bits
        if divergence is None:
            return None
        self._watch(alone, lambda visit, step: _measure(divergence, visit, step))
        return divergence.finding

    def _watch(self, run: Run, on_step: Callable[[Visit, Step], None]) -> bool:
        """Make one run, and tell whether compiled code hid any operator."""
        visits: Counter[tuple[Site, str | None]] = Counter()

        def count(step: Step) -> None:
            visits[step.site, step.operator] += 1
            on_step((step.site, step.operator, visits[step.site, step.operator]), step)

        return Stepping(count, operators=self.operators).run(run).compiled_code

    def _remember(self, visit: Visit, step: Step) -> None:
        self._alone[visit] = [sample_of(leaf) for leaf in _floats(step)]

    def _compare(self, visit: Visit, step: Step) -> None:
        if self._search.beyond_rounding or visit not in self._alone:
            return
        results = zip(_floats(step), self._alone[visit], strict=False)
        for number, (leaf, alone) in enumerate(results):
            parts = [(sample_of(part), part) for part in self._parts(leaf, alone.shape)]
            if not parts or any(sample.digest == alone.digest for sample, _ in parts):
                continue
            sample, part = min(parts, key=lambda pair: pair[0].error_from(alone))
            divergence = _Divergence(visit, number, part.copy(), self._finding(step))
            self._search.compare(alone, sample, divergence)

    def _finding(self, step: Step) -> Finding:
        found = Finding(fault=Fault.LINE, site=step.site, operator=step.operator)
        found.condition = f"at batch sizes 1 and {self.size}"
        if step.operator:
            found.fault = Fault.BATCH
            found.shapes, found.dtype = shapes_and_dtype(step.inputs or step.results)
        return found

    def _parts(self, leaf: Leaf, shape: Shape) -> Iterator[Leaf]:
        """Yield each part of a batch's array that may be the row's, which alone has `shape`."""
        if shape == leaf.shape:
            yield leaf
        elif shape and len(shape) == len(leaf.shape) - 1:  # A batch of one was squeezed away.
            for axis, length in enumerate(leaf.shape):
                if length == self.size and shape == (*leaf.shape[:axis], *leaf.shape[axis + 1 :]):
                    yield replace(leaf, data=leaf.array.take(self.row, axis))
        for axis, length in enumerate(shape):
            if leaf.shape == (*shape[:axis], length * self.size, *shape[axis + 1 :]):
                # In a merged axis, the batch may vary slowly or fast.
                start = self.row * length
                for part in (slice(start, start + length), slice(self.row, None, self.size)):
                    yield replace(leaf, data=leaf.array[(slice(None),) * axis + (part,)])


def _measure(divergence: _Divergence, visit: Visit, step: Step) -> None:
    """Count the ulps of a divergence, once the run of the row alone has reached its step."""
    if visit != divergence.visit:
        return
    results = _floats(step)
    if divergence.result < len(results):
        alone = results[divergence.result]
        if alone.shape == divergence.part.shape:
            divergence.finding.ulps = leaf_ulps(alone, divergence.part)


def _floats(step: Step) -> list[Leaf]:
    return [leaf for leaf in leaves_of(step.results) if float_format(leaf.dtype)]
