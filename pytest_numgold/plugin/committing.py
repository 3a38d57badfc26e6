"""The end of a recording: probe if asked, then commit each test that passed everywhere."""

from collections.abc import Iterator
from contextlib import suppress

import pytest

from pytest_numgold.compare.records import Change
from pytest_numgold.environment.matching import completed, on_accelerator
from pytest_numgold.environment.record import Environment
from pytest_numgold.errors import GoldenError
from pytest_numgold.golden.recording import Recording
from pytest_numgold.plugin.child.probing import Probes
from pytest_numgold.plugin.options import Settings
from pytest_numgold.plugin.outcome import Outcome, passed_everywhere
from pytest_numgold.report.summary import change_lines
from pytest_numgold.store.staged import Observation
from pytest_numgold.store.writer import Writer


class Commits:
    def __init__(self, config: pytest.Config, settings: Settings, writer: Writer) -> None:
        self.config, self.settings, self.writer = config, settings, writer
        self.probes = Probes(config, settings.root, writer.staging.root)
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
        if self.settings.policy.calibrate and may_probe:
            self.probes.run(
                {
                    key: max(run.seconds for run in runs)
                    for key, runs in ready.items()
                    if not all(on_accelerator(x.environment) for x in _observations(runs))
                }
            )
        for key, runs in ready.items():
            observations = _observations(runs)
            for observation in observations:
                observation.environment = self._complete(observation.environment, seen)
            try:
                with self.writer.locked():
                    recording = Recording(self.writer, self.settings.policy, key)
                    self.changes += recording.commit(observations, self.probes.results.get(key, {}))
            except (GoldenError, OSError) as error:
                self._refuse(runs[-1], str(error))
        # Whatever can't be removed now is harmless, and the next recording tries again.
        with suppress(GoldenError, OSError), self.writer.locked():
            self.writer.sweep()

    def _complete(self, environment: Environment, seen: list[Environment]) -> Environment:
        fields = tuple(environment.items())
        if fields not in self._completed:
            self._completed[fields] = completed(environment, seen)
        return self._completed[fields]

    def _refuse(self, run: Outcome, reason: str) -> None:
        """As an error of that test, so that the counts, the exit code and JUnit XML all show it."""
        self.refusals[run.key] = reason
        file, _, name = run.key.partition("::")
        text = f"golden not recorded: {reason}"
        report = pytest.TestReport(run.nodeid, (file, None, name), {}, "failed", text, "teardown")
        self.config.hook.pytest_runtest_logreport(report=report)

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
