"""Most runs of pytest use no golden, so the rest of the plugin loads at the first sign of one."""

import sys
from typing import TYPE_CHECKING

import pytest

from pytest_numgold.plugin import options, startup
from pytest_numgold.runtime.start import before_assertions
from pytest_numgold.store.homes import GoldensFolders

if TYPE_CHECKING:
    from pytest_numgold.plugin.runner import Runner


def activate(config: pytest.Config) -> "Runner":
    from pytest_numgold.plugin.configured import read_settings
    from pytest_numgold.plugin.roles import plugins_for

    for name, plugin in plugins_for(config, read_settings(config)).items():
        config.pluginmanager.register(plugin, f"numgold-{name}")
    return config.pluginmanager.get_plugin("numgold-runner")  # type: ignore[return-value]


def is_needed_from_the_start(config: pytest.Config) -> bool:
    return (
        options.is_any_given(config)
        or options.may_select_widths(config)
        or startup.SERVER in config.stash
        or hasattr(config, "workerinput")
        or bool(getattr(config.option, "tx", None))
        or options.main_home(config).folder.is_dir()
    )


class Standby:
    """While it stands in, nothing is recorded, and no test that was collected has a golden."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._homes = config, GoldensFolders(options.main_home(config))
        self._item: pytest.Item | None = None
        before_assertions.append(self._activate)
        config.add_cleanup(self._withdraw)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File) and self._homes.place_of(collector.path).has_goldens:
            self._activate()

    def look_at(self, items: list[pytest.Item]) -> None:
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
