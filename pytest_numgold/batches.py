"""`assert_batch_invariant`: a row's result must not depend on the rows beside it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_numgold.compare.nests import Comparison
from pytest_numgold.explain.rows import explain_row
from pytest_numgold.golden.explaining import fail_explained
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.values.dtypes import is_number
from pytest_numgold.values.leaf import Leaves, has_trace, snapshot
from pytest_numgold.values.libraries import is_tensor
from pytest_numgold.values.walk import flatten

__tracebackhide__ = True


def assert_batch_invariant(fn: Callable[..., object], *inputs: Any) -> None:
    """Check that each row of `fn(*inputs)` has the same bits when it is computed alone.

    Arrays and lists among the inputs, also inside dicts and tuples, are split along their first
    axis. A failure names the first operator, or line, at which the two part.
    """
    sizes = set(_lengths(inputs))
    if len(sizes) != 1 or (size := min(sizes)) < 2:
        raise ValueError(
            "the inputs must have one batch size of at least 2 along their first axis, but have "
            f"{sorted(sizes) or 'none'}. Bind other arrays to the function, as with a lambda."
        )

    def run(rows: slice) -> object:
        return fn(*_rows(inputs, rows))

    result = run(slice(None))
    if result is None:
        raise TypeError("the function returned None: return the result of each row")
    batch = snapshot(flatten(result))
    for row in range(size):
        run_alone = partial(run, slice(row, row + 1))
        alone = flatten(run_alone())
        if failures := Comparison().run_live(alone, _row_of(batch, alone, row, size), bitwise=True):
            fail_explained(
                partial(explain_row, run_alone, partial(run, slice(None)), row, size),
                f"the result depends on the batch: row {row} alone differs from "
                f"row {row} of {size}",
                *difference_lines("result", failures, "in the batch", traced=has_trace(alone)),
            )


def _is_batched(value: Any) -> bool:
    return isinstance(value, list) or bool(getattr(value, "shape", ()))


def _lengths(value: Any) -> Iterator[int]:
    if _is_batched(value):
        yield len(value) if isinstance(value, list) else value.shape[0]
    elif isinstance(value, Mapping | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _lengths(item)


def _rows(value: Any, rows: slice) -> Any:
    """Copies, since the function may write to its inputs."""
    if _is_batched(value):
        return value[rows].clone() if is_tensor(value) else value[rows].copy()
    if isinstance(value, Mapping):
        return {name: _rows(item, rows) for name, item in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(_rows(item, rows) for item in value)
    return value


def _row_of(batch: Leaves, alone: Leaves, row: int, size: int) -> Leaves:
    """A list of arrays has an item for each row, and any other array has rows of its own."""
    rows, is_checked = {}, False
    for path, leaf in alone.items():
        whole = batch.get(path, leaf)
        head, bracket, tail = path.partition("[0]")
        if whole.shape and leaf.shape and whole.shape[0] == size * leaf.shape[0]:
            length = leaf.shape[0]
            rows[path] = replace(whole, array=whole.array[row * length : (row + 1) * length])
        elif bracket and f"{head}[1]{tail}" not in alone and f"{head}[{size - 1}]{tail}" in batch:
            rows[path] = batch[f"{head}[{row}]{tail}"]
        elif path in batch and (leaf.exact or not is_number(leaf.dtype)):
            rows[path] = whole
            continue
        else:
            raise ValueError(
                f"result{path} has no rows for each input: its shape is {whole.shape} in the batch "
                f"and {leaf.shape} alone. Return only results whose first axis is the batch."
            )
        is_checked = True
    if not is_checked:
        raise ValueError("the result holds nothing for each row, so nothing would be checked")
    return rows
