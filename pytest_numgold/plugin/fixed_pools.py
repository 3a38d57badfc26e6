"""Runs a test in a fresh process, if a thread pool of this one can't follow its width."""

import builtins
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from warnings import WarningMessage

import pytest

from pytest_numgold.check.context import Context
from pytest_numgold.plugin import internals
from pytest_numgold.plugin.collection import key_of
from pytest_numgold.plugin.runtest import ATTRIBUTE
from pytest_numgold.plugin.widths import PLANNED_WIDTHS, SELECTED_WIDTHS, WIDTH
from pytest_numgold.results import TestRun
from pytest_numgold.runtime.fixed import can_follow

if TYPE_CHECKING:
    from pytest_numgold.rerun.protocol import Rerun
    from pytest_numgold.rerun.reruns import Reruns

# The test hasn't run here, so nothing says how long it should take.
_GRACE_SECONDS = 3600


class FixedPools:
    """Sends such tests to a child, and logs the child's reports as if they were made here."""

    def __init__(self, context: Context, reruns: Callable[[], "Reruns"]) -> None:
        self._context = context
        self._reruns = reruns
        self._rerun: Rerun | None = None
        self._has_child = False

    # Outside other plugins' wrappers, whose timeouts the child applies on its own.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_run_elsewhere(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        width = item.stash.get(WIDTH, None)
        # A second process can't take a rank's place in its group.
        if width and self._context.owner.rank is None and not can_follow(width):
            with suppress(Exception):
                internals.tear_down_fixtures(item.session)
            self._has_child = True
            self._rerun = self._run(item, nextitem, width)
        return (yield)

    def _run(self, item: pytest.Item, nextitem: pytest.Item | None, width: int) -> "Rerun":
        """Run one test in the child, which keeps the fixtures that the next one shares."""
        from pytest_numgold.rerun.conditions import Conditions
        from pytest_numgold.rerun.protocol import Status

        reruns = self._reruns()
        root = self._context.root
        following = None
        if nextitem is not None and nextitem.stash.get(WIDTH, None) == width:
            following = key_of(nextitem, root)
        seconds = reruns.ledger.slowest
        test = TestRun(test=key_of(item, root), nodeid=item.nodeid, width=width, seconds=seconds)
        conditions = Conditions(replica=0, reports=True, grace=_GRACE_SECONDS)
        [rerun] = reruns.run([test], conditions, following)
        if item.config.option.capture in ("no", "tee-sys"):
            sys.stdout.write(rerun.output)
        if rerun.status is Status.INTERRUPTED:
            raise KeyboardInterrupt
        if rerun.status is Status.EXITED:
            pytest.exit(rerun.details, rerun.exit_code)
        return rerun

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if self._rerun is None:
            return None
        rerun = self._rerun
        self._rerun = None
        hook = item.ihook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in _reports(rerun, item) or _failure_reports(rerun, item):
            hook.pytest_runtest_logreport(report=report)
        for message, name, file, line in rerun.warnings:
            category = getattr(builtins, name, None) or type(name, (UserWarning,), {})
            warning = WarningMessage(category(message), category, file, line)
            details = {"when": "runtest", "nodeid": item.nodeid, "location": None}
            hook.pytest_warning_recorded.call_historic(
                kwargs={"warning_message": warning, **details}
            )
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    # Inside other wrappers, so that coverage sees all that the child did.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except KeyboardInterrupt as stop:
            # After Ctrl-C the child is stopped, and not asked. pytest's own stops are subclasses.
            if type(stop) is KeyboardInterrupt:
                self._has_child = False
            raise
        finally:
            if self._has_child:
                self._reruns().finish()


def _reports(rerun: "Rerun", item: pytest.Item) -> list[pytest.TestReport]:
    """Return the child's reports, with what it doesn't know: the selection and xdist's id."""
    config = item.config
    reports = [
        config.hook.pytest_report_from_serializable(config=config, data=x | {"nodeid": item.nodeid})
        for x in rerun.reports
    ]
    if run := rerun.run:
        run.nodeid = item.nodeid
        run.selected_widths = item.stash[SELECTED_WIDTHS]
        run.planned_widths = item.stash[PLANNED_WIDTHS]
        setattr(reports[-1], ATTRIBUTE, run)
    return reports


def _failure_reports(rerun: "Rerun", item: pytest.Item) -> list[pytest.TestReport]:
    """Make up the reports of a test for which the child gave none."""
    test: Any = (item.nodeid, item.location, dict.fromkeys(item.keywords, 1))
    text = f"this width needs a fresh process, but {rerun.details}"
    phases: Any = (
        ("passed", None, "setup"),
        ("failed", text, "call"),
        ("passed", None, "teardown"),
    )
    return [pytest.TestReport(*test, *phase) for phase in phases]
