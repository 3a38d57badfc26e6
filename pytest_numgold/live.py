"""Assertions between live values. They need no golden, and work outside pytest too."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_numgold.compare.nests import Comparison
from pytest_numgold.compare.options import Compare, Ignore, Tolerance, make_options, rules_for
from pytest_numgold.compare.records import Difference
from pytest_numgold.environment.matching import tf32_switches
from pytest_numgold.environment.reading import read_environment
from pytest_numgold.golden.running import current_defaults
from pytest_numgold.report.differences import difference_lines
from pytest_numgold.report.failure import tf32_lines
from pytest_numgold.runtime.unmocked import real_files
from pytest_numgold.values.encoding import identity
from pytest_numgold.values.leaf import Leaves, has_trace
from pytest_numgold.values.walk import Flattened, flatten, flatten_ignoring

__tracebackhide__ = True

# Copies show which element changed. Beyond this many bytes, digests show which array did.
_MOST_COPIED_BYTES = 256 << 20


def assert_agrees(
    actual: object,
    expected: object,
    *,
    tol: Tolerance = None,
    floor: Tolerance = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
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
    left, right = _comparable(*flats)
    with real_files():
        environment = read_environment(leaf.device for leaf in (*left.values(), *right.values()))
    tf32 = bool(tf32_switches(environment))
    rules = rules_for([options], right)
    comparison = Comparison(rules, current_defaults(), mixed_dtypes=True, tf32=tf32)
    if failures := comparison.run_live(left, right, bitwise=bitwise):
        lines = difference_lines("value", failures, "expected", traced=has_trace(left))
        headline = (
            "the two values don't have the same bits" if bitwise else "the two values disagree"
        )
        _fail(headline, *lines, *tf32_lines(environment, failures))


def _comparable(left: Flattened, right: Flattened) -> tuple[Leaves, Leaves]:
    """Beside plain arrays, a labelled value stands for its numbers, which is what format 1 held."""
    if left.leaves.keys() != right.leaves.keys():
        bare = left.in_format_1(), right.in_format_1()
        if bare[0].keys() == bare[1].keys() in (left.leaves.keys(), right.leaves.keys()):
            return bare
    return left.leaves, right.leaves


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
