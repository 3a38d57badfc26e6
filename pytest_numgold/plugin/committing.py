"""The end of a recording: probe if asked, then commit each test that passed everywhere."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress

import pytest

from pytest_numgold.compare.records import Change
from pytest_numgold.environment.matching import completed, on_accelerator
from pytest_numgold.environment.record import Environment
from pytest_numgold.errors import GoldenError
from pytest_numgold.golden.context import Context
from pytest_numgold.golden.recording import Recording, StagedTest
from pytest_numgold.plugin.outcome import Outcome, left_out_widths, passed_everywhere, report_error
from pytest_numgold.plugin.probing import Probes
from pytest_numgold.report.summary import change_lines
from pytest_numgold.runtime.interrupts import interrupts_deferred
from pytest_numgold.store.staged import Observation
from pytest_numgold.store.writer import Writer


class Commits:
    def __init__(self, config: pytest.Config, context: Context, writer: Writer) -> None:
        self.config, self.context, self.writer = config, context, writer
        self.probes = Probes(config, context)
        self.changes: list[Change] = []
        self.refusals: dict[str, str] = {}
        self.unfinished: list[str] = []
        self._completed: dict[tuple[object, ...], Environment] = {}

    def run(
        self, tests: dict[str, list[Outcome]], seen: list[Environment], *, may_probe: bool
    ) -> None:
        staged = {key: runs for key, runs in tests.items() if any(x.observations for x in runs)}
        ready = {key: runs for key, runs in staged.items() if passed_everywhere(runs)}
        self.unfinished = [key for key in staged if key not in ready]
        if self.context.policy.calibrate and may_probe:
            self.probes.run(
                {
                    key: max(run.seconds for run in runs)
                    for key, runs in ready.items()
                    if not all(on_accelerator(x.environment) for x in _observations(runs))
                }
            )
        with ExitStack() as stack:
            try:
                stack.enter_context(self.writer.locked())
            except OSError as error:
                for runs in ready.values():
                    self._refuse(runs, error)
                return
            plans = [plan for runs in ready.values() if (plan := self._plan(runs, seen))]
            stack.enter_context(interrupts_deferred())
            for recording, changes in plans:
                try:
                    recording.commit()
                    self.changes += changes
                except (GoldenError, OSError) as error:
                    self._refuse(ready[recording.test.key], error)
            # Whatever can't be removed now is harmless, and the next recording tries again.
            with suppress(GoldenError, OSError):
                self.writer.sweep()

    def _plan(
        self, runs: list[Outcome], seen: list[Environment]
    ) -> tuple[Recording, list[Change]] | None:
        for observation in _observations(runs):
            for each in filter(None, (observation, observation.former)):
                each.environment = self._complete(each.environment, seen)
        key, observations = runs[0].key, [run.observations for run in runs]
        test = StagedTest(
            key, observations, left_out_widths(runs), self.probes.results.get(key, {})
        )
        recording = Recording(self.writer, self.context, test)
        try:
            return recording, recording.plan()
        except (GoldenError, OSError) as error:
            self._refuse(runs, error)
            return None

    def _complete(self, environment: Environment, seen: list[Environment]) -> Environment:
        fields = tuple(environment.items())
        if fields not in self._completed:
            self._completed[fields] = completed(environment, seen)
        return self._completed[fields]

    def _refuse(self, runs: list[Outcome], error: Exception) -> None:
        last = runs[-1]
        self.refusals[last.key] = str(error)
        report_error(self.config, last.key, last.nodeid, f"golden not recorded: {error}")

    def summary_lines(self) -> Iterator[str]:
        if self.changes:
            totals, *details = change_lines(
                self.changes, all_of_them=self.config.option.verbose > 0
            )
            yield f"in {self.writer.folder.files.show('')}: {totals}"
            yield from details
        yield from self.probes.notes
        for key in self.refusals:
            yield f"not recorded, for the error above: {key}"
        for key in self.unfinished:
            yield f"not recorded, since it failed, skipped, is xfail or missed a width: {key}"


def _observations(runs: list[Outcome]) -> list[Observation]:
    return [observation for run in runs for observation in run.observations]
