"""Carries messages between xdist's controller and its workers. xdist takes only builtin types."""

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
    from pytest_numgold.calibration.probed import Probed


class WorkerOutput(NamedTuple):
    """A worker sends this to the controller at its end."""

    keys: set[str]  # that it collected
    files: set[str]
    late: list[Origin]
    probed: "Sequence[Probed]"
    interrupted: bool
    staleness: str | None


def configure_worker(node: Any, context: Context) -> None:
    """Tell a new worker its folders. A remote one gets a channel to ask for files."""
    from pytest_numgold.rerun.remote import answer, folders_of

    spec = node.gateway.spec
    channel = None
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
    """Return what a worker sent at its end, or None if it crashed."""
    content = getattr(node, "workeroutput", {}).get(ATTRIBUTE)
    return pickle.loads(content) if content else None


class Worker(Session):
    """Runs the session of one xdist worker, and pickles its results for the controller."""

    def __init__(self, config: Any, local: Context) -> None:
        from pytest_numgold.rerun.remote import Folders, context_in

        given, channel = config.workerinput[ATTRIBUTE]
        folders = Folders(*given)
        if folders.is_remote:
            # xdist copies a project into a subfolder, and without an ini file pytest can't tell.
            copied = config.invocation_params.dir / Path(folders.root).name
            if config.inipath:
                root = local.root
            elif copied.is_dir():
                root = copied
            else:
                root = config.rootpath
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
