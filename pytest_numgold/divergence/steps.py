"""The digests of one run, step by step. They go to a file, so that memory stays flat."""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from pytest_numgold.compare.findings import Fault, Finding, Site
from pytest_numgold.divergence.precision import shapes_and_dtype
from pytest_numgold.values.encoding import raw_digest
from pytest_numgold.values.leaf import Leaf
from pytest_numgold.values.walk import flatten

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
