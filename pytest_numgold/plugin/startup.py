"""What must be set before a conftest or a test imports a numerical library."""

import os
import sys
from contextlib import ExitStack
from typing import Any

import pytest

from pytest_numgold.plugin.options import read_widths
from pytest_numgold.runtime.start import process_start, starting_now
from pytest_numgold.runtime.variables import (
    CUBLAS_WORKSPACE,
    cuda_started,
    variables_set,
)

# In a child process, the plugin that takes the parent's requests.
SERVER = pytest.StashKey[Any]()
# Before any conftest has changed them.
FIRST_VARIABLES = pytest.StashKey[dict[str, str]]()
FIRST_MODULES = pytest.StashKey[frozenset[str]]()


def prepare_process(config: pytest.Config) -> None:
    config.stash[FIRST_VARIABLES] = dict(os.environ)
    config.stash[FIRST_MODULES] = frozenset(sys.modules)
    widths = read_widths(config, config.known_args_namespace.widths)
    if SERVER in config.stash and (first := config.stash[SERVER].job.width):
        widths = (first, *widths)
    if widths:
        from pytest_numgold.runtime.fixed import startup_variables

        set_until_exit(config, startup_variables(widths))
    _reserve_cublas_workspace(config)
    _remember_start(config)


def _reserve_cublas_workspace(config: pytest.Config) -> None:
    """In every run: it changes bits, so it can't depend on a deterministic test being selected."""
    if CUBLAS_WORKSPACE.keys().isdisjoint(os.environ) and not cuda_started():
        set_until_exit(config, CUBLAS_WORKSPACE)


def _remember_start(config: pytest.Config) -> None:
    stack = ExitStack()
    stack.enter_context(starting_now())
    config.add_cleanup(stack.close)
    config.pluginmanager.register(_StartForWorkers(), "numgold-start")


class _StartForWorkers:
    """xdist's workers inherit what the first conftests have set, and must see through it."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        set_until_exit(session.config, process_start().for_children())


def set_until_exit(config: pytest.Config, variables: dict[str, str]) -> None:
    stack = ExitStack()
    stack.enter_context(variables_set(variables))
    config.add_cleanup(stack.close)
