"""Checking that one call gives one result, run after run and width after width."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from pytest_numgold.compare.findings import Explanation
from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.rule import Rules, make_rule
from pytest_numgold.explain.search import explain
from pytest_numgold.explain.watching import Seen, Watch
from pytest_numgold.golden.explaining import fail_explained
from pytest_numgold.golden.running import current_defaults
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.runtime.determinism import deterministic, generator_states
from pytest_numgold.runtime.variables import checked_widths
from pytest_numgold.runtime.width import pools_at, thread_width
from pytest_numgold.values.leaf import Leaves, has_trace, snapshot
from pytest_numgold.values.walk import flatten

__tracebackhide__ = True

# A rare variation may take this many times as long to show again.
_SPARE_RUNS = 3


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
            first = _repeated(fn, width, repeats, comparison)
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


def _repeated(fn: Callable[[], object], width: int, repeats: int, comparison: Comparison) -> Leaves:
    """The result that `fn` gave every time."""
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
    return first


def _watched(fn: Callable[[], object], watch: Watch, width: int | None, number: int) -> Seen:
    assert width is not None
    with pools_at(width):
        return watch.run(fn)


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
