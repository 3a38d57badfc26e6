"""Work that the process which ran some tests does on them once they have all run."""

from collections.abc import Generator

import msgspec
import pytest

from pytest_numgold.golden.context import Context
from pytest_numgold.plugin.outcome import ATTRIBUTE, Outcome


class Afterwards:
    """Under xdist each worker does its share, and sends what it `found` to the controller."""

    found: object

    def __init__(self, config: pytest.Config, context: Context) -> None:
        self.config, self.context = config, context
        self.history: list[Outcome] = []

    def work(self) -> None:
        raise NotImplementedError

    def merge(self, found: object) -> None:
        raise NotImplementedError

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome = getattr(report, ATTRIBUTE, None)
        if outcome and not hasattr(report, "node"):  # which marks the report of a worker
            is_plain = isinstance(outcome, dict)
            self.history.append(Outcome.from_builtins(outcome) if is_plain else outcome)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
        except session.Failed:
            self.work()
            raise
        self.work()
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput[self._key] = msgspec.to_builtins(self.found)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        if found := getattr(node, "workeroutput", {}).get(self._key):
            self.merge(found)

    @property
    def _key(self) -> str:
        return f"{ATTRIBUTE}-{type(self).__name__}"
