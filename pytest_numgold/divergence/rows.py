"""The first step at which a row computed alone parts from the same row in a batch."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pytest_numgold.compare.findings import Explanation, Fault, Finding, Site
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.compare.tolerance import default_tolerance
from pytest_numgold.divergence.instruments import Stepping
from pytest_numgold.divergence.precision import leaf_ulps, shapes_and_dtype
from pytest_numgold.divergence.search import COMPILED_NOTE, located
from pytest_numgold.divergence.steps import Step, leaves_of
from pytest_numgold.values.dtypes import Array, float_format
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.leaf import Leaf, Shape

# A site, its operator, and how often it has run.
Visit = tuple[Site, str | None, int]
Run = Callable[[], object]

_SAMPLED = 512


def explain_row(alone: Run, batch: Run, row: int, size: int) -> Explanation:
    operators = "torch" in sys.modules
    divergences, compiled = _Search(alone, batch, row, size, operators=operators).divergences()
    if compiled:
        divergences, _ = _Search(alone, batch, row, size, operators=False).divergences()
    return Explanation(
        [located(divergence) for divergence in divergences], [COMPILED_NOTE] * compiled
    )


class _Search:
    def __init__(self, alone: Run, batch: Run, row: int, size: int, *, operators: bool) -> None:
        self.alone, self.batch, self.operators = alone, batch, operators
        self.row, self.size = row, size
        self._digests: dict[Visit, list[tuple[Shape, str, Array]]] = {}
        self._is_beyond_rounding = False
        self._divergence: tuple[Visit, int, Leaf, Finding] | None = None

    def divergences(self) -> tuple[list[Finding], bool]:
        """At most one, and whether compiled code hid any operator."""
        compiled = self._watch(self.alone, self._remember)
        self._watch(self.batch, self._compare)
        if self._divergence:
            self._watch(self.alone, self._measure)
        return [self._divergence[3]] if self._divergence else [], compiled

    def _watch(self, run: Run, on_step: Callable[[Visit, Step], None]) -> bool:
        visits: Counter[tuple[Site, str | None]] = Counter()

        def count(step: Step) -> None:
            visits[step.site, step.operator] += 1
            on_step((step.site, step.operator, visits[step.site, step.operator]), step)

        return Stepping(count, operators=self.operators).run(run).compiled_code

    def _remember(self, visit: Visit, step: Step) -> None:
        leaves = _floats(step)
        self._digests[visit] = [(leaf.shape, digest(leaf), _sample(leaf)) for leaf in leaves]

    def _compare(self, visit: Visit, step: Step) -> None:
        """The first step that is off by more than rounding; or else the first with other bits."""
        if self._is_beyond_rounding or visit not in self._digests:
            return
        for number, (leaf, (shape, wanted, sample)) in enumerate(
            zip(_floats(step), self._digests[visit], strict=False)
        ):
            parts = list(self._parts(leaf, shape))
            if not parts or wanted in map(digest, parts):
                continue
            errors = [np.abs(_sample(part) - sample).max(initial=0) for part in parts]
            allowed = default_tolerance(leaf.dtype, Defaults()) * np.abs(sample).max(initial=0)
            self._is_beyond_rounding = min(errors) > allowed
            if self._is_beyond_rounding or not self._divergence:
                fault = Fault.BATCH if step.operator else Fault.LINE
                found = Finding(fault=fault, site=step.site, operator=step.operator)
                if step.operator:
                    found.shapes, found.dtype = shapes_and_dtype(step.inputs or step.results)
                found.condition = f"at batch sizes 1 and {self.size}"
                self._divergence = visit, number, parts[int(np.argmin(errors))].copy(), found
            if self._is_beyond_rounding:
                return

    def _parts(self, leaf: Leaf, shape: Shape) -> Iterator[Leaf]:
        """The row's share of an array. In a merged axis, the batch may vary fast or slow."""
        if len(shape) == len(leaf.shape) - 1:  # a batch of one was squeezed away
            axes = [x for x in range(len(leaf.shape)) if leaf.shape[x] == self.size]
            parts = (leaf.array.take(self.row, axis) for axis in axes)
            yield from (replace(leaf, array=x) for x in parts if shape and x.shape == shape)
        elif shape == leaf.shape:
            yield leaf
        for axis, length in enumerate(shape):
            if leaf.shape == (*shape[:axis], length * self.size, *shape[axis + 1 :]):
                start = self.row * length
                for part in (slice(start, start + length), slice(self.row, None, self.size)):
                    yield replace(leaf, array=leaf.array[(slice(None),) * axis + (part,)])

    def _measure(self, visit: Visit, step: Step) -> None:
        assert self._divergence is not None
        divergence, number, part, found = self._divergence
        if visit == divergence:
            for leaf in (x for x in _floats(step)[number : number + 1] if x.shape == part.shape):
                found.ulps = leaf_ulps(leaf, part)


@np.errstate(all="ignore")
def _sample(leaf: Leaf) -> Array:
    """The extremes of each run of elements, so that memory stays small."""
    flat = np.nan_to_num(leaf.array.astype(complex).real.ravel(), posinf=0, neginf=0)
    starts = np.arange(0, flat.size, flat.size // _SAMPLED + 1)
    return (
        np.concatenate([x.reduceat(flat, starts) for x in (np.maximum, np.minimum)])
        if flat.size
        else flat
    )


def _floats(step: Step) -> list[Leaf]:
    return [leaf for leaf in leaves_of(step.results) if float_format(leaf.dtype)]
