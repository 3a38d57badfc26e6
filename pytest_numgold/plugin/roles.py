"""The context and the plugins of each kind of process."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest

from pytest_numgold.golden.context import Context, Role
from pytest_numgold.plugin import startup
from pytest_numgold.plugin.census import Census
from pytest_numgold.plugin.controller import Controller
from pytest_numgold.plugin.matrix import Matrix
from pytest_numgold.plugin.options import Settings
from pytest_numgold.plugin.own_fields import own_fields
from pytest_numgold.plugin.runner import Runner
from pytest_numgold.store.files import Files
from pytest_numgold.store.owners import Owner, launcher_rank

Plugins = dict[str, object]


def plugins_for(config: pytest.Config, settings: Settings) -> Plugins:
    local = Context(
        Role.CONTROLLER,
        settings.policy,
        settings.root,
        Owner(settings.root, settings.golden_dir, launcher_rank()),
        Files(settings.golden_dir),
        staging=None,
        has_goldens=settings.golden_dir.is_dir(),
        command_finds_goldens=_runs_plainly(config, settings),
        own_fields=cache(partial(own_fields, config)),
    )
    if startup.PROBE_JOB in config.stash:
        return _child(config, settings, local)
    return (_worker if hasattr(config, "workerinput") else _controller)(config, settings, local)


def _runs_plainly(config: pytest.Config, settings: Settings) -> bool:
    """From the root, and with the settings of the usual file."""
    overrides = config.option.override_ini or ()
    moved = config.option.inifilename or any(x.startswith("golden_dir") for x in overrides)
    return config.invocation_params.dir == settings.root and not moved


def _controller(config: pytest.Config, settings: Settings, context: Context) -> Plugins:
    writer = None
    if (settings.policy.stages or settings.prune) and not config.option.collectonly:
        from pytest_numgold.store.writer import Writer

        writer = Writer(settings.golden_dir)
        context = replace(context, staging=writer.staging if settings.policy.stages else None)
    census, runner = Census(context), Runner(config, settings, context)
    return {
        "runner": runner,
        "census": census,
        "matrix": Matrix(config, settings),
        "controller": Controller(runner, census, writer),
    }


def _worker(config: pytest.Config, settings: Settings, local: Context) -> Plugins:
    from pytest_numgold.plugin.remote import Worker, worker_context

    context = worker_context(config, local)
    census, runner = Census(context), Runner(config, settings, context)
    return {
        "runner": runner,
        "census": census,
        "matrix": Matrix(config, settings),
        "worker": Worker(config, census, runner.strays),
    }


def _child(config: pytest.Config, settings: Settings, local: Context) -> Plugins:
    from pytest_numgold.plugin.child.probe import Probe, read_job

    job = read_job(config.stash[startup.PROBE_JOB])
    context = replace(local, role=Role.CHILD, root=Path(job.root), staging=Files(Path(job.staging)))
    return {
        "runner": Runner(config, settings, context),
        "matrix": Matrix(config, settings, only_width=1),
        "probe": Probe(job),
    }
