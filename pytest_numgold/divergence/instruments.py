"""Defines context managers that observe one run. Each can be sent to another process."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from pytest_numgold.compare.findings import Finding
from pytest_numgold.divergence.lines import Lines
from pytest_numgold.divergence.operators import Replay
from pytest_numgold.divergence.sites import Sites
from pytest_numgold.divergence.steps import Spool, Step
from pytest_numgold.runtime.operators import Call, gives_numbers, intercepted, is_plain, uncompiled


class InstrumentResult(Struct):
    """Holds what an instrument saw. It is filled in as the run ends."""

    findings: list[Finding] = []
    operators: int = 0
    compiled_code: bool = False


class Instrument:
    """This is the base of the instruments. A subclass implements `_watching`."""

    is_active = False  # This is true while any instrument runs, since they can't be nested.

    def __enter__(self) -> InstrumentResult:
        seen = InstrumentResult()
        self._stack = ExitStack()
        self._stack.callback(setattr, Instrument, "is_active", False)
        Instrument.is_active = True
        self._stack.enter_context(self._watching(seen))
        return seen

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _watching(self, seen: InstrumentResult) -> Any:
        raise NotImplementedError

    def run(self, function: Callable[[], object]) -> InstrumentResult:
        """Observe one call of a function.

        Coverage and debuggers pause meanwhile. They need that to begin and end in one frame.
        """
        outer = sys.gettrace()
        sys.settrace(None)
        try:
            with self as seen:
                function()
        finally:
            sys.settrace(outer)
        return seen


class Replaying(Instrument):
    """Reruns each torch operator as it comes."""

    def __init__(self, widths: Sequence[int], *, thorough: bool) -> None:
        self.widths = widths
        self.thorough = thorough

    @contextmanager
    def _watching(self, seen: InstrumentResult) -> Iterator[None]:
        replay = Replay(self.widths, thorough=self.thorough)
        sites = Sites()
        with uncompiled(), intercepted(lambda call: replay.run(call, sites.here())):
            yield
        seen.findings = replay.findings()
        seen.operators = replay.calls.total()
        seen.compiled_code = sites.saw_compiled_code


class Stepping(Instrument):
    """Tells `on_step` of each line of the project, and of each operator if asked."""

    def __init__(self, on_step: Callable[[Step], None], *, operators: bool) -> None:
        self.on_step = on_step
        self.operators = operators

    @contextmanager
    def _watching(self, seen: InstrumentResult) -> Iterator[None]:
        lines = Lines(lambda site, arrays: self.on_step(Step(site, None, (), arrays)))
        sites = Sites()

        def handle(call: Call) -> Any:
            if lines.is_reading:
                return call.run()
            site = sites.here()
            returned = call.run()
            if gives_numbers(call.operator) and site.line:
                written = call.written
                inputs = [
                    x for x in call.inputs if is_plain(x) and not any(x is y for y in written)
                ]
                results = [x for x in call.results(returned) if is_plain(x)]
                self.on_step(Step(site, str(call.operator.overloadpacket), inputs, results[:1]))
            return returned

        with ExitStack() as stack:
            if self.operators:
                stack.enter_context(uncompiled())
                stack.enter_context(intercepted(handle))
            stack.enter_context(lines.traced())
            yield
        seen.compiled_code = sites.saw_compiled_code


class Spooling(Instrument):
    """Writes the digests of each step to a file."""

    def __init__(self, path: Path, *, operators: bool) -> None:
        self.path = path
        self.operators = operators

    @contextmanager
    def _watching(self, seen: InstrumentResult) -> Iterator[None]:
        with closing(Spool(self.path)) as spool, Stepping(spool.on_step, operators=self.operators):
            yield
