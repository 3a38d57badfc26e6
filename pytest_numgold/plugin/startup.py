"""What must be set before a conftest or a test imports a numerical library."""

import os
from contextlib import ExitStack

import pytest

from pytest_numgold.plugin.options import read_widths
from pytest_numgold.runtime.start import process_start, starting_now
from pytest_numgold.runtime.variables import (
    CUBLAS_WORKSPACE,
    cuda_started,
    startup_variables,
    variables_set,
)

# In a probe process, the file that describes its job.
PROBE_VARIABLE = "NUMGOLD_PROBE_JOB"
PROBE_JOB = pytest.StashKey[str]()


def prepare_process(config: pytest.Config) -> None:
    known = config.known_args_namespace
    widths = read_widths(config, known.widths)
    # Taken out, so that a pytest which a probed test starts is no probe.
    if job := os.environ.pop(PROBE_VARIABLE, None):
        config.stash[PROBE_JOB] = job
        widths = (1,)
    if widths:
        set_until_exit(config, startup_variables(widths))
    reserve_cublas_workspace(config)
    _remember_start(config)


def reserve_cublas_workspace(config: pytest.Config) -> None:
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
