"""The process that hears every outcome, and alone changes the goldens folder."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_numgold.golden.context import Context
from pytest_numgold.plugin.census import Census
from pytest_numgold.plugin.options import Settings
from pytest_numgold.plugin.outcome import ATTRIBUTE, Ledger, Outcome

if TYPE_CHECKING:
    from pytest_numgold.plugin.committing import Commits
    from pytest_numgold.store.writer import Writer


class Controller:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        context: Context,
        census: Census,
        writer: Writer | None,
    ) -> None:
        self.config, self.settings, self.context = config, settings, context
        self.census, self.writer = census, writer
        self.ledger = Ledger()
        self.commits: Commits | None = None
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

        brief_worker(node, self.context)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if facts := getattr(node, "workeroutput", {}).get(ATTRIBUTE):
            self.census.merge(*facts)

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
            self.ledger.add_crash(report.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        cancelled = False
        try:
            return (yield)
        except BaseException:
            self.trouble = self.trouble or "stopped early"
            cancelled = not (session.shouldfail or session.testsfailed)
            raise
        finally:
            self._finish(session, cancelled)

    def _finish(self, session: pytest.Session, cancelled: bool) -> None:
        tests = self.ledger.by_test()
        if self.writer and self.settings.policy.stages:
            from pytest_numgold.plugin.committing import Commits

            self.commits = Commits(self.config, self.settings, self.writer)
            self.commits.run(tests, self.ledger.environments, may_probe=not cancelled)
            tests = {key: runs for key, runs in tests.items() if key not in self.commits.refusals}
        if self.context.has_goldens:
            from pytest_numgold.plugin.pruning import handle_unused

            pruner = self.writer if self.settings.prune else None
            self.closing_lines = handle_unused(
                session, self.settings, self.census, tests, pruner, self.trouble
            )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if path := self.settings.report:
            from pytest_numgold.plugin.reporting import write_report

            try:
                write_report(path, self.ledger.by_test(), self.commits)
                self.closing_lines.append(f"report: {path}")
            except OSError as error:
                self.closing_lines.append(f"can't write the report: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        tests = self.ledger.by_test()
        runs = [run for each in tests.values() for run in each]
        lines: list[str] = []
        if any(run.checks for run in runs):
            from pytest_numgold.plugin.reporting import results_of
            from pytest_numgold.report.summary import check_lines

            lines += check_lines(results_of(tests))
        if self.commits:
            lines += self.commits.summary_lines()
        for width, pools in sorted({(x.width, x.stragglers) for x in runs if x.stragglers}):
            lines.append(f"at width {width}, these pools stayed put: {pools}")
        if lines := lines + self.closing_lines:
            terminalreporter.section("goldens")
            for line in lines:
                terminalreporter.line(line)
