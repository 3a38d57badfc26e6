"""A trace copies its points as they come, so it must know beforehand which formats to keep."""

from collections.abc import Collection
from contextlib import suppress

from pytest_numgold.check import current
from pytest_numgold.errors import GoldenError
from pytest_numgold.legacy.walks import FORMATS, LegacyTrace
from pytest_numgold.values.trace import Trace


def new_trace() -> Trace:
    """Return an empty trace, with a twin for each earlier format that may be asked of it."""
    return Trace({version: LegacyTrace(version) for version in _stored_formats()})


def _stored_formats() -> Collection[int]:
    test = current.running
    if test is None or test.wide_fixtures:  # any test may assert it
        return FORMATS
    with suppress(GoldenError):  # the assertion will name the damage
        if test.manifest:
            return {x.format for x in test.manifest.entries.values() if x.trace} & {*FORMATS}
    return ()
