"""What pytest collected before anything was deselected, to tell which goldens are unused."""

from collections.abc import Generator, Iterable
from contextlib import suppress

import pytest

from pytest_numgold.golden.context import Context
from pytest_numgold.plugin.cases import case_of
from pytest_numgold.plugin.keys import path_from


class Census:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.keys: set[str] = set()
        self.files: set[str] = set()  # test modules collected without an error or a skip

    def merge(self, keys: Iterable[str], files: Iterable[str]) -> None:
        """What a worker collected."""
        self.keys.update(keys)
        self.files.update(files)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self.context.has_goldens:
            with suppress(TypeError, ValueError):  # the test's setup will raise it again
                self.keys.add(case_of(item, self.context.root).golden)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        is_doctests = "Doctest" in type(collector).__name__
        if (
            self.context.has_goldens
            and report.passed
            and isinstance(collector, pytest.Module)
            and not is_doctests
        ):
            self.files.add(path_from(self.context.root, collector.path))
        return report
