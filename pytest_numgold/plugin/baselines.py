"""Where `--golden-against` gets the base's results: from its source, or from a report."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import msgspec
import pytest

from pytest_numgold.compare.records import GoldenRevision
from pytest_numgold.environment.fields import environment_id
from pytest_numgold.environment.matching import drift, lasting_fields
from pytest_numgold.errors import GitError, GoldenError
from pytest_numgold.golden.against import Baseline, BaseRun, BaseValue, other_environment_text
from pytest_numgold.plugin.base import REPORT_FORM, Base
from pytest_numgold.plugin.child.messages import Result, Task, Trouble
from pytest_numgold.plugin.child.process import Child
from pytest_numgold.plugin.delegation import RESULT, task_for
from pytest_numgold.plugin.runner import BASELINE, Runner
from pytest_numgold.report.json import read_report
from pytest_numgold.store.files import Files, Staging
from pytest_numgold.store.folder import Folder, Golden
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.staged import StagedCapture

__tracebackhide__ = True

_RERUNS = 2


class _Computed(msgspec.Struct):
    """One run of a test at the base, as it is cached."""

    key: str = ""
    observations: list[StagedCapture] = []
    goldens: dict[str, GoldenRevision | None] = {}
    problem: str | None = None
    refusal: str | None = None


class FromRevision:
    """A first process runs only the tests that have goldens.

    Where bits differ, further ones catch up on every test that ran here before, since the
    difference may come from state that those left behind.
    """

    def __init__(self, runner: Runner, base: Base) -> None:
        self.config, self.runner, self.base = runner.config, runner, base
        self._history: list[Task] = []
        self._caught_up = [0] * _RERUNS

    @cached_property
    def _cache(self) -> Staging:
        environment = lasting_fields(self.runner.context.environment(set()))
        folder = self.base.cache(self.config) / environment_id(environment)
        folder.mkdir(parents=True, exist_ok=True)
        return Staging(folder)

    @cached_property
    def _children(self) -> list[Child]:
        self.base.check_out()
        tree, context = self.base.tree, self.runner.context
        # Goldens outside the repository have no older version.
        goldens = tree.place_of(context.files.root)
        files = Files(goldens if goldens != context.files.root else tree.scratch / "goldens")
        context = replace(
            context, root=tree.place_of(context.root), files=files, staging=self._cache
        )
        return [Child(self.config, context, tree=tree) for _ in range(1 + _RERUNS)]

    # Outside other plugins' wrappers, so that the base doesn't count towards a timeout.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if RESULT not in item.stash:
            self._history.append(task := task_for(item, nextitem, self.runner))
            run = cache(lambda number: self._rerun(number) if number else self._first_run(task))
            with suppress(TypeError, ValueError):  # the test's setup will raise it again
                collected, case = self.runner.census.locate(item)
                if collected.context.files.size(manifest_path(case.golden)):
                    run(0)

            def runs() -> Iterator[BaseRun]:
                return (self._usable(run(number)) for number in range(1 + _RERUNS))

            item.stash[BASELINE] = Baseline(self.base.label, runs)
            try:
                return (yield)
            finally:
                del item.stash[BASELINE]
        return (yield)

    def _first_run(self, task: Task) -> _Computed:
        with suppress(OSError, msgspec.MsgspecError), self._cache.open(_file(task)) as file:
            return msgspec.json.decode(file.read(), type=_Computed)
        try:
            return self._keep(task, self._children[0].run(task))
        except GitError as error:
            return _Computed(refusal=str(error))

    def _rerun(self, number: int) -> _Computed:
        for task in self._history[self._caught_up[number - 1] :]:
            result = self._children[number].run(task)
        self._caught_up[number - 1] = len(self._history)
        return self._keep(task, result)

    def _keep(self, task: Task, result: Result) -> _Computed:
        if result.trouble is Trouble.WRONG_CODE:
            return _Computed(refusal=result.details)
        computed = _Computed()
        if outcome := result.outcome:
            stamps = {check.name: check.golden for check in outcome.checks}
            computed = _Computed(outcome.golden, outcome.observations, stamps)
        if result.trouble in (None, Trouble.ABSENT):
            self._cache.write(_file(task), [msgspec.json.encode(computed)])
        else:
            computed.problem = result.details
        return computed

    def _usable(self, computed: _Computed) -> BaseRun:
        if refusal := self.base.tree.unexportable_code() or computed.refusal:
            problem = f"--golden-against can't run the code of {self.base.label}: {refusal}"
            raise GoldenError(f"{problem}\n{REPORT_FORM}")
        folder, path = Folder(self._cache), manifest_path(computed.key)
        values = {
            x.name: BaseValue(
                x.digests, x.environment, computed.goldens[x.name], Golden(x.entry, folder, path)
            )
            for x in computed.observations
        }
        return BaseRun(values, computed.problem)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            with ExitStack() as stack:
                for child in vars(self).get("_children", ()):
                    stack.callback(child.finish)


def _file(task: Task) -> str:
    return f"{manifest_path(task.test)}.{task.width}"


class FromReport:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.path = runner, Path(runner.settings.against or "")
        try:
            self._tests = read_report(self.path.read_bytes())
        except (OSError, ValueError) as error:
            raise pytest.UsageError(
                f"--golden-against can't read {self.path} as a --golden-report: {error}"
            ) from None

    def pytest_sessionstart(self) -> None:
        here = lasting_fields(self.runner.context.environment(set()))
        checks = (
            x for widths in self._tests.values() for run in widths.values() for x in run.checks
        )
        if not (any_check := next(checks, None)):
            raise pytest.UsageError(f"--golden-against: {self.path} holds no golden check")
        if changes := drift(any_check.environment, here):
            raise pytest.UsageError(other_environment_text(self.path.name, changes))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        task = task_for(item, None, self.runner)
        item.stash[BASELINE] = Baseline(self.path.name, lambda: iter([self._run_of(task)]))
        return (yield)

    def _run_of(self, task: Task) -> BaseRun:
        widths = self._tests.get(task.test, {})
        # One at another width gets as far as the comparison of environments, which refuses it.
        if not (run := widths.get(task.width) or next(iter(widths.values()), None)):
            return BaseRun({})
        values = {x.name: BaseValue(x.digests, x.environment, x.golden, None) for x in run.checks}
        return BaseRun(values, None if run.passed else "it failed in the report")
