"""`assert_accurate` holds a function to the error that its plain reference makes."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from pytest_numgold.accuracy.check import UnmeasurableError, check
from pytest_numgold.check import current
from pytest_numgold.report.accuracy import failure_text

__tracebackhide__ = True


def assert_accurate(
    function: Callable[..., Any], reference: Callable[..., Any], *inputs: Any
) -> None:
    """Check that `function(*inputs)` is as accurate as `reference(*inputs)`, with no tolerance.

    The reference runs in float64 for the exact result, and in the inputs' own precision for the
    noise of each element. The function runs once, as it is. Gradients count where an input
    requires one, and so does an input that either of them changes.
    """
    current.activate_plugin()
    try:
        found = check(function, reference, inputs)
    except UnmeasurableError as error:
        raise AssertionError(str(error)) from error.__cause__
    ranked = sorted(found, key=lambda each: each.severity, reverse=True)
    if current.running:
        # The shape of the result tells the cases of a test apart, whichever array is the worst.
        current.running.accuracies.append(
            replace(ranked[0], dtype=found[0].dtype, shape=found[0].shape)
        )
    if failures := [each for each in ranked if each.problem]:
        raise AssertionError(failure_text(failures))
