"""Which golden belongs to each test, and what pytest collected before anything was deselected."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from pytest_numgold.golden.context import Context
from pytest_numgold.golden.running import Collected
from pytest_numgold.plugin.cases import Case, case_of
from pytest_numgold.store.homes import GoldensFolder, GoldensFolders


class Census:
    def __init__(self, context: Context, *, is_only_home: bool) -> None:
        home = GoldensFolder(context.root, context.files.root)
        self._homes = GoldensFolders(home, is_only=is_only_home or context.files.is_remote)
        self._collected = cache(lambda x: Collected(context if x == home else context.at(x)))
        self.main = self._collected(home)

    def merge(self, keys: Iterable[str], files: Iterable[str]) -> None:
        """What a worker collected."""
        self.main.keys.update(keys)
        self.main.files.update(files)

    def locate(self, item: pytest.Item) -> tuple[Collected, Case]:
        """Raises ValueError or TypeError for a marker that doesn't fit the test."""
        collected, file = self._place_of(item.path)
        return collected, case_of(item, file)

    def _place_of(self, path: Path) -> tuple[Collected, str]:
        home, file = self._homes.place_of(path)
        return self._collected(home), file

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        collected, file = self._place_of(item.path)
        if collected.context.has_goldens:
            with suppress(TypeError, ValueError):  # the test's setup will raise it again
                collected.keys.add(case_of(item, file).golden)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        is_doctests = "Doctest" in type(collector).__name__
        if report.passed and isinstance(collector, pytest.Module) and not is_doctests:
            collected, file = self._place_of(collector.path)
            collected.files.add(file)
        return report
