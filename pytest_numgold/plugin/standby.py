"""Sets variables early in every run of pytest, and waits for the first sign of a golden.

Most runs use none, so the rest of the plugin loads only then.
"""

import os
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from pytest_numgold.plugin import options
from pytest_numgold.plugin.options import read_widths
from pytest_numgold.runtime.start import before_assertions, process_start, starting_now
from pytest_numgold.runtime.variables import (
    CUBLAS_WORKSPACE,
    SHARED_GPU,
    cuda_started,
    variables_set,
)
from pytest_numgold.store.layout import Layout

if TYPE_CHECKING:
    from pytest_numgold.plugin.runtest import Runner
    from pytest_numgold.plugin.server import Server
    from pytest_numgold.runtime.generators import Generators

# In a child process, this is the plugin that takes the parent's requests.
SERVER: "pytest.StashKey[Server]" = pytest.StashKey()
# These are the environment variables before any conftest has changed them.
FIRST_VARIABLES = pytest.StashKey[dict[str, str]]()
GENERATORS: "pytest.StashKey[Generators]" = pytest.StashKey()


def prepare_process(config: pytest.Config) -> None:
    """Set the variables that libraries read as they load, before any conftest imports them."""
    config.stash[FIRST_VARIABLES] = dict(os.environ)
    widths = read_widths(config, config.known_args_namespace.widths)
    if SERVER in config.stash and (first := config.stash[SERVER].job.width):
        widths = (first, *widths)
    if widths:
        from pytest_numgold.runtime.fixed import startup_variables

        set_until_exit(config, startup_variables(widths))
    _reserve_cublas_workspace(config)
    if options.may_rerun(config) and SHARED_GPU.keys().isdisjoint(os.environ):
        set_until_exit(config, SHARED_GPU)
    _remember_start(config)
    if config.known_args_namespace.golden_review is not None:
        seed_generators(config)


def seed_generators(config: pytest.Config) -> None:
    """Seed the global random generators until pytest ends, as a review needs."""
    from pytest_numgold.runtime.generators import Generators

    config.stash[GENERATORS] = Generators()
    stack = ExitStack()
    stack.enter_context(config.stash[GENERATORS].seeded())
    config.add_cleanup(stack.close)


def _reserve_cublas_workspace(config: pytest.Config) -> None:
    """Give cuBLAS its fixed workspace.

    Every run does so. The workspace changes bits, so it can't depend on whether a deterministic
    test is selected.
    """
    if CUBLAS_WORKSPACE.keys().isdisjoint(os.environ) and not cuda_started():
        set_until_exit(config, CUBLAS_WORKSPACE)


def _remember_start(config: pytest.Config) -> None:
    stack = ExitStack()
    stack.enter_context(starting_now())
    config.add_cleanup(stack.close)
    config.pluginmanager.register(_StartForWorkers(), "numgold-start")


class _StartForWorkers:
    """Tells xdist's workers how this process started.

    xdist's workers inherit what the first conftests have set, and must see through it.
    """

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        set_until_exit(session.config, process_start().for_children())


def set_until_exit(config: pytest.Config, variables: dict[str, str]) -> None:
    """Set environment variables until pytest ends."""
    stack = ExitStack()
    stack.enter_context(variables_set(variables))
    config.add_cleanup(stack.close)


def activate(config: pytest.Config) -> "Runner":
    """Load and register the rest of the plugin."""
    from pytest_numgold.plugin.session import register_plugins

    return register_plugins(config)


def is_needed_from_the_start(config: pytest.Config) -> bool:
    """Tell whether a flag, a goldens folder or this kind of process needs the whole plugin."""
    return (
        options.is_any_given(config)
        or options.may_select_widths(config)
        or SERVER in config.stash
        or hasattr(config, "workerinput")
        or bool(getattr(config.option, "tx", None))
        or options.main_goldens(config).folder.is_dir()
    )


class Standby:
    """Stands in for the plugin, and activates it at the first sign of a golden.

    While it stands in, nothing is recorded, and no test that was collected has a golden.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._layout = Layout(options.main_goldens(config))
        self._item: pytest.Item | None = None
        before_assertions.append(self._activate)
        config.add_cleanup(self._withdraw)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File) and self._layout.place_of(collector.path).has_goldens:
            self._activate()

    def look_at(self, items: list[pytest.Item]) -> None:
        """Activate the plugin if the tests have imported it, or have one of its markers."""
        if "pytest_numgold.assertion" in sys.modules or any(map(options.has_any_marker, items)):
            self._activate()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item = item

    def _activate(self) -> None:
        self._withdraw()
        self._config.pluginmanager.unregister(self)
        runner = activate(self._config)
        runner.pytest_sessionstart()
        if self._item:
            runner.begin(self._item)

    def _withdraw(self) -> None:
        if self._activate in before_assertions:
            before_assertions.remove(self._activate)
