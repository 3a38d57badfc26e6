"""The digests of one run, step by step. They go to a file, so that memory stays flat."""

import inspect
import sqlite3
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from pytest_numgold.compare.findings import Fault, Finding, Line, Site
from pytest_numgold.divergence.libraries import libraries_called
from pytest_numgold.divergence.lines import Lines, Tracer, arrays_of, statements_of
from pytest_numgold.divergence.precision import shapes_and_dtype
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.values.dtypes import float_format
from pytest_numgold.values.encoding import digest, raw_digest
from pytest_numgold.values.leaf import Leaf
from pytest_numgold.values.walk import flatten

_MOST_PASSES, _MOST_NUMBERS = 20, 64
_BEYOND_ROUNDING = 1000  # in eps of an array's magnitude

# Steps are paired by their place and its count, since one run may fill a cache that both use.
_FIRST_DIFFERENCE = """
    SELECT a.place, a.visit, a.inputs != b.inputs, a.form
    FROM main.steps a JOIN other.steps b USING (place, visit)
    WHERE a.is_operator = ? AND (a.inputs != b.inputs OR a.results != b.results)
    ORDER BY a.rowid LIMIT 1
"""


class Step(NamedTuple):
    """An operator or a line that has run."""

    site: Site
    operator: str | None
    inputs: Sequence[Any]  # without those that it wrote to
    results: Sequence[Any]


def leaves_of(values: Sequence[Any]) -> list[Leaf]:
    leaves: list[Leaf] = []
    for value in values:
        with suppress(Exception):  # such as a tracer of JAX, which holds no numbers
            leaves += flatten(value).values()
    return leaves


class Spool:
    def __init__(self, path: Path) -> None:
        # A GPU's backward pass has a thread of its own, which the caller waits for.
        self._file = sqlite3.connect(path, check_same_thread=False)
        self._file.execute(
            "CREATE TABLE steps (place, visit, is_operator, inputs, results, form, "
            "PRIMARY KEY (place, visit))"
        )
        self._visits: Counter[bytes] = Counter()

    def on_step(self, step: Step) -> None:
        place = msgspec.json.encode((step.site, step.operator))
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
    """The line, and the operator, at which two runs part."""
    findings = []
    with closing(sqlite3.connect(first)) as file:
        file.execute("ATTACH ? AS other", (str(second),))
        rows = [row for kind in (False, True) for row in file.execute(_FIRST_DIFFERENCE, (kind,))]
    for place, visit, by_inputs, form in rows:
        site, operator = msgspec.json.decode(place, type=tuple[Site, str | None])
        found = Finding(fault=Fault.LINE, site=site, operator=operator, condition=condition)
        found.shapes, found.dtype = msgspec.json.decode(
            form, type=tuple[list[tuple[int, ...]], Any]
        )
        found.condition += f", first in its pass {visit:,}" if visit > 1 else ""
        if operator:
            found.fault = Fault.INPUTS if by_inputs else Fault.RESULT
        findings.append(found)
    # An operator that is to blame says more than the line that it ends up in.
    return [x for x in findings if x.fault is Fault.RESULT] or findings


class Sample(NamedTuple):
    digest: str
    eps: float
    numbers: list[complex]  # evenly spread, and then the mean size of all


class Samples(NamedTuple):
    """Of one run."""

    steps: dict[tuple[Line, int], list[Sample]]  # by a line and its pass, in their order
    libraries: dict[Line, list[str]]  # the top-level modules that each line calls
    functions: dict[Line, str]
    modules: set[str]  # the top-level modules that were imported by the end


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
        try:
            yield lines.samples
        finally:
            lines.samples.modules.update(name.partition(".")[0] for name in list(sys.modules))


class _SampledLines(Lines):
    def __init__(self) -> None:
        super().__init__(lambda site, arrays: None)
        self.samples, self._passes = Samples({}, {}, {}, set()), Counter[Line]()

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
        if line not in self.samples.libraries:
            self.samples.libraries[line] = libraries_called(frame, number)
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
