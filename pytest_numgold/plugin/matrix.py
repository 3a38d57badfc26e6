"""One test for each thread width."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import cache
from typing import TYPE_CHECKING

import pytest

from pytest_numgold.plugin import internals
from pytest_numgold.plugin.configured import Settings
from pytest_numgold.plugin.options import may_select_widths
from pytest_numgold.runtime.variables import checked_widths

if TYPE_CHECKING:
    from pytest_numgold.plugin.selection import Selection

WIDTH = pytest.StashKey[int]()
# The widths of the same test that this run selected, the reference's first.
SELECTED_WIDTHS = pytest.StashKey[list[int | None]]()
# Those that the settings or its marker ask for, selected or not.
PLANNED_WIDTHS = pytest.StashKey[list[int]]()


def give_width(item: pytest.Item, width: int | None) -> pytest.Item:
    if width is not None:
        item.stash[WIDTH] = width
        item.extra_keyword_matches.add(f"width{width}")
        internals.append_to_id(item, f"[width={width}]")
    return item


class Matrix:
    def __init__(
        self, config: pytest.Config, settings: Settings, on_widths: Callable[[], None]
    ) -> None:
        """`on_widths` is called once, if any test gets a width."""
        self.config, self.settings, self._on_widths = config, settings, cache(on_widths)
        self._selection: Selection | None = None
        self._twins: list[list[pytest.Item]] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        typed = self.config.args
        if may_select_widths(self.config):
            from pytest_numgold.plugin.selection import Selection

            self._selection = Selection(self.config)
            self.config.args = self._selection.arguments
        try:
            return (yield)
        finally:
            self.config.args = typed
            if self._selection:
                self._selection.last_failed.withdraw()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        selected = {id(item) for item in session.items} if self._twins else set()
        for twins in self._twins:
            widths: list[int | None] = [
                x.stash.get(WIDTH, None) for x in twins if id(x) in selected
            ]
            for twin in twins:
                twin.stash[SELECTED_WIDTHS] = widths

    def expand(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """Tests of one width run together, since a change of width rebuilds every fixture."""
        expanded: list[pytest.Item] = []
        for item in items:
            widths = self._widths_of(item)
            twins = [item, *(internals.twin_of(item) for _ in widths[1:])][: len(widths)]
            for twin, width in zip(twins, widths, strict=True):
                give_width(twin, width)
            if widths != [None]:
                self._twins.append(twins)
                self._on_widths()
            expanded += twins
        internals.count_as_collected(self.config, len(expanded) - len(items))
        if self._selection:
            self._selection.finish()
        order = {width: rank for rank, width in enumerate((None, *self.settings.widths))}
        for item in expanded if self._twins else ():
            order.setdefault(item.stash.get(WIDTH, None), len(order))
        return sorted(expanded, key=lambda item: order[item.stash.get(WIDTH, None)])

    def _widths_of(self, item: pytest.Item) -> list[int | None]:
        widths = self.settings.widths
        if marker := item.get_closest_marker("widths"):
            single_list = len(marker.args) == 1 and isinstance(marker.args[0], list | tuple)
            try:
                widths = checked_widths(marker.args[0] if single_list else marker.args)
            except (TypeError, ValueError) as error:
                raise pytest.UsageError(f"the widths marker of {item.nodeid}: {error}") from None
        item.stash[PLANNED_WIDTHS] = list(widths)
        usual: list[int | None] = [*widths] or [None]
        return self._selection.widths_of(item, usual) if self._selection else usual
