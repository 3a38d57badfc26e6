"""A few numbers of what each line of the project computes, to compare two environments by."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.compare.findings import Line
from pytest_numgold.divergence.libraries import Use, uses_of
from pytest_numgold.divergence.lines import Lines, Tracer, arrays_of, statements_of
from pytest_numgold.divergence.steps import leaves_of
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.encoding import digest
from pytest_numgold.values.leaf import Leaf

_MOST_PASSES, _MOST_NUMBERS = 20, 64
_BEYOND_ROUNDING = 1000  # in eps of an array's magnitude


class Sample(NamedTuple):
    digest: str
    eps: float
    numbers: list[complex]  # evenly spread, and then the mean size of all


class Samples(NamedTuple):
    """Of one run."""

    steps: dict[tuple[Line, int], list[Sample]]  # by a line and its pass, in their order
    uses: dict[Line, set[Use]]
    functions: dict[Line, str]


class Sampling:
    """A context manager, which can be sent to the process that makes the run."""

    def __enter__(self) -> Samples:
        self._context = _sampling()
        return self._context.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)


@contextmanager
def _sampling() -> Iterator[Samples]:
    lines = _SampledLines()
    with lines.traced():
        yield lines.samples


class _SampledLines(Lines):
    def __init__(self) -> None:
        super().__init__(lambda site, arrays: None)
        self.samples, self._passes = Samples({}, {}, {}), Counter[Line]()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        """What a solver hands to a callback is the work of the line that called the solver."""
        tracer, caller = super()._on_call(frame, event, argument), frame.f_back
        if tracer and caller and author_of(caller.f_code.co_filename) is Author.LIBRARY:
            while caller and author_of(caller.f_code.co_filename) is not Author.PROJECT:
                caller = caller.f_back
            if caller and (outer := statements_of(caller.f_code.co_filename).get(caller.f_lineno)):
                given = map(frame.f_locals.get, inspect.getargs(frame.f_code).args)
                self._add(caller, outer.line, [x for y in given for x in arrays_of(y, True)], 1)
        return tracer

    def _step(self, frame: FrameType, line: int, arrays: list[Any]) -> None:
        self._add(frame, line, arrays, -1)

    def _add(self, frame: FrameType, number: int, arrays: list[Any], kind: int) -> None:
        """Callbacks and results are counted apart, since a solver may take more steps."""
        line = Line(frame.f_code.co_filename, number)
        self._passes[counted := Line(line.file, kind * number)] += 1
        if self._passes[counted] > _MOST_PASSES:
            return
        if line not in self.samples.uses:
            self.samples.uses[line] = uses_of(frame, number)
            self.samples.functions[line] = frame.f_code.co_name
        leaves = (x for x in leaves_of(arrays) if x.array.dtype.kind not in "OmM" and x.array.size)
        self.samples.steps[line, kind * self._passes[counted]] = list(map(_sample, leaves))


@np.errstate(all="ignore")
def _sample(leaf: Leaf) -> Sample:
    numbers = np.nan_to_num(leaf.array.astype(complex).ravel(), nan=0, posinf=0, neginf=0)
    spread = numbers[:: -(-numbers.size // _MOST_NUMBERS)]
    limits = float_format(leaf.dtype)
    return Sample(
        digest(leaf), limits.eps if limits else 0, [*spread.tolist(), float(abs(numbers).mean())]
    )


def first_moved_lines(old: Samples, new: Samples) -> tuple[Line | None, Line | None]:
    """The first whose bits differ, and the first that differs beyond rounding."""
    first = None
    for (line, visit), samples in new.steps.items():
        others = old.steps.get((line, visit), samples)
        # An object may keep other arrays in another release.
        for a, b in zip(others, samples, strict=True) if len(others) == len(samples) else ():
            if a.digest != b.digest:
                first = first or line
                if _is_beyond_rounding(a, b):
                    return first, line
    return first, None


def _is_beyond_rounding(old: Sample, new: Sample) -> bool:
    if len(old.numbers) != len(new.numbers):
        return True
    allowed = _BEYOND_ROUNDING * max(old.eps, new.eps) * np.abs(old.numbers).max()
    return bool(np.abs(np.subtract(old.numbers, new.numbers)).max() > allowed)
