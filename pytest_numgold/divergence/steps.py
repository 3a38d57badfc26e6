"""Records a run step by step, and finds the first step at which two runs part.

Between runs that should have the same bits, a `Spool` keeps a digest of every step. Where rounding
is expected, as between two releases of a library or two batch sizes, a `Sample` also keeps a few
numbers, by which `FirstDifference` can look past it.
"""

import inspect
import math
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash

from pytest_numgold.compare.arrays import coarser
from pytest_numgold.compare.findings import Fault, Finding, Line, Site
from pytest_numgold.compare.rounding import looks_like_rounding
from pytest_numgold.divergence.libraries import libraries_called
from pytest_numgold.divergence.lines import Lines, Tracer, arrays_of, statements_of
from pytest_numgold.divergence.precision import shapes_and_dtype
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.runtime.working_tree import as_in_working_tree
from pytest_numgold.values.dtypes import is_number
from pytest_numgold.values.encoding import digest, raw_digest
from pytest_numgold.values.leaf import Leaf, Shape
from pytest_numgold.values.walk import flatten

# Samples stay in memory, so a line in a loop is sampled only in its first passes.
_MOST_PASSES = 20
# For the same reason, an array is summed up by this many runs of elements at most.
_MOST_RUNS = 128

T = TypeVar("T")

# Steps are paired by their place and its count, since one run may fill a cache that both use.
_FIRST_DIFFERENCE = """
    SELECT a.place, a.visit, a.inputs != b.inputs, a.form
    FROM main.steps a JOIN other.steps b USING (place, visit)
    WHERE a.is_operator = ? AND (a.inputs != b.inputs OR a.results != b.results)
    ORDER BY a.rowid LIMIT 1
"""


class Step(NamedTuple):
    """A step is an operator or a line that has run."""

    site: Site
    operator: str | None
    inputs: Sequence[Any]  # without those that it wrote to
    results: Sequence[Any]


def leaves_of(values: Sequence[Any]) -> list[Leaf]:
    """Return the arrays of all those values that can be read."""
    leaves: list[Leaf] = []
    for value in values:
        with suppress(Exception):  # such as a tracer of JAX, which holds no numbers
            leaves += flatten(value).values()
    return leaves


class Spool:
    """Writes the digests of each step to a file, so that memory stays flat."""

    def __init__(self, path: Path) -> None:
        # A GPU's backward pass has a thread of its own, which the caller waits for.
        self._file = sqlite3.connect(path, check_same_thread=False)
        self._file.execute(
            "CREATE TABLE steps (place, visit, is_operator, inputs, results, form, "
            "PRIMARY KEY (place, visit))"
        )
        self._visits: Counter[bytes] = Counter()

    def on_step(self, step: Step) -> None:
        # Two runs are compared by their sites, but each may run in another copy of the project.
        site = msgspec.to_builtins(step.site)
        for line in filter(None, (site["line"], site["caller"])):
            line["file"] = as_in_working_tree(line["file"])
        place = msgspec.json.encode((site, step.operator))
        self._visits[place] += 1
        form = shapes_and_dtype(step.inputs or step.results) if step.operator else ([], None)
        digests = (_digest(step.inputs), _digest(step.results))
        row = (place, self._visits[place], bool(step.operator), *digests, msgspec.json.encode(form))
        self._file.execute("INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?)", row)

    def close(self) -> None:
        self._file.commit()
        self._file.close()


def _digest(values: Sequence[Any]) -> bytes:
    return xxhash.xxh3_64_digest("".join(map(raw_digest, leaves_of(values))).encode())


def first_differences(first: Path, second: Path, condition: str) -> list[Finding]:
    """Return the line, and the operator, at which two spools first have other bits."""
    findings = []
    with closing(sqlite3.connect(first)) as file:
        file.execute("ATTACH ? AS other", (str(second),))
        rows: list[Any] = []
        for is_operator in (False, True):
            rows += file.execute(_FIRST_DIFFERENCE, (is_operator,))
    for place, visit, by_inputs, form in rows:
        site, operator = msgspec.json.decode(place, type=tuple[Site, str | None])
        found = Finding(fault=Fault.LINE, site=site, operator=operator, condition=condition)
        found.shapes, found.dtype = msgspec.json.decode(
            form, type=tuple[list[tuple[int, ...]], Any]
        )
        if visit > 1:
            found.condition += f", first in its pass {visit:,}"
        if operator:
            found.fault = Fault.INPUTS if by_inputs else Fault.RESULT
        findings.append(found)
    # An operator that is to blame says more than the line that it ends up in.
    return [x for x in findings if x.fault is Fault.RESULT] or findings


class Sample(NamedTuple):
    """A sample stands for an array: enough to tell other bits, and about how far they are off."""

    digest: str
    dtype: str
    shape: Shape
    numbers: bytes  # of float64, since another release of NumPy may be unable to unpickle an array

    @property
    def magnitude(self) -> float:
        return float(np.abs(np.frombuffer(self.numbers)).max(initial=0))

    @np.errstate(all="ignore")
    def error_from(self, other: "Sample") -> float:
        """Return a lower bound on the largest error between the two arrays."""
        if len(self.numbers) != len(other.numbers):
            return math.inf
        gaps = np.frombuffer(self.numbers) - np.frombuffer(other.numbers)
        return float(np.abs(gaps).max(initial=0))


@np.errstate(all="ignore")
def sample_of(leaf: Leaf) -> Sample:
    """Sum up an array by the least, the greatest and the mean of each run of its elements."""
    wide = leaf.array.astype(complex if "complex" in leaf.dtype else float).ravel()
    numbers = np.nan_to_num(wide.view(float), posinf=0, neginf=0)
    if numbers.size > _MOST_RUNS:
        length = math.ceil(numbers.size / _MOST_RUNS)
        starts = np.arange(0, numbers.size, length)
        least = np.minimum.reduceat(numbers, starts)
        greatest = np.maximum.reduceat(numbers, starts)
        means = np.add.reduceat(numbers / length, starts)
        numbers = np.concatenate([least, greatest, means])
    return Sample(digest(leaf), leaf.dtype, leaf.shape, numbers.tobytes())


class FirstDifference(Generic[T]):
    """Takes the arrays of two runs in their order, and keeps the first places where they differ."""

    def __init__(self) -> None:
        self.in_bits: T | None = None
        self.beyond_rounding: T | None = None

    def compare(self, old: Sample, new: Sample, place: T) -> None:
        if self.beyond_rounding is not None or old.digest == new.digest:
            return
        if self.in_bits is None:
            self.in_bits = place
        error = new.error_from(old)
        if not looks_like_rounding(error, old.magnitude, coarser(old.dtype, new.dtype)):
            self.beyond_rounding = place


class Visit(NamedTuple):
    """A visit is one pass through a line, or one call that a library makes back from it."""

    line: Line
    is_callback: bool  # These are counted apart, since a solver may take more steps.
    number: int


class Samples(NamedTuple):
    """Holds what each line of the project computed in one run, and what it called."""

    steps: dict[Visit, list[Sample]]  # in their order
    libraries: dict[Line, list[str]]  # the top-level modules that each line calls
    functions: dict[Line, str]
    modules: set[str]  # the top-level modules that were imported by the end


class Sampling:
    """Collects the `Samples` of a block. It can be sent to the process that makes the run."""

    def __enter__(self) -> Samples:
        self._context = _sampling()
        return self._context.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)


@contextmanager
def _sampling() -> Iterator[Samples]:
    lines = _SampledLines()
    with lines.traced():
        try:
            yield lines.samples
        finally:
            lines.samples.modules.update(name.partition(".")[0] for name in list(sys.modules))


class _SampledLines(Lines):
    """Samples the results of each line, and the arguments that libraries pass to callbacks."""

    def __init__(self) -> None:
        super().__init__(lambda site, arrays: None)
        self.samples = Samples({}, {}, {}, set())
        self._passes: Counter[tuple[Line, bool]] = Counter()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        tracer = super()._on_call(frame, event, argument)
        if tracer and frame.f_back and author_of(frame.f_back.f_code.co_filename) is Author.LIBRARY:
            self._add_callback(frame)
        return tracer

    def _add_callback(self, frame: FrameType) -> None:
        """Count what a solver hands to a callback as the work of the line that called it."""
        caller = frame.f_back
        while caller and author_of(caller.f_code.co_filename) is not Author.PROJECT:
            caller = caller.f_back
        if caller is None:
            return
        if statement := statements_of(caller.f_code.co_filename).get(caller.f_lineno):
            arrays: list[Any] = []
            for name in inspect.getargs(frame.f_code).args:
                arrays += arrays_of(frame.f_locals.get(name), floats=True)
            self._add(caller, statement.line, arrays, is_callback=True)

    def _step(self, frame: FrameType, line: int, arrays: list[Any]) -> None:
        self._add(frame, line, arrays, is_callback=False)

    def _add(self, frame: FrameType, number: int, arrays: list[Any], *, is_callback: bool) -> None:
        line = Line(frame.f_code.co_filename, number)
        self._passes[line, is_callback] += 1
        visit = Visit(line, is_callback, self._passes[line, is_callback])
        if visit.number > _MOST_PASSES:
            return
        if line not in self.samples.libraries:
            self.samples.libraries[line] = libraries_called(frame, number)
            self.samples.functions[line] = frame.f_code.co_name
        leaves = [x for x in leaves_of(arrays) if is_number(x.dtype) and x.array.size]
        self.samples.steps[visit] = [sample_of(leaf) for leaf in leaves]


def first_moved_lines(old: Samples, new: Samples) -> tuple[Line | None, Line | None]:
    """Return the first line whose bits differ, and the first that differs beyond rounding."""
    search: FirstDifference[Line] = FirstDifference()
    for visit, news in new.steps.items():
        olds = old.steps.get(visit, [])
        if len(olds) == len(news):  # An object may keep other arrays in another release.
            for was, now in zip(olds, news, strict=True):
                search.compare(was, now, visit.line)
    return search.in_bits, search.beyond_rounding
