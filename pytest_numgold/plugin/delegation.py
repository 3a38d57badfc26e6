"""Tests at a width that a pool of this process can't follow run in a fresh one."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from warnings import WarningMessage

import pytest

from pytest_numgold.golden.context import Role
from pytest_numgold.plugin import internals
from pytest_numgold.plugin.keys import key_of
from pytest_numgold.plugin.matrix import PLANNED_WIDTHS, SELECTED_WIDTHS, WIDTH
from pytest_numgold.plugin.outcome import ATTRIBUTE
from pytest_numgold.plugin.runner import Runner
from pytest_numgold.runtime.fixed import can_follow

if TYPE_CHECKING:
    from pytest_numgold.plugin.child.messages import Result, Task
    from pytest_numgold.plugin.child.process import Child

RESULT: pytest.StashKey[Result] = pytest.StashKey()


def task_for(item: pytest.Item, nextitem: pytest.Item | None, runner: Runner) -> Task:
    from pytest_numgold.plugin.child.messages import Task

    root, width = runner.context.root, item.stash.get(WIDTH, None)
    goes_on = nextitem is not None and nextitem.stash.get(WIDTH, None) == width
    return Task(key_of(item, root), width, key_of(nextitem, root) if nextitem and goes_on else None)


class Delegation:
    def __init__(self, runner: Runner, base: Any) -> None:
        self.config, self.runner, self.base = runner.config, runner, base
        self._child: Child | None = None

    # Outside other plugins' wrappers, whose timeouts the child applies on its own.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_run_elsewhere(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        width = item.stash.get(WIDTH, None)
        # A second process can't take a rank's place in its group.
        if width and self.runner.context.owner.rank is None and not can_follow(width):
            with suppress(Exception):
                internals.tear_down_fixtures(item.session)
            item.stash[RESULT] = self._run(task_for(item, nextitem, self.runner))
        return (yield)

    def _run(self, task: Task) -> Result:
        from pytest_numgold.plugin.child.messages import Trouble
        from pytest_numgold.plugin.child.process import Child

        if not self._child:
            self._child = Child(self.config, self.runner.context, Role.WORKER, base=self.base)
        result = self._child.run(task)
        if self.config.option.capture in ("no", "tee-sys"):
            sys.stdout.write(self._child.new_output())
        if result.trouble is Trouble.INTERRUPTED:
            raise KeyboardInterrupt
        if result.trouble is Trouble.EXITED:
            pytest.exit(result.details, result.observed)
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if RESULT not in item.stash:
            return None
        result, hook = item.stash[RESULT], item.ihook
        del item.stash[RESULT]
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for data in result.reports:
            hook.pytest_runtest_logreport(report=self._report(data, item))
        if result.trouble:
            text = f"this width needs a fresh process, but {result.details}"
            keywords = dict.fromkeys(item.keywords, 1)
            for when, outcome in (("setup", "passed"), ("call", "failed"), ("teardown", "passed")):
                problem = text if outcome == "failed" else None
                facts: Any = (item.nodeid, item.location, keywords, outcome, problem, when)
                hook.pytest_runtest_logreport(report=pytest.TestReport(*facts))
        for message, name, file, line in result.warnings:
            category = getattr(builtins, name, None) or type(name, (UserWarning,), {})
            warning = WarningMessage(category(message), category, file, line)
            details = {"when": "runtest", "nodeid": item.nodeid, "location": None}
            hook.pytest_warning_recorded.call_historic(
                kwargs={"warning_message": warning, **details}
            )
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _report(self, data: dict[str, Any], item: pytest.Item) -> pytest.TestReport:
        """The child knows nothing of the selection, or of what xdist adds to an id."""
        if outcome := data.get(ATTRIBUTE):
            outcome["nodeid"] = item.nodeid
            outcome["selected_widths"] = item.stash[SELECTED_WIDTHS]
            outcome["planned_widths"] = item.stash[PLANNED_WIDTHS]
        report: pytest.TestReport = self.config.hook.pytest_report_from_serializable(
            config=self.config, data=data | {"nodeid": item.nodeid}
        )
        return report

    # Inside other wrappers, so that coverage and the recording see all that the child did.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if self._child:
                self._child.finish()
                for origin in self._child.late:
                    self.runner.strays.note_late(origin)
