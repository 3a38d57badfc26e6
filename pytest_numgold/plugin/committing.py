"""The end of a recording: commit each golden whose tests passed everywhere."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import pytest

from pytest_numgold.calibration.probes import Probed
from pytest_numgold.compare.records import Change
from pytest_numgold.environment.fields import Environment, remembered
from pytest_numgold.environment.matching import completed
from pytest_numgold.errors import CaseError, GoldenError
from pytest_numgold.golden.context import Context
from pytest_numgold.golden.merging import Staged
from pytest_numgold.golden.recording import Recording
from pytest_numgold.plugin.outcome import Outcome, left_out_widths, passed_everywhere, report_error
from pytest_numgold.report.changes import change_lines
from pytest_numgold.store.files import Files
from pytest_numgold.store.homes import GoldensFolder
from pytest_numgold.store.staged import StagedCapture
from pytest_numgold.store.writer import Pending, Writer, interrupts_deferred

# The tests that share one golden, each at its widths. Without `across` there is one.
Cases = list[list[Outcome]]


class Commits:
    def __init__(
        self,
        config: pytest.Config,
        context: Context,
        writer: Writer,
        probed: Probed,
        seen: list[Environment],
    ) -> None:
        self._complete = remembered(partial(completed, seen=seen))
        self.config, self.context, self.writer, self.probed = config, context, writer, probed
        self.changes: list[Change] = []
        self.refusals: dict[str, str] = {}
        self.folders: list[str] = []
        self.unfinished: dict[str, str] = {}  # why, by the key of each golden

    def run(self, tests: dict[str, list[Outcome]]) -> None:
        by_home: dict[tuple[str, str], list[list[Outcome]]] = {}
        for runs in tests.values():
            by_home.setdefault(runs[0].home, []).append(runs)
        for (root, folder), own in by_home.items():
            if not (ready := self._ready(own)):
                continue
            self.folders.append(Files(Path(folder)).show(""))
            if Path(folder) == self.writer.root:
                self._commit(self.writer, self.context, ready)
                continue
            context = self.context.at(GoldensFolder(Path(root), Path(folder)))
            with closing(Writer(Path(folder), self.writer.staging)) as writer:
                self._commit(writer, context, ready)

    def _commit(self, writer: Writer, context: Context, ready: dict[str, Cases]) -> None:
        with ExitStack() as stack:
            try:
                writer.open()
                stack.enter_context(writer.locked())
            except OSError as error:
                for cases in ready.values():
                    self._refuse(cases, error)
                return
            plans = {
                key: plan
                for key, cases in ready.items()
                if (plan := self._plan(Recording(writer, context, key), cases))
            }
            stack.enter_context(interrupts_deferred())
            errors = writer.install({key: pending for key, (pending, _) in plans.items()})
            for key, (_, changes) in plans.items():
                if key in errors:
                    self._refuse(ready[key], errors[key])
                else:
                    self.changes += changes
            # Whatever can't be removed now is harmless, and the next recording tries again.
            with suppress(GoldenError, OSError):
                writer.sweep()

    def _ready(self, tests: list[list[Outcome]]) -> dict[str, Cases]:
        """A case that was skipped is left out. One that failed holds back the others too."""
        goldens: dict[str, Cases] = {}
        for runs in sorted(tests, key=lambda runs: runs[0].position):
            goldens.setdefault(runs[0].golden, []).append(runs)
        ready = {}
        for key, cases in sorted(goldens.items()):
            ran = [runs for runs in cases if not all(run.skipped for run in runs)]
            if ran and all(map(passed_everywhere, ran)):
                ready[key] = [runs for runs in ran if _observations(runs)]
            elif any(map(_observations, cases)):
                self.unfinished[key] = _why_unfinished([run for runs in cases for run in runs])
        return {key: cases for key, cases in ready.items() if cases}

    def _plan(self, recording: Recording, cases: Cases) -> tuple[Pending, list[Change]] | None:
        staged: dict[str, list[Staged]] = {}
        for runs in cases:
            by_name: dict[str, list[StagedCapture]] = {}
            for observation in _observations(runs):
                by_name.setdefault(observation.name, []).append(observation)
                for each in filter(None, (observation, observation.former)):
                    each.environment = self._complete(each.environment)
            facts = len(runs), left_out_widths(runs), runs[0].position == 0
            probes = self.probed.by_name(runs[0].key)
            for name, observations in by_name.items():
                staged.setdefault(name, []).append(
                    Staged(observations, probes.get(name, []), *facts)
                )
        try:
            changes = recording.plan(staged)
            return recording.stage(), changes
        except (GoldenError, OSError) as error:
            self._refuse(cases, error)
            return None

    def _refuse(self, cases: Cases, error: Exception) -> None:
        blamed = error.case if isinstance(error, CaseError) else None
        last = next((x for x in cases if _observations(x)[0].case == blamed), cases[0])[-1]
        self.refusals[last.golden] = str(error)
        report_error(self.config, last.key, last.nodeid, f"golden not recorded: {error}")

    def summary_lines(self) -> Iterator[str]:
        if self.changes:
            totals, *details = change_lines(
                self.changes, all_of_them=self.config.option.verbose > 0
            )
            yield f"in {', '.join(self.folders)}: {totals}"
            yield from details
        yield from self.probed.notes
        for key in self.refusals:
            yield f"not recorded, for the error above: {key}"
        for key, reason in self.unfinished.items():
            yield f"not recorded, since it {reason}: {key}"


def _observations(runs: list[Outcome]) -> list[StagedCapture]:
    return [observation for run in runs for observation in run.observations]


def _why_unfinished(runs: list[Outcome]) -> str:
    if any(not run.passed and not run.skipped for run in runs):
        return "failed"
    if any(run.skipped for run in runs):
        return "was skipped or is xfail"
    return "didn't run at every selected width"
