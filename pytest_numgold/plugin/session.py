"""Registers the plugins for each kind of process, and finishes its work after the tests."""

from __future__ import annotations

import gc
import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_numgold.check.context import Context, Role
from pytest_numgold.check.threads import Origin
from pytest_numgold.environment.fields import PROJECT, Environment
from pytest_numgold.errors import GoldenError
from pytest_numgold.plugin import internals, options, standby
from pytest_numgold.plugin.runtest import Runner
from pytest_numgold.plugin.widths import Widths
from pytest_numgold.results import Ledger, TestRun
from pytest_numgold.runtime.variables import usable_cores
from pytest_numgold.store.files import Files
from pytest_numgold.store.owners import Owner, launcher_rank

if TYPE_CHECKING:
    from pytest_numgold.calibration.probed import Probed
    from pytest_numgold.rerun.conditions import Invocation
    from pytest_numgold.rerun.reruns import Reruns
    from pytest_numgold.rerun.watchdog import Watchdog

_WATCHDOG: pytest.StashKey[Watchdog] = pytest.StashKey()
_FULL_COLLECTIONS_SPARED = 100


def register_plugins(config: pytest.Config) -> Runner:
    """Register the plugins that this process needs.

    Their order matters: of two hooks of one kind, that of the later plugin runs first.
    """
    context = _local_context(config)
    plugins: dict[str, object] = {}
    if server := config.stash.get(standby.SERVER, None):
        from pytest_numgold.rerun.remote import context_in

        role = Role.WORKER if server.job.reports else Role.CHILD
        context = context_in(server.job.folders, context, role, server.ask_for_files)
        runner = server.runner = Runner(config, context)
    else:
        from pytest_numgold.plugin.controller import Controller
        from pytest_numgold.plugin.xdist import Worker

        session_type = Worker if hasattr(config, "workerinput") else Controller
        session = session_type(config, context)
        runner = session.runner
        plugins = {
            "widths": Widths(config, context.settings, session.on_widths),
            "session": session,
        }
    if context.settings.review or (context.settings.explain and context.role is Role.CHILD):
        from pytest_numgold.plugin.watching import Watching

        if (
            context.settings.review and standby.GENERATORS not in config.stash
        ):  # a conftest has loaded this plugin
            standby.seed_generators(config)
        plugins["watching"] = Watching(config, runner.context)
    for name, plugin in ({"runner": runner, "collection": runner.collection} | plugins).items():
        config.pluginmanager.register(plugin, f"numgold-{name}")
    return runner


def _local_context(config: pytest.Config) -> Context:
    """Return the context that this process would use without a parent."""
    settings = options.read_settings(config)
    goldens = options.main_goldens(config)
    return Context(
        role=Role.CONTROLLER,
        settings=settings,
        root=goldens.root,
        owner=Owner(*goldens, launcher_rank()),
        files=Files(goldens.folder),
        staging=None,
        has_goldens=goldens.folder.is_dir(),
        start=config.invocation_params.dir,
        own_fields=cache(partial(_own_fields, config)),
    )


def _own_fields(config: pytest.Config) -> Environment:
    """Return the fields that the project adds to the environment through its hook."""
    __tracebackhide__ = True
    fields: Environment = {}
    for answer in config.hook.pytest_numgold_environment(config=config):
        if not isinstance(answer, Mapping):
            raise GoldenError(f"pytest_numgold_environment must return a dict, not {answer!r}")
        for name, value in answer.items():
            try:
                text = str(value) if isinstance(value, str) else json.dumps(value, sort_keys=True)
            except TypeError as error:
                raise GoldenError(f"pytest_numgold_environment's field {name!r}: {error}") from None
            fields[f"{PROJECT}{name}"] = text
    return fields


def watchdog_of(config: pytest.Config) -> Watchdog:
    """Return the watchdog of this run, which ends the children and deletes their folder."""
    from pytest_numgold.rerun.watchdog import Watchdog
    from pytest_numgold.runtime.scratch import scratch_folder

    if _WATCHDOG not in config.stash:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        folder = stack.enter_context(scratch_folder())
        config.stash[_WATCHDOG] = stack.enter_context(closing(Watchdog(folder)))
    return config.stash[_WATCHDOG]


class Session:
    """Does what the controller and xdist's workers have in common: either may run tests."""

    def __init__(self, config: pytest.Config, context: Context) -> None:
        self.config = config
        self.context = context
        self.settings = context.settings
        self.runner = Runner(config, context)
        self.ledger = Ledger()
        self.probed: list[Probed] = []
        self.late: list[Origin] = []  # tests whose threads asserted after they had ended
        self.interrupted = False
        self.stopped_early = False
        self._runs_tests = False
        self._reruns: Reruns | None = None
        self._probes = False

    def on_widths(self) -> None:
        """Get ready for tests at a width that a pool of this process can't follow."""
        from pytest_numgold.plugin.fixed_pools import FixedPools

        plugin = FixedPools(self.context, self.reruns)
        self.config.pluginmanager.register(plugin, "numgold-fixed-pools")

    def reruns(self) -> Reruns:
        """Return the one `Reruns` of this process, which starts at its first use."""
        from pytest_numgold.rerun.reruns import Reruns

        if self._reruns is None:
            watchdog = watchdog_of(self.config)
            self._reruns = Reruns(_invocation(self.config), self.context, self.ledger, watchdog)
            self.config.add_cleanup(self._reruns.close)
        return self._reruns

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._runs_tests = True  # unlike xdist's controller
        if self.settings.probes and self.context.staging and session.items:
            from pytest_numgold.rerun.probes import prepare_probes

            self._probes = True
            prepare_probes(self.reruns())
        if (self.settings.explain or self.settings.review) and self.context.role is Role.CONTROLLER:
            self.reruns().prepare_forks({})

    def add(self, run: TestRun) -> None:
        """Note a test that has ended."""
        self.ledger.add(run)
        if self._probes:
            from pytest_numgold.rerun.probes import prepare_probes

            prepare_probes(self.reruns(), run)

    # Outside other wrappers, so that the terminal has ended its line of progress.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self.begin()
        try:
            return (yield)
        except BaseException as error:
            self.stopped_early = True
            # pytest's own stops, as for -x, are subclasses.
            if type(error) is KeyboardInterrupt:
                self.interrupted = True
            _drop_frames_without_line(error)
            raise
        finally:
            if not self.interrupted:
                self._finish_unless_interrupted(session)

    def begin(self) -> None:
        """Prepare the run, once the tests are collected. A subclass may do so."""

    def _finish_unless_interrupted(self, session: pytest.Session) -> None:
        try:
            with _rare_full_collections():
                self.finish(session)
        except KeyboardInterrupt as error:
            self.interrupted = True
            _drop_frames_without_line(error)
            raise

    def finish(self, session: pytest.Session) -> None:
        """Take the last steps that belong to the process which ran the tests."""
        if self._reruns or self.settings.reruns_failures or self.settings.review:
            with suppress(Exception):
                internals.tear_down_fixtures(session)
        if self._reruns:
            self.late += self._reruns.late
        self.late += self.runner.threads.take_late(at_end=True)
        if self.settings.reruns_failures or self.settings.review:
            from pytest_numgold.versions.project import own_code

            if self._runs_tests and (own := own_code(self.context.root)):
                self.ledger.staleness = own.staleness()
        if self._probes:
            from pytest_numgold.rerun.probes import run_probes

            self.probed.append(run_probes(self.reruns()))


@contextmanager
def _rare_full_collections() -> Iterator[None]:
    """Spare the garbage collector most passes over the results, which all stay alive anyway."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old * _FULL_COLLECTIONS_SPARED)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _drop_frames_without_line(error: BaseException) -> None:
    """Drop the frames of a traceback that have no line, since pytest crashes on them.

    In Python 3.11, Ctrl-C leaves one at the end of some loops.
    """
    entry = error.__traceback__
    while entry and (inner := entry.tb_next):
        if inner.tb_lineno is None:
            entry.tb_next = inner.tb_next
        else:
            entry = inner


def _say(config: pytest.Config, line: str) -> None:
    """Print a line of progress."""
    terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and not hasattr(config, "workerinput"):
        writer = config.get_terminal_writer()
        if writer.width_of_current_line:
            writer.write("\n")
        writer.write(f"{line}\n", flush=True)


def _invocation(config: pytest.Config) -> Invocation:
    """Describe how this pytest was started, so that its children start in the same way."""
    from pytest_numgold.rerun.conditions import Invocation

    worker = getattr(config, "workerinput", {})
    # pytest-randomly would draw another seed in each process.
    seed = worker.get("randomly_seed", getattr(config.option, "randomly_seed", None))
    no_coverage = ["--no-cov"] if hasattr(config.option, "no_cov") else []
    return Invocation(
        arguments=[*no_coverage, *map(str, config.invocation_params.args)],
        folder=config.invocation_params.dir,
        variables=config.stash[standby.FIRST_VARIABLES],
        options={"randomly_seed": seed} if isinstance(seed, int) else {},
        basetemp=partial(internals.basetemp, config),
        cache=lambda name: config.cache.mkdir(name) if hasattr(config, "cache") else None,
        say=partial(_say, config),
        cores=max(1, usable_cores() // worker.get("workercount", 1)),
    )
