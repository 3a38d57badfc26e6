"""The controller is the process that hears of every test, and alone changes the goldens folder."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_numgold.check.context import Context
from pytest_numgold.compare.findings import Line
from pytest_numgold.errors import UsageError
from pytest_numgold.plugin import internals, standby, xdist
from pytest_numgold.plugin.failures import message_of
from pytest_numgold.plugin.options import as_usage_errors
from pytest_numgold.plugin.runtest import ATTRIBUTE
from pytest_numgold.plugin.session import Session, watchdog_of
from pytest_numgold.results import Check, TestError, TestRun
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.store.files import Staging
from pytest_numgold.store.layout import path_from

if TYPE_CHECKING:
    from pytest_numgold.compare.findings import Explanation
    from pytest_numgold.moved import MovedValues
    from pytest_numgold.moves.against import BaseCheck
    from pytest_numgold.moves.review import Reviewer
    from pytest_numgold.record.commit import Commit
    from pytest_numgold.store.writer import Writer
    from pytest_numgold.versions.interpreter import Interpreter

_NARROWING = {
    "keyword": "-k",
    "markexpr": "-m",
    "maxfail": "-x or --maxfail",
    "lf": "--lf",
    "stepwise": "--stepwise",
    "ignore": "--ignore",
    "ignore_glob": "--ignore-glob",
    "deselect": "--deselect",
    "setuponly": "--setup-only",
    "collectonly": "--collect-only",
    "pyargs": "--pyargs",
}


class Controller(Session):
    """This plugin takes the steps after the tests: the base, the causes, the commit, the report."""

    @as_usage_errors()
    def __init__(self, config: pytest.Config, context: Context) -> None:
        settings = context.settings
        _refuse_ranks(context)
        if settings.commits and not config.option.collectonly:
            context = replace(context, staging=Staging.inside(context.files.root))
        elif settings.reruns_failures or settings.review:
            context = replace(context, staging=Staging(watchdog_of(config).folder))
        super().__init__(config, context)
        self.writer: Writer | None = None
        self.base: BaseCheck | None = None
        self.commit: Commit | None = None
        self.explained: dict[str, Explanation] = {}
        self.moved: MovedValues | None = None
        self._reviewer: Reviewer | None = None
        self._logged: dict[tuple[str, str], internals.Logged] = {}
        self._collection_errors: dict[str, str] = {}
        self._closing_lines: list[str] = []

    @as_usage_errors()
    def begin(self) -> None:
        """Prepare the later steps. This loads NumPy, so it waits for the conftests' variables."""
        settings = self.settings
        self.base = self._find_base()
        if settings.review:
            from pytest_numgold.moves.review import Reviewer
            from pytest_numgold.plugin.watching import files_of_tests

            files = files_of_tests(self.config, self.context.root)
            self._reviewer = Reviewer(self.context, files, self._python(settings.review))
            self._reviewer.prepare(self.reruns())
        if (settings.commits or settings.prune) and not self.config.option.collectonly:
            from pytest_numgold.store.writer import Writer

            self.writer = Writer(self.context.files.root, self.context.staging)
            self.config.add_cleanup(self.writer.close)
            try:
                self.writer.open()
            except OSError as error:
                raise UsageError(f"can't write to {self.writer.root}: {error}") from None

    def _find_base(self) -> BaseCheck | None:
        if not (against := self.settings.against):
            return None
        from pytest_numgold.moves.against import BaseCheck

        python = self._python(against) if isinstance(against, str) else None
        return BaseCheck(self.context, python or against, self.reruns)

    def _python(self, base: str) -> Interpreter | None:
        from pytest_numgold.versions.interpreter import Interpreter, is_python

        if not is_python(path := self.context.start / Path(base).expanduser()):
            return None
        return Interpreter(
            path, base, self.context.root, self.config.stash[standby.FIRST_VARIABLES]
        )

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        xdist.configure_worker(node, self.context)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if output := xdist.output_of(node):
            self.runner.collection.merge(output.keys, output.files)
            self.late += output.late
            self.probed += output.probed
            self.interrupted |= output.interrupted
            self.ledger.staleness = self.ledger.staleness or output.staleness

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors[report.nodeid] = report.longreprtext.strip().rpartition("\n")[2]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        run, worker = vars(report).pop(ATTRIBUTE, None), getattr(report, "worker_id", "")
        if run:
            run = pickle.loads(run) if isinstance(run, bytes) else run
            run.worker = worker
            self.add(run)
        elif report.failed and report.when not in ("setup", "call", "teardown"):
            self.ledger.add_failure(report.nodeid, message_of(report))
        if self.base:
            logged = self._logged.setdefault((report.nodeid, worker), internals.Logged(self.config))
            logged.add(report)

    def finish(self, session: pytest.Session) -> None:
        super().finish(session)
        self._fail_late_threads()
        self._compare_with_base()
        self._find_causes(session)
        self._commit()
        self._handle_unused(session)

    def _fail_late_threads(self) -> None:
        if self.late and self.settings.strict:
            from pytest_numgold.check.gaps import LATE_THREAD
            from pytest_numgold.report.notices import strict_failure_text

            for origin in dict.fromkeys(self.late):
                self._log_error(*origin, text := strict_failure_text([LATE_THREAD]))
                self.ledger.add_failure(origin.nodeid, text)

    def _compare_with_base(self) -> None:
        if not self.base:
            return
        from pytest_numgold.report.notices import strict_failure_text

        runs = self.ledger.in_order()
        mismatches = {id(run): found for run, found in self.base.compare()}
        for run in runs:
            errors = [
                (x.text, self._shown(x.line), x.replaces) for x in mismatches.get(id(run), ())
            ]
            run.notices = [*run.notices, *chain(*run.tolerance_notices.values())]
            gaps = [notice for notice in run.notices if notice.is_gap]
            if gaps and self.settings.strict and run.passed and not errors:
                errors = [(strict_failure_text(gaps), None, None)]
            if errors:
                run.passed = run.skipped = False
                run.errors = [TestError(errors[0][0]), *run.errors]
                self._logged[run.nodeid, run.worker].fail(errors)

    def _shown(self, line: Line | None) -> tuple[str, int] | None:
        if line is None or author_of(line.file) is not Author.PROJECT:
            return None
        return path_from(Path.cwd(), Path(line.file)), line.number

    def _find_causes(self, session: pytest.Session) -> None:
        """Explain the failures and review the branch, as far as either was asked for."""
        reviewer = self._reviewer if session.testscollected else None
        if self.config.option.collectonly or not (self.settings.explain or reviewer):
            return
        from pytest_numgold.moves.collect import Collector
        from pytest_numgold.moves.explain import Explainer

        collector = Collector(self.ledger.in_order())
        if self.settings.explain:
            self.explained = Explainer(self.reruns(), self.base, collector).run()
        self.moved = reviewer.run(self.reruns(), collector) if reviewer else collector.result(None)
        self.reruns().delete_copies()
        if review := self.moved.review:
            session.testsfailed += review.has_failed(strict=self.settings.strict)
            if review.was_interrupted:
                raise KeyboardInterrupt

    def _commit(self) -> None:
        if not (self.writer and self.settings.commits):
            return
        from pytest_numgold.calibration.probed import Probed
        from pytest_numgold.record.commit import Commit

        probed = Probed()
        for share in self.probed:
            probed.update(share)
        self.commit = Commit(self.context, self.writer, probed, self.ledger.environments)
        self.commit.run(self.ledger.by_test())
        for run, error in self.commit.refusals:
            self._log_error(run.test, run.nodeid, f"golden not recorded: {error}")

    def _handle_unused(self, session: pytest.Session) -> None:
        if not self.context.has_goldens:
            return
        from pytest_numgold.unused.find import Facts
        from pytest_numgold.unused.prune import handle_unused

        checks = [check for run in self.ledger.in_order() for check in run.checks]
        if obstacle := self._obstacle_to_pruning(checks):
            if self.settings.prune:
                self._closing_lines.append(f"nothing pruned: this run {obstacle}")
            return
        collected = self.runner.collection.main
        devices = {"cpu", *(str(check.environment["device"]) for check in checks)}
        scopes = _scopes(self.config, self.context.root)
        facts = Facts(scopes, collected.files, collected.keys, devices)
        lines, failed = handle_unused(
            self.context, facts, self.writer if self.settings.prune else None
        )
        self._closing_lines += lines
        session.testsfailed += failed

    def _obstacle_to_pruning(self, checks: list[Check]) -> str | None:
        if narrowing := _narrowing(self.config):
            return narrowing
        if self._collection_errors:
            return "had a collection error"
        if self.stopped_early:
            return "stopped early"
        if any(check.move for check in checks):
            return "found goldens that may only have to be moved"
        return None

    def _log_error(self, key: str, nodeid: str, text: str) -> None:
        """Fail a test that has ended, so that the counts, the exit code and JUnit XML show it."""
        file, _, name = key.partition("::")
        report = pytest.TestReport(nodeid, (file, None, name), {}, "failed", text, "teardown")
        self.config.hook.pytest_runtest_logreport(report=report)

    def _results(self) -> list[TestRun]:
        from pytest_numgold.report.model import reported_runs

        late = []
        if self.late:
            from pytest_numgold.check.gaps import LATE_THREAD

            late = [(key, LATE_THREAD) for key in dict(self.late)]
        tests = self.ledger.by_test()
        ended = {run.nodeid for runs in tests.values() for run in runs}
        for nodeid, text in self.ledger.failures.items():
            if nodeid not in ended:  # its worker crashed
                errors = [TestError(text)]
                tests[nodeid] = [TestRun(test=nodeid, nodeid=nodeid, width=None, errors=errors)]
        return reported_runs(tests, late, self.explained)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not (path := self.settings.report):
            return
        from pytest_numgold.report.files import subtitle, write_report
        from pytest_numgold.report.model import Report, RunEnding

        commit, results = self.commit, self._results()
        review = self.moved.review if self.moved else None
        report = Report(
            title="Golden " + ("recording" if commit else "review" if review else "check"),
            subtitle=subtitle(self.context.root, results, review),
            results=results,
            changes=commit.changes if commit else [],
            refusals={run.golden: text for run, text in commit.refusals} if commit else {},
            moved=self.moved,
            is_strict=self.settings.strict,
            outcome=RunEnding(
                tests=len({run.nodeid for run in (*self.ledger.in_order(), *results)}),
                collection_errors=self._collection_errors,
                was_interrupted=self.interrupted
                or session.exitstatus == pytest.ExitCode.INTERRUPTED,
                stopped_early=self.stopped_early,
                has_failed=session.exitstatus != pytest.ExitCode.OK,
            ),
        )
        try:
            write_report(path, report)
            self._closing_lines.append(f"report: {path}")
        except OSError as error:
            self._closing_lines.append(f"can't write the report: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if lines := list(self._summary_lines()):
            terminalreporter.section("goldens")
            for line in lines:
                terminalreporter.line(line)
        if self.moved and self.moved.review:
            has_failed = self.moved.review.has_failed(strict=self.settings.strict)
            terminalreporter.section("review", red=has_failed, bold=has_failed)
            for line in self._move_lines():
                terminalreporter.line(line)

    def _move_lines(self) -> Iterator[str]:
        from pytest_numgold.report.moves import move_lines

        assert self.moved is not None
        return move_lines(self.moved, strict=self.settings.strict)

    def _summary_lines(self) -> Iterator[str]:
        runs = self.ledger.in_order()
        if self.late or self.explained or any(x.checks or x.notices or x.accuracies for x in runs):
            from pytest_numgold.report.summary import summary_lines

            yield from summary_lines(self._results(), self.explained, strict=self.settings.strict)
        if self.moved and not self.moved.review:
            yield from self._move_lines()
        if self.commit:
            yield from self.commit.summary_lines(verbose=self.config.option.verbose > 0)
        for width, pools in sorted(
            {(x.width, x.unresized_pools) for x in runs if x.unresized_pools}
        ):
            yield f"at width {width}, these pools couldn't follow: {pools}"
        if self.interrupted and self.writer and not self.commit:
            yield "nothing was written, since the run was interrupted"
        yield from self._closing_lines


def _refuse_ranks(context: Context) -> None:
    if context.owner.rank is not None and context.settings.calibrate:
        raise UsageError(
            "calibration reruns tests in other processes, which can't take a rank's place. "
            "Calibrate without the launcher, and here leave out --calibrate-goldens."
        )
    if context.owner.rank is not None and context.settings.explain:
        raise UsageError(
            "--golden-explain reruns tests in other processes, which can't take a rank's place. "
            "Run it without the launcher."
        )


def _narrowing(config: pytest.Config) -> str | None:
    used = [flag for name, flag in _NARROWING.items() if getattr(config.option, name, None)]
    if any("::" in argument for argument in config.args):
        used.append("node ids")
    return f"used {' and '.join(used)}, so it can't tell which goldens are unused" if used else None


def _scopes(config: pytest.Config, root: Path) -> list[str]:
    if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        return [""]
    paths = (Path(os.path.normpath(config.invocation_params.dir / x)) for x in config.args)
    return ["" if root.is_relative_to(path) else path_from(root, path) for path in paths]
