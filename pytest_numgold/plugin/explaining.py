"""`--golden-explain`. The tests run again in other processes, so no outcome or golden changes."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import msgspec
import pytest

from pytest_numgold.compare.findings import Explanation
from pytest_numgold.errors import GoldenError
from pytest_numgold.explain.instruments import Instrument, InstrumentResult
from pytest_numgold.explain.search import explain
from pytest_numgold.golden.context import Context
from pytest_numgold.plugin.afterwards import Afterwards
from pytest_numgold.plugin.child.messages import Task
from pytest_numgold.plugin.child.process import Child
from pytest_numgold.report import words
from pytest_numgold.report.explanations import explanation_lines


class Explaining(Afterwards):
    def __init__(self, config: pytest.Config, context: Context) -> None:
        super().__init__(config, context)
        self.found: dict[str, Explanation] = {}  # by the test's key

    def merge(self, found: object) -> None:
        self.found |= msgspec.convert(found, dict[str, Explanation])

    def work(self) -> None:
        with ExitStack() as stack:

            @cache
            def child(number: int) -> Child:
                started = Child(self.config, replace(self.context, staging=None))
                stack.callback(started.finish)
                return started

            def run(
                key: str, watch: Instrument, width: int | None, number: int
            ) -> InstrumentResult:
                result = child(number).run(Task(key, width, instrument=watch))
                if not isinstance(result.observed, InstrumentResult):
                    raise GoldenError(result.details)
                return result.observed

            for test in self.history:
                if test.width == test.selected_widths[0] and not test.skipped:
                    try:
                        found = explain(partial(run, test.key), test.selected_widths, thorough=True)
                    except GoldenError as error:
                        found = Explanation(notes=[f"It couldn't run again: {error}"])
                    self.found[test.key] = found

    def summary_lines(self) -> Iterator[str]:
        plain = [x for x in self.found.values() if not (x.findings or x.notes)]
        for key, explanation in sorted(self.found.items()):
            if explanation.findings or explanation.notes:
                yield f"explained {key}:"
                yield from (f"  {line}" for line in explanation_lines(explanation))
        if plain:
            operators = words.count(sum(each.operators for each in plain), "operator call")
            yield (
                f"nothing to explain in {words.count(len(plain), 'test')}: {operators} and all "
                "lines gave the same bits in each run and at each selected width"
            )
