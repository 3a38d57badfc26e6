"""These assertions compare live values. They need no golden, and work outside pytest too."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from pytest_numgold.check import current
from pytest_numgold.check.capture import Capture, stage
from pytest_numgold.check.context import Role
from pytest_numgold.check.current import current_defaults
from pytest_numgold.compare.differences import NEW, RENAMED, UNPAIRED, Difference
from pytest_numgold.compare.findings import Explanation
from pytest_numgold.compare.options import (
    AbsoluteTolerance,
    Compare,
    Ignore,
    Options,
    Tolerance,
    make_options,
    rules_for,
)
from pytest_numgold.compare.pairing import as_paired
from pytest_numgold.compare.rule import Rules, make_rule
from pytest_numgold.compare.values import Comparison
from pytest_numgold.divergence.instruments import Instrument, InstrumentResult
from pytest_numgold.divergence.rows import explain_row
from pytest_numgold.divergence.search import explain
from pytest_numgold.environment.fields import Environment
from pytest_numgold.environment.reading import read_environment
from pytest_numgold.errors import GoldenError, GoldenWarning
from pytest_numgold.report import words
from pytest_numgold.report.differences import difference_lines, point_name
from pytest_numgold.report.explanations import AGREEMENT_ADVICE, explanation_lines
from pytest_numgold.report.failure import tf32_lines
from pytest_numgold.results import Notice, Topic
from pytest_numgold.runtime.determinism import deterministic, generators_kept
from pytest_numgold.runtime.fixed import fixed_widths
from pytest_numgold.runtime.generators import generator_states
from pytest_numgold.runtime.pools import loaded_pools, pools_at, thread_width
from pytest_numgold.runtime.real_open import real_files
from pytest_numgold.runtime.variables import checked_widths
from pytest_numgold.values.dtypes import is_number
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.leaf import Leaves, has_trace, snapshot
from pytest_numgold.values.libraries import is_tensor
from pytest_numgold.values.walk import Flattened, flatten, flatten_ignoring

__tracebackhide__ = True


# Copies show which element changed. Beyond this many bytes, digests show which array did.
_MOST_COPIED_BYTES = 256 << 20


# A rare variation may take this many times as long to show again.
_SPARE_RUNS = 3
# The pools of these libraries keep the width that they started with.
_FIXED_LIBRARIES = {"jaxlib": "JAX", "polars": "polars", "tensorflow": "TensorFlow"}


def assert_agrees(
    actual: object,
    expected: object,
    *,
    tol: Tolerance = None,
    floor: Tolerance = None,
    rtol: Tolerance = None,
    atol: AbsoluteTolerance = None,
    bitwise: bool = False,
    ignore: Ignore = None,
    compare: Compare = None,
) -> None:
    """Check a redundant computation, by the rule of `assert_golden` at the coarser dtype.

    With `bitwise`, the two must have the same dtypes and the same bits.
    """
    options = make_options(
        tol=tol, floor=floor, rtol=rtol, atol=atol, bitwise=bitwise, ignore=ignore, compare=compare
    )
    flats = [flatten_ignoring(value, options.ignore) for value in (actual, expected)]
    options.require_matches([path for flat in flats for path in flat.paths])
    left, right = (flat.leaves for flat in flats)
    with real_files():
        environment = read_environment(leaf.device for leaf in (*left.values(), *right.values()))
    rules = rules_for([options], right, flats[1].added)
    comparison = Comparison(rules, current_defaults(), mixed_dtypes=True)
    failures = comparison.run_live(left, right, bitwise=bitwise)
    failures = _without_extra_points(failures, left, right)
    _note_agreement(left, right, options, environment, failed=bool(failures))
    if failures:
        lines = difference_lines("value", failures, "expected", traced=has_trace(left))
        headline = (
            "the two values don't have the same bits" if bitwise else "the two values disagree"
        )
        is_explained = current.running and current.running.context.settings.explain
        can_explain = "PYTEST_CURRENT_TEST" in os.environ and not is_explained
        advice = [AGREEMENT_ADVICE] if can_explain else []
        _fail(headline, *lines, *tf32_lines(environment, failures), *advice)


def _without_extra_points(
    failures: list[Difference], actual: Leaves, expected: Leaves
) -> list[Difference]:
    """Return the failures, or none if two traces differ only in extra points.

    Extra points are the no-ops; or, of two implementations with other names, all but their last
    points.
    """
    if not (has_trace(actual) and has_trace(expected)) or any(
        x.problem not in UNPAIRED for x in failures
    ):
        return failures
    is_renamed = any(x.problem == RENAMED for x in failures)
    unchecked = []
    for found in (x for x in failures if x.problem != RENAMED):
        side = actual if found.problem == NEW else expected
        path = found.path.rstrip()
        points = [x for x, leaf in side.items() if leaf.is_point]
        if path not in points:
            return failures
        before = points[max(0, points.index(path) - 1)]
        if before == path or identity(side[before]) != identity(side[path]):
            unchecked.append(point_name(path))
            if not is_renamed or path == points[-1]:
                return failures
    if unchecked:
        listed = words.clipped(", ".join(unchecked), 300)
        warnings.warn(
            f"these points have no partner, so they weren't compared: {listed}", GoldenWarning, 3
        )
    return []


def _note_agreement(
    actual: Leaves, expected: Leaves, options: Options, environment: Environment, *, failed: bool
) -> None:
    """Keep both values for `--golden-explain`, whose reruns need them."""
    test = current.running
    if not (test and test.context.settings.explain and test.context.staging):
        return
    test.agreements += 1
    if failed:
        test.disagreement = test.agreements
    if test.context.role is Role.CHILD:
        names = current.agreement_names(test.agreements)
        if has_trace(actual) and has_trace(expected):
            actual, expected = as_paired(actual, expected)
        for name, leaves in zip(names, (expected, actual), strict=True):
            value = Flattened(leaves)
            capture = Capture(name=name, value=value, environment=environment, options=[options])
            with real_files():
                test.live_captures.append(stage(capture, test.context.staging, test.key))


@contextmanager
def assert_unchanged(value: object) -> Iterator[None]:
    """Check that the block leaves every bit of a nest, or of a module's state, as it was."""
    copies, identities = _remember(flatten(value, modules=True))
    yield
    now = flatten(value, modules=True)
    failures = [
        Difference(path, dtype, shape, "changed" if path in now else "is gone")
        for path, (dtype, shape, digest) in identities.items()
        if path not in now or identity(now[path]) != (dtype, shape, digest)
    ]
    copied = {path: leaf for path, leaf in now.items() if path not in identities}
    failures += Comparison().run_live(copied, copies, bitwise=True)
    if failures:
        _fail("bits changed inside the block", *difference_lines("value", failures, "before"))


def _remember(leaves: Leaves) -> tuple[Leaves, dict[str, tuple[str, tuple[int, ...], str]]]:
    """Return copies of as many arrays as there is room for, and the identities of the rest."""
    copies = {}
    identities = {}
    room = _MOST_COPIED_BYTES
    for path, leaf in leaves.items():
        if leaf.nbytes <= room:
            copies[path] = leaf.copy()
            room -= leaf.nbytes
        else:
            identities[path] = identity(leaf)
    return copies, identities


def _fail(*lines: str) -> None:
    raise AssertionError("\n".join(lines))


def assert_reproducible(
    fn: Callable[[], object],
    *,
    widths: Sequence[int] = (1, 8),
    repeats: int = 2,
    bitwise_across_widths: bool = False,
    tol: float | None = None,
    floor: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Call `fn` `repeats` times at each width.

    Its results must be bitwise equal at one width, and within tolerance of the first width's at
    the others; with `bitwise_across_widths`, bitwise equal there too. A failure calls `fn` a few
    more times, to name the operators or the line to blame.
    """
    comparison = Comparison(
        Rules(make_rule(tol=tol, floor=floor, rtol=rtol, atol=atol)), current_defaults()
    )
    widths = checked_widths(widths)
    if not isinstance(repeats, int) or repeats < 1 or repeats * len(widths) < 2:
        raise ValueError("repeats and widths must come to at least two runs to compare")
    reference: Leaves | None = None
    for width in widths:
        with thread_width(width):
            first = _repeated(fn, width, repeats, comparison, has_widths=len(widths) > 1)
        reference = reference or first
        if reference is not first and (
            failures := comparison.run_live(first, reference, bitwise=bitwise_across_widths)
        ):
            verdict = "depends on the width" + (", or on the run" if repeats == 1 else "")
            fail_explained(
                partial(explain, partial(_watched, fn), (widths[0], width)),
                f"the result {verdict}: width {width} differs from width {widths[0]}",
                *difference_lines(
                    "result", failures, f"at width {widths[0]}", traced=has_trace(first)
                ),
            )


def _require_pools_to_follow(result: object, leaves: Leaves) -> None:
    """Refuse to compare widths where the library that computed a result keeps its own."""
    fixed = fixed_widths()
    makers = _libraries_in(result) if all(x.device == "cpu" for x in leaves.values()) else set()
    stuck = [name for library, name in _FIXED_LIBRARIES.items() if library in makers]
    if "accelerate" in fixed and not any(pool.resize for pool in loaded_pools()):
        stuck.append("Accelerate, which NumPy uses here")
    if stuck:
        raise GoldenError(
            f"assert_reproducible can't change the width of {stuck[0]}, so it would compare a "
            "width with itself. Pass widths=[1] to check only that the result repeats, and compare "
            "widths with assert_golden under --widths."
        )
    if "accelerate" in fixed and current.running:
        text = "assert_reproducible can't change the width of Accelerate, which NumPy uses here"
        if (notice := Notice(Topic.EMPTY, text)) not in current.running.notices:
            current.running.notices.append(notice)


def _libraries_in(nest: object) -> set[str]:
    """Return the libraries whose types a nest holds."""
    if isinstance(nest, dict):
        return _libraries_in(list(nest.values()))
    if isinstance(nest, list | tuple):
        return set[str]().union(*map(_libraries_in, nest))
    return {type(nest).__module__.partition(".")[0]}


def _repeated(
    fn: Callable[[], object], width: int, repeats: int, comparison: Comparison, *, has_widths: bool
) -> Leaves:
    """Return the result that `fn` gave every time, or fail."""
    result = fn()
    if result is None:
        raise TypeError("the function returned None: return the result that should repeat")
    first = snapshot(flatten(result))
    for run in range(2, repeats + 1):
        if failures := comparison.run_live(flatten(fn()), first, bitwise=True):
            fail_explained(
                partial(_explain_variation, fn, width, _SPARE_RUNS * run),
                f"the result varies from run to run: run {run} differs from run 1 at width {width}",
                *difference_lines("result", failures, "in run 1", traced=has_trace(first)),
            )
    if has_widths:
        _require_pools_to_follow(result, first)
    return first


def _watched(
    fn: Callable[[], object], instrument: Instrument, width: int | None, number: int
) -> InstrumentResult:
    assert width is not None
    with pools_at(width):
        return instrument.run(fn)


def _explain_variation(fn: Callable[[], object], width: int, runs: int) -> Explanation:
    before = generator_states()
    explanation = explain(partial(_watched, fn), [width], repeats=runs)
    if generator_states() != before and not any(x.cure for x in explanation.findings):
        with suppress(RuntimeError):  # an operator has no deterministic form
            if _repeats_when_seeded(fn, runs):
                explanation.notes.append(
                    "Fix, which was tried and worked: enter deterministic() inside the function, "
                    "so that each run draws the same random numbers."
                )
    return explanation


def _repeats_when_seeded(fn: Callable[[], object], runs: int) -> bool:
    seeded = deterministic()(fn)
    first = snapshot(flatten(seeded()))
    return not any(
        Comparison().run_live(flatten(seeded()), first, bitwise=True) for _ in range(runs)
    )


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
    worst: tuple[int, list[Difference]] | None = None
    for row in range(size):
        alone = flatten(run(slice(row, row + 1)))
        if failures := Comparison().run_live(alone, _row_of(batch, alone, row, size), bitwise=True):
            is_wrong = not all(found.tolerated for found in failures)
            if is_wrong or not worst:
                worst = (row, failures)
            if is_wrong:
                break
    if worst:
        row, failures = worst
        fail_explained(
            partial(
                explain_row, partial(run, slice(row, row + 1)), partial(run, slice(None)), row, size
            ),
            f"the result depends on the batch: row {row} alone differs from row {row} of {size}",
            *difference_lines("result", failures, "in the batch", traced=has_trace(batch)),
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
    """Return copies of some rows, since the function may write to its inputs."""
    if _is_batched(value):
        return value[rows].clone() if is_tensor(value) else value[rows].copy()
    if isinstance(value, Mapping):
        return {name: _rows(item, rows) for name, item in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(_rows(item, rows) for item in value)
    return value


def _row_of(batch: Leaves, alone: Leaves, row: int, size: int) -> Leaves:
    """Return one row of a batch: an item of a list of arrays, or a slice of any other array."""
    rows = {}
    is_checked = False
    for path, leaf in alone.items():
        whole = batch.get(path, leaf)
        head, bracket, tail = path.partition("[0]")
        if whole.shape and leaf.shape and whole.shape[0] == size * leaf.shape[0]:
            length = leaf.shape[0]
            rows[path] = replace(whole, data=whole.array[row * length : (row + 1) * length])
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


def fail_explained(explain: Callable[[], Explanation], *lines: str) -> NoReturn:
    """Raise an AssertionError of these lines, with what a search for the cause finds."""
    explanation = Explanation()
    try:
        if not Instrument.is_active:
            with generators_kept():
                explanation = explain()
    except Exception as error:  # noqa: BLE001
        explanation.notes.append(f"The search for the cause stopped at {error!r}.")
    if not explanation.findings and not explanation.notes:
        explanation.notes.append("No operator or line of the project differed when it ran again.")
    if current.running:
        current.running.explanations.append(explanation)
    raise AssertionError("\n".join([*lines, *explanation_lines(explanation)]))
