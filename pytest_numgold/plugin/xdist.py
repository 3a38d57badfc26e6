"""What xdist's controller and its workers tell each other. xdist carries only builtin types."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_numgold.check.context import Context, Role
from pytest_numgold.check.threads import Origin
from pytest_numgold.plugin.runtest import ATTRIBUTE
from pytest_numgold.plugin.session import Session

if TYPE_CHECKING:
    from pytest_numgold.calibration.probes import Probed


class WorkerOutput(NamedTuple):
    keys: set[str]  # that it collected
    files: set[str]
    late: list[Origin]
    probed: "Sequence[Probed]"
    interrupted: bool
    staleness: str | None


def configure_worker(node: Any, context: Context) -> None:
    from pytest_numgold.rerun.remote import answer, folders_of

    spec, channel = node.gateway.spec, None
    if not spec.popen or spec.chdir or spec.via:
        if isinstance(context.settings.against, str):
            raise pytest.UsageError(
                "--golden-against with a revision or a Python needs local workers"
            )
        if context.settings.review:
            raise pytest.UsageError("--golden-review needs local workers")
        channel = node.gateway.newchannel()
        channel.setcallback(lambda request: channel.send(answer(context, *request)))
    folders = folders_of(context)._replace(is_remote=channel is not None)
    node.workerinput[ATTRIBUTE] = tuple(folders), channel


def output_of(node: Any) -> WorkerOutput | None:
    """None for a worker that crashed."""
    content = getattr(node, "workeroutput", {}).get(ATTRIBUTE)
    return pickle.loads(content) if content else None


class Worker(Session):
    def __init__(self, config: Any, local: Context) -> None:
        from pytest_numgold.rerun.remote import Folders, context_in

        given, channel = config.workerinput[ATTRIBUTE]
        folders = Folders(*given)
        if folders.is_remote:
            # xdist copies a project into a subfolder, and without an ini file pytest can't tell.
            copied = config.invocation_params.dir / Path(folders.root).name
            root = local.root if config.inipath else copied if copied.is_dir() else config.rootpath
            folders = folders._replace(root=str(root))

        def ask(request: tuple[Any, ...]) -> Any:
            channel.send(request)
            return channel.receive()

        super().__init__(config, context_in(folders, local, Role.WORKER, ask))
        self._output = config.workeroutput

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if run := getattr(report, ATTRIBUTE, None):
            self.add(run)
            setattr(report, ATTRIBUTE, pickle.dumps(run))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        collected = self.runner.collection.main
        output = WorkerOutput(
            keys=collected.keys,
            files=collected.files,
            late=self.late,
            probed=self.probed,
            interrupted=self.interrupted,
            staleness=self.ledger.staleness,
        )
        self._output[ATTRIBUTE] = pickle.dumps(output)
