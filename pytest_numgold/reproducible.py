"""Checking that one call gives one result, run after run and width after width."""

from collections.abc import Callable, Sequence

from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.rule import Rules, make_rule
from pytest_numgold.golden.running import current_defaults
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.report.failure import STEADY_ADVICE
from pytest_numgold.runtime.variables import checked_widths
from pytest_numgold.runtime.width import thread_width
from pytest_numgold.values.leaf import Leaves, has_trace, snapshot
from pytest_numgold.values.walk import flatten

__tracebackhide__ = True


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
    the others; with `bitwise_across_widths`, bitwise equal there too.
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
            _fail(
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
            _fail(
                f"the result varies from run to run: run {run} differs from run 1 at width {width}",
                *difference_lines("result", failures, "in run 1", traced=has_trace(first)),
                f"Next: {STEADY_ADVICE}.",
            )
    return first


def _fail(*lines: str) -> None:
    raise AssertionError("\n".join(lines))
