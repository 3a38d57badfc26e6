"""The arrays that each line of the project's own code leaves behind, by `sys.settrace`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np

from pytest_numgold.compare.findings import Line, Site
from pytest_numgold.explain.sites import Origin, origin_of
from pytest_numgold.explain.statements import Chain, Statement, statements_of
from pytest_numgold.runtime.operators import enters_compiled_code
from pytest_numgold.values.libraries import is_array, is_instance

_MOST_ITEMS = 64
_DEEPEST = 2

Tracer = Callable[[FrameType, str, Any], Any]


class Lines:
    """`hear` gets each statement of the calling thread as it ends, and what it may change."""

    def __init__(self, hear: Callable[[Site, list[Any]], None]) -> None:
        self.hear = hear
        self.is_reading = False
        self._compiled_depth = 0

    @contextmanager
    def traced(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(outer)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        code = frame.f_code
        if enters_compiled_code(code):
            self._compiled_depth += 1
            return self._in_compiled_code
        if self._compiled_depth or origin_of(code.co_filename) is not Origin.PROJECT:
            return None
        statements, running = statements_of(code.co_filename), None

        def on_event(frame: FrameType, event: str, argument: Any) -> Tracer:
            nonlocal running
            now = statements.get(frame.f_lineno)
            # The lines of one statement run in any order, and a loop may hold just one statement.
            if running and (event == "return" or (event == "line" and now is not running)):
                self._end(running, frame, argument)
            running = now if event == "line" else running
            return on_event

        return on_event

    def _in_compiled_code(self, frame: FrameType, event: str, argument: Any) -> Tracer:
        self._compiled_depth -= event == "return"
        return self._in_compiled_code

    def _end(self, statement: Statement, frame: FrameType, returned: Any) -> None:
        self.is_reading = True
        try:
            names = frame.f_locals
            values = [returned, *(_resolved(x, names, frame.f_globals) for x in statement.changes)]
            arrays = [x for value in values for x in _arrays(value, not statement.is_timing)]
            if statement.allocates:
                _clear(arrays)
            elif arrays:
                self.hear(Site(Line(frame.f_code.co_filename, statement.line)), arrays)
        finally:
            self.is_reading = False


def _resolved(chain: Chain, names: Mapping[str, Any], others: Mapping[str, Any]) -> Any:
    """As far as that takes no call of a property."""
    value = names.get(chain[0], others.get(chain[0]))
    for name in chain[1:]:
        attributes = getattr(value, "__dict__", {})
        found = (x[name] for x in (attributes, attributes.get("_buffers", ())) if name in x)
        if not is_array(value):
            value = next(found, None)
    return value


def _arrays(value: Any, floats: bool, depth: int = 0) -> Iterator[Any]:
    """Integers are left out, since a width or a process id differs by design."""
    if isinstance(value, np.ndarray):
        yield from [value] if value.dtype.kind in "biufcV" else []
    elif isinstance(value, float | complex | np.inexact):
        yield from [value] if floats or isinstance(value, np.generic) else []
    elif (
        is_array(value)
        or is_instance(value, "jax", "Array")
        or is_instance(value, "cupy", "ndarray")
    ):
        yield value
    elif is_instance(value, "pandas", "DataFrame", "Series"):
        yield from _arrays(np.asarray(value), floats)
    elif depth < _DEEPEST and isinstance(value, dict | list | tuple):
        # The end, which is where a loop appends.
        for item in islice(
            reversed(value.values() if isinstance(value, dict) else value), _MOST_ITEMS
        ):
            yield from _arrays(item, floats, depth + 1)
    elif depth == 0 and not isinstance(value, type | type(sys)):
        for item in list(getattr(value, "__dict__", {}).values()):
            yield from _arrays(item, False, _DEEPEST)


def _clear(arrays: list[Any]) -> None:
    """What `empty` leaves in memory would differ in every line that fills a part of it."""
    for array in arrays:
        with suppress(TypeError, ValueError, RuntimeError):
            array[...] = 0
