"""Ids with a width, pasted on the command line or remembered by `--lf`."""

import os
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_numgold.plugin.internals import LastFailed
from pytest_numgold.plugin.keys import name_in_file
from pytest_numgold.runtime.variables import WIDTH_SUFFIX, checked_width


class _Argument(NamedTuple):
    text: str
    path: Path
    test: str
    width: int | None

    def covers(self, item: pytest.Item, name: str) -> bool:
        if not self.test:
            return item.path.is_relative_to(self.path)
        inside = name == self.test or name.startswith((f"{self.test}::", f"{self.test}["))
        return item.path == self.path and inside


class Selection:
    """pytest matches ids before any width exists, so it is given them without their widths."""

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
        if usual == [None] and self._failed_at:
            usual = self._failed_at.get(item.nodeid, usual)
        if not self._typed:
            return usual
        name, chosen = name_in_file(item), []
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
