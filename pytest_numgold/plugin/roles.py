"""The context and the plugins of each kind of process."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import pytest

from pytest_numgold.golden.context import Context, Role
from pytest_numgold.plugin import startup
from pytest_numgold.plugin.cases import Families
from pytest_numgold.plugin.configured import Settings
from pytest_numgold.plugin.controller import Controller
from pytest_numgold.plugin.matrix import Matrix
from pytest_numgold.plugin.own_fields import own_fields
from pytest_numgold.plugin.runner import Runner
from pytest_numgold.store.files import Files
from pytest_numgold.store.owners import Owner, launcher_rank

Plugins = dict[str, object]


def plugins_for(config: pytest.Config, settings: Settings) -> Plugins:
    local = Context(
        Role.CONTROLLER,
        settings.policy,
        settings.home.root,
        Owner(*settings.home, launcher_rank()),
        Files(settings.home.folder),
        staging=None,
        has_goldens=settings.home.folder.is_dir(),
        start=config.invocation_params.dir,
        own_fields=cache(partial(own_fields, config)),
    )
    if startup.SERVER in config.stash:
        return _child(config, settings, local)
    return (_worker if hasattr(config, "workerinput") else _controller)(config, settings, local)


def _controller(config: pytest.Config, settings: Settings, context: Context) -> Plugins:
    if settings.policy.probes and context.owner.rank is not None:
        raise pytest.UsageError(
            "calibration reruns tests in other processes, which can't take a rank's place. "
            "Calibrate without the launcher, and here leave out --calibrate-goldens or pass "
            "-o golden_calibrate=false."
        )
    if settings.policy.explain and context.owner.rank is not None:
        raise pytest.UsageError(
            "--golden-explain reruns tests in other processes, which can't take a rank's place. "
            "Run it without the launcher."
        )
    writer = None
    if (settings.policy.stages or settings.prune) and not config.option.collectonly:
        from pytest_numgold.store.writer import Writer

        writer = Writer(settings.home.folder)
        context = replace(context, staging=writer.staging if settings.policy.stages else None)
    base = None
    if isinstance(settings.against, str):
        from pytest_numgold.plugin.base import find_base

        base = find_base(config, context, settings.against)
    runner = Runner(config, settings, context)
    afterwards = _afterwards(runner)
    controller = Controller(runner, writer, base, afterwards)
    return _running_tests(runner, base) | {"controller": controller} | afterwards


def _worker(config: pytest.Config, settings: Settings, local: Context) -> Plugins:
    from pytest_numgold.plugin.remote import Worker, worker_base, worker_context

    context = worker_context(config, local)
    runner = Runner(config, settings, context)
    worker = {"worker": Worker(config, runner.census, runner.strays)}
    return _running_tests(runner, worker_base(config)) | worker | _afterwards(runner)


def _child(config: pytest.Config, settings: Settings, local: Context) -> Plugins:
    from pytest_numgold.plugin.remote import briefed

    server = config.stash[startup.SERVER]
    job = server.job
    runner = Runner(
        config, settings, briefed(local, job.role, job.brief, server.link.ask_for_files)
    )
    baseline = _baseline(runner, job.base) if job.role is Role.WORKER else {}
    return {"runner": runner, "families": Families(), "census": runner.census, **baseline}


def _running_tests(runner: Runner, base: Any) -> Plugins:
    """Of two hooks of one kind, that of the later plugin runs first."""
    return {
        "runner": runner,
        "families": Families(),
        "census": runner.census,
        "matrix": Matrix(runner.config, runner.settings, partial(_delegate, runner, base)),
        **_baseline(runner, base),
    }


def _delegate(runner: Runner, base: Any) -> None:
    from pytest_numgold.plugin.delegation import Delegation

    runner.config.pluginmanager.register(Delegation(runner, base), "numgold-delegation")


def _afterwards(runner: Runner) -> Plugins:
    plugins: Plugins = {}
    if runner.context.policy.probes and runner.context.staging:
        from pytest_numgold.plugin.probing import Probing

        plugins["probing"] = Probing(runner.config, runner.context)
    if runner.context.policy.explain:
        from pytest_numgold.plugin.explaining import Explaining

        plugins["explaining"] = Explaining(runner.config, runner.context)
    return plugins


def _baseline(runner: Runner, base: Any) -> Plugins:
    if runner.settings.against is None:
        return {}
    from pytest_numgold.plugin.baselines import FromReport, FromRevision

    return {"baseline": FromRevision(runner, base) if base else FromReport(runner)}
