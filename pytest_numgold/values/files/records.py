"""This module reads JSON and Parquet."""

import json
import math
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import Any

from pytest_numgold.values.converters.containers import numbered
from pytest_numgold.values.files.packages import library

_FLOAT64_DIGITS = 17  # enough to tell any two apart


def read_json(path: Path, stack: ExitStack) -> Any:
    return json.loads(path.read_bytes(), object_pairs_hook=_object, parse_float=_number)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    return members if len(members) == len(pairs) else numbered(pairs)


def _number(written: str) -> float | str:
    """Return a float, or the characters of a number that says more than a float64 can."""
    number = float(written)
    digits = len(written.lower().partition("e")[0].lstrip("-0.").replace(".", ""))
    if math.isinf(number) or (digits and not number):
        return written
    if digits <= _FLOAT64_DIGITS:
        return number
    # A float64 may have been printed with more digits than it needs, or with zeros after them.
    expansions = (Decimal(f"{number:.{digits - 1}e}"), Decimal(repr(number)))
    return number if Decimal(written) in expansions else written


def read_parquet(path: Path, stack: ExitStack) -> Any:
    parquet = library("pyarrow.parquet")
    file = stack.enter_context(parquet.ParquetFile(path, page_checksum_verification=True))
    table = file.read()
    # The schema's copy of the footer's metadata may lack what a writer added later.
    pairs = (table.schema.metadata or {}) | (file.metadata.metadata or {})
    pairs.pop(b"ARROW:schema", None)  # the table's types come from it
    return table.replace_schema_metadata(pairs)


def first_rows(path: Path) -> str:
    """Return the start of a Parquet file, by which the parts of a dataset are put in order."""
    with library("pyarrow.parquet").ParquetFile(path) as file:
        batch = next(file.iter_batches(batch_size=16), None)
        return repr((file.metadata.num_rows, batch and batch.to_pylist()))
