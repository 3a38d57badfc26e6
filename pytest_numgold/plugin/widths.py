"""Makes one test for each thread width, and handles the ids that select a width."""

import os
from collections.abc import Callable, Generator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_numgold.check.context import Settings
from pytest_numgold.plugin import internals
from pytest_numgold.plugin.collection import name_in_file
from pytest_numgold.plugin.internals import LastFailed
from pytest_numgold.plugin.options import may_select_widths
from pytest_numgold.runtime.variables import WIDTH_SUFFIX, checked_width, checked_widths

WIDTH = pytest.StashKey[int]()
# These are the widths of the same test that this run selected, the reference's first.
SELECTED_WIDTHS = pytest.StashKey[list[int | None]]()
# These are the widths that the settings or its marker ask for, selected or not.
PLANNED_WIDTHS = pytest.StashKey[tuple[int, ...]]()


def give_width(item: pytest.Item, width: int | None) -> pytest.Item:
    """Put a width in a test's id and keywords, and return the test."""
    if width is not None:
        item.stash[WIDTH] = width
        item.extra_keyword_matches.add(f"width{width}")
        internals.append_to_id(item, f"[width={width}]")
    return item


class Widths:
    """Turns each test into twins, one for each width that it should run at."""

    def __init__(
        self, config: pytest.Config, settings: Settings, on_widths: Callable[[], None]
    ) -> None:
        """Prepare the widths. `on_widths` is called once, if any test gets a width."""
        self.config = config
        self.settings = settings
        self._on_widths = cache(on_widths)
        self._selection: Selection | None = None
        self._twins: list[list[pytest.Item]] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        typed = self.config.args
        if may_select_widths(self.config):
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
        """Return the tests with their twins.

        Tests of one width run together, since a change of width rebuilds every fixture.
        """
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
        for item in expanded:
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
        item.stash[PLANNED_WIDTHS] = widths
        usual: list[int | None] = [*widths] or [None]
        return self._selection.widths_of(item, usual) if self._selection else usual


class _Argument(NamedTuple):
    """An argument is a path or a test id from the command line, perhaps with a width."""

    text: str
    path: Path
    test: str
    width: int | None

    def covers(self, item: pytest.Item, name: str) -> bool:
        """Tell whether this argument selects a test, whose id within its file is `name`."""
        if not self.test:
            return item.path.is_relative_to(self.path)
        inside = name == self.test or name.startswith((f"{self.test}::", f"{self.test}["))
        return item.path == self.path and inside


class Selection:
    """Selects widths by ids that were pasted on the command line or remembered by `--lf`.

    pytest matches ids before any width exists, so it is given them without their widths.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.arguments = config.args
        self.last_failed = LastFailed(config)
        self._failed_at: dict[str, list[int | None]] = {}
        for text in self.last_failed.ids():
            if match := WIDTH_SUFFIX.search(text):
                self._failed_at.setdefault(text[: match.start()], []).append(int(match[1]))
        self.last_failed.add(self._failed_at)
        self._typed: list[_Argument] = []
        self._unmatched: set[_Argument] = set()
        if any(WIDTH_SUFFIX.search(text) for text in config.args):
            self._typed = [_parse(text, config.invocation_params.dir) for text in config.args]
            self._unmatched = {each for each in self._typed if each.width is not None}
            self.arguments = list(dict.fromkeys(WIDTH_SUFFIX.sub("", x) for x in config.args))

    def widths_of(self, item: pytest.Item, usual: list[int | None]) -> list[int | None]:
        """Return the widths that the ids select for a test, in place of its `usual` ones."""
        if usual == [None] and self._failed_at:
            usual = self._failed_at.get(item.nodeid, usual)
        if not self._typed:
            return usual
        name = name_in_file(item)
        chosen = []
        for typed in self._typed:
            # A test's own parameter may be called width=8 too.
            is_own_id = item.path == typed.path and name == f"{typed.test}[width={typed.width}]"
            if is_own_id or (typed.width is None and typed.covers(item, name)):
                chosen += usual
            elif typed.width is not None and (item.path, name) == (typed.path, typed.test):
                chosen.append(_checked(typed))
            else:
                continue
            self._unmatched.discard(typed)
        return list(dict.fromkeys([*(width for width in usual if width in chosen), *chosen]))

    def finish(self) -> None:
        """Refuse any id with a width that matched no test."""
        self.last_failed.withdraw()
        if self._unmatched:
            raise pytest.UsageError(*(f"not found: {each.text}" for each in self._unmatched))


def _parse(text: str, start: Path) -> _Argument:
    match = WIDTH_SUFFIX.search(text)
    file, _, test = WIDTH_SUFFIX.sub("", text).partition("::")
    path = Path(os.path.normpath(start / file))
    return _Argument(text, path, test, int(match[1]) if match else None)


def _checked(typed: _Argument) -> int:
    try:
        return checked_width(typed.width)
    except ValueError as error:
        raise pytest.UsageError(f"{typed.text}: {error}") from None
