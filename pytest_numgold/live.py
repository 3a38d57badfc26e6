"""Assertions between live values. They need no golden, and work outside pytest too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.records import Difference
from pytest_numgold.compare.rule import make_rule
from pytest_numgold.environment.matching import tf32_switches
from pytest_numgold.environment.reading import read_environment
from pytest_numgold.golden.running import current_defaults
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.report.failure import STEADY_ADVICE, tf32_lines
from pytest_numgold.runtime.variables import checked_widths
from pytest_numgold.runtime.width import thread_width
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.leaf import Leaves, has_trace, snapshot
from pytest_numgold.values.walk import flatten

__tracebackhide__ = True

# Copies show which element changed. Beyond this many bytes, digests show which array did.
_MOST_COPIED_BYTES = 256 << 20


def assert_agrees(
    actual: object,
    expected: object,
    *,
    tol: float | None = None,
    floor: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Check a redundant computation, by the rule of `assert_golden` at the coarser dtype."""
    rule = make_rule(tol=tol, floor=floor, rtol=rtol, atol=atol)
    left, right = flatten(actual), flatten(expected)
    environment = read_environment(leaf.device for leaf in (*left.values(), *right.values()))
    tf32 = bool(tf32_switches(environment))
    comparison = Comparison(rule, current_defaults(), mixed_dtypes=True, tf32=tf32)
    if failures := comparison.run_live(left, right, bitwise=False):
        lines = difference_lines("value", failures, "expected", traced=has_trace(left))
        _fail("the two values disagree", *lines, *tf32_lines(environment, failures))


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
        make_rule(tol=tol, floor=floor, rtol=rtol, atol=atol), current_defaults()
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
    failures += Comparison({}).run_live(copied, copies, bitwise=True)
    if failures:
        _fail("bits changed inside the block", *difference_lines("value", failures, "before"))


def _remember(leaves: Leaves) -> tuple[Leaves, dict[str, tuple[str, tuple[int, ...], str]]]:
    copies, identities, room = {}, {}, _MOST_COPIED_BYTES
    for path, leaf in leaves.items():
        if leaf.array.nbytes <= room:
            copies[path] = leaf.copy()
            room -= leaf.array.nbytes
        else:
            identities[path] = identity(leaf)
    return copies, identities


def _fail(*lines: str) -> None:
    raise AssertionError("\n".join(lines))
