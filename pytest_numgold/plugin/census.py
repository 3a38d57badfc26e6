"""What pytest collected before anything was deselected, to tell which goldens are unused."""

from collections.abc import Generator

import pytest

from pytest_numgold.golden.running import Project
from pytest_numgold.plugin.keys import key_of, path_from


class Census:
    def __init__(self, project: Project, *, active: bool) -> None:
        self.project = project
        self.active = active  # only where there are goldens
        self.keys: set[str] = set()
        self.files: set[str] = set()  # test modules collected without an error or a skip

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self.active:
            self.keys.add(key_of(item, self.project.root))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        is_doctests = "Doctest" in type(collector).__name__
        if (
            self.active
            and report.passed
            and isinstance(collector, pytest.Module)
            and not is_doctests
        ):
            self.files.add(path_from(self.project.root, collector.path))
        return report
