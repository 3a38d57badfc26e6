"""The process that hears every outcome, and alone changes the goldens folder."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_numgold.golden.strays import Origin
from pytest_numgold.plugin.outcome import ATTRIBUTE, Ledger, Outcome, report_error
from pytest_numgold.plugin.runner import Runner

if TYPE_CHECKING:
    from pytest_numgold.plugin.committing import Commits
    from pytest_numgold.store.writer import Writer


class Controller:
    def __init__(
        self,
        runner: Runner,
        writer: Writer | None,
        base: Any,
        afterwards: dict[str, Any],
    ) -> None:
        self.base = base
        self.probing, self.explaining = afterwards.get("probing"), afterwards.get("explaining")
        self.config, self.settings, self.context = runner.config, runner.settings, runner.context
        self.strays, self.census, self.writer = runner.strays, runner.census, writer
        self.ledger = Ledger()
        self.commits: Commits | None = None
        self.late: list[Origin] = []  # tests whose threads asserted after they had ended
        self.interrupted = False
        self.trouble: str | None = None  # why this run proves no golden unused
        self.closing_lines: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self.writer:
            self.config.add_cleanup(self.writer.close)
            try:
                self.writer.open()
            except OSError as error:
                raise pytest.UsageError(f"can't write to {self.writer.root}: {error}") from None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        from pytest_numgold.plugin.remote import brief_worker

        brief_worker(node, self.context, self.base)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        if facts := output.get(ATTRIBUTE):
            self.census.merge(facts["collected"], facts["files"])
            self.late += [Origin(*each) for each in facts["late"]]
            self.interrupted |= facts["interrupted"]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.trouble = "had a collection error"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome = vars(report).pop(ATTRIBUTE, None)
        if isinstance(outcome, dict):
            outcome = Outcome.from_builtins(outcome)
        if outcome:
            self.ledger.add(getattr(report, "worker_id", ""), outcome)
        elif report.failed and report.when not in ("setup", "call", "teardown"):
            self.ledger.add_failure(report.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        except BaseException as error:
            self.trouble = self.trouble or "stopped early"
            # pytest's own stops, as for -x, are subclasses.
            self.interrupted |= type(error) is KeyboardInterrupt
            raise
        finally:
            if not self.interrupted:
                self._finish(session)
            elif self.writer:
                self.closing_lines.append("nothing was written, since the run was interrupted")

    def _finish(self, session: pytest.Session) -> None:
        self.late += self.strays.take_late(at_end=True)
        for origin in self.late if self.settings.policy.strict else ():
            from pytest_numgold.golden.gaps import LATE_THREAD
            from pytest_numgold.report.notices import strict_failure_text

            report_error(self.config, *origin, strict_failure_text([LATE_THREAD]))
            self.ledger.add_failure(origin.nodeid)
        tests = self.ledger.by_test()
        if self.writer and self.settings.policy.stages:
            from pytest_numgold.calibration.probes import Probed
            from pytest_numgold.plugin.committing import Commits

            probed = self.probing.found if self.probing else Probed()
            self.commits = Commits(
                self.config, self.context, self.writer, probed, self.ledger.environments
            )
            self.commits.run(tests)
        if self.context.has_goldens:
            from pytest_numgold.plugin.pruning import handle_unused

            pruner = self.writer if self.settings.prune else None
            self.closing_lines = handle_unused(
                session, self.context, self.census.main, tests, pruner, self.trouble
            )

    @property
    def _explained(self) -> dict[str, Any]:
        return self.explaining.found if self.explaining else {}

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if path := self.settings.report:
            from pytest_numgold.plugin.reporting import results_of, write_report

            try:
                write_report(
                    path,
                    results_of(self.ledger.by_test(), self.late, self._explained),
                    self.commits,
                    self.context,
                )
                self.closing_lines.append(f"report: {path}")
            except OSError as error:
                self.closing_lines.append(f"can't write the report: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        tests = self.ledger.by_test()
        runs = [run for each in tests.values() for run in each]
        lines: list[str] = []
        if self.late or any(run.checks or run.notices for run in runs):
            from pytest_numgold.plugin.reporting import results_of
            from pytest_numgold.report.notices import notice_lines
            from pytest_numgold.report.summary import check_lines

            results = results_of(tests, self.late, {})
            lines += check_lines(results)
            lines += notice_lines(results, strict=self.settings.policy.strict)
        if self.explaining:
            lines += self.explaining.summary_lines()
        if self.commits:
            lines += self.commits.summary_lines()
        for width, pools in sorted(
            {(x.width, x.unresized_pools) for x in runs if x.unresized_pools}
        ):
            lines.append(f"at width {width}, these pools couldn't follow: {pools}")
        if lines := lines + self.closing_lines:
            terminalreporter.section("goldens")
            for line in lines:
                terminalreporter.line(line)
