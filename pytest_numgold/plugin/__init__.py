"""This is pytest's entry point. Every run imports it, so it imports the rest late."""

from collections.abc import Callable, Mapping
from typing import Any

import pytest

from pytest_numgold.plugin import options, standby


class Hooks:
    """Declares the hooks that a project may implement."""

    @pytest.hookspec
    def pytest_numgold_environment(self, config: pytest.Config) -> Mapping[str, object] | None:
        """Return the project's own fields of the environment, such as its compiler and flags.

        Values are strings, numbers, bools, None or lists of them. It is called once in each
        process, when the environment is first read.
        """


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(Hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if standby.SERVER not in early_config.stash:  # a child runs in another folder than its paths
        options.refuse_misread_paths(early_config, args)
    standby.prepare_process(early_config)


def pytest_configure(config: pytest.Config) -> None:
    options.add_markers(config)
    if standby.is_needed_from_the_start(config):
        standby.activate(config)
    else:
        config.pluginmanager.register(standby.Standby(config), "numgold-standby")


# As a hook of this module it runs after the conftests', which may add markers, and before
# pytest's own, so that -k and --deselect see each width.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    waiting: Any = config.pluginmanager.get_plugin("numgold-standby")
    if waiting:
        waiting.look_at(items)
    widths: Any = config.pluginmanager.get_plugin("numgold-widths")
    if widths:  # a child is told the width of each test
        items[:] = widths.expand(items)


# Session-scoped, because Hypothesis refuses function-scoped fixtures.
@pytest.fixture(scope="session")
def assert_golden() -> Callable[..., None]:
    """Provide the function `pytest_numgold.assert_golden`."""
    from pytest_numgold.assertion import assert_golden

    return assert_golden
