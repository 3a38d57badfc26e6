"""Finds the golden of each test, and notes what pytest collected before any deselection."""

import re
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_numgold.check.context import Context
from pytest_numgold.check.current import Collected
from pytest_numgold.plugin import internals
from pytest_numgold.store.layout import GoldensFolder, Layout, path_from

__tracebackhide__ = True


class Case(NamedTuple):
    """A case is one test among those that share a golden through `golden(across=...)`."""

    golden: str  # the test's key without the parameters of `across`
    name: str | None = None  # their part of its id
    position: int = 0  # among the cases of that golden, selected or not


class CollectedTests:
    """Keeps the tests and files that pytest has collected, for each goldens folder."""

    def __init__(self, context: Context, *, has_one_folder: bool) -> None:
        goldens = GoldensFolder(context.root, context.files.root)
        self._layout = Layout(goldens, is_only=has_one_folder or context.files.is_remote)
        self._collected = cache(lambda x: Collected(context if x == goldens else context.at(x)))
        self.main = self._collected(goldens)

    def merge(self, keys: Iterable[str], files: Iterable[str]) -> None:
        """Add what a worker collected."""
        self.main.keys.update(keys)
        self.main.files.update(files)

    def locate(self, item: pytest.Item) -> tuple[Collected, Case]:
        """Return a test's goldens folder and its case.

        Raises ValueError or TypeError for a marker that doesn't fit the test.
        """
        collected, file = self._place_of(item.path)
        return collected, case_of(item, file)

    def _place_of(self, path: Path) -> tuple[Collected, str]:
        goldens, file = self._layout.place_of(path)
        return self._collected(goldens), file

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        made = yield
        if isinstance(made, list):
            family = _Family(made)
            for item in made:
                item.stash[_FAMILY] = family
        return made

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


def key_of(item: pytest.Item, root: Path) -> str:
    """Return a test's key, which is the same at every width and from every directory."""
    return f"{path_from(root, item.path)}::{name_in_file(item)}"


def name_in_file(item: pytest.Item) -> str:
    """Return the part of a test's id that follows its file."""
    names = [item.name]
    for node in item.parent.iter_parents() if item.parent else ():
        if isinstance(node, pytest.File | pytest.Directory | pytest.Session):
            break
        names.append(node.name)
    return "::".join(reversed(names))


class _Family:
    """Holds the items of one function, before any is deselected."""

    def __init__(self, items: list[pytest.Item]) -> None:
        self._items = items

    @cached_property
    def positions(self) -> dict[str, int]:
        """Number the items that share a golden, by their names."""
        positions = {}
        counts: Counter[str] = Counter()
        for item in self._items:
            shared, _ = _split_name(item)
            positions[item.name] = counts[shared]
            counts[shared] += 1
        return positions


_FAMILY = pytest.StashKey[_Family]()


def case_of(item: pytest.Item, file: str) -> Case:
    """Return the case that a test of `file` is."""
    key = f"{file}::{name_in_file(item)}"
    shared, name = _split_name(item)
    if name is None:
        return Case(key)
    position = item.stash[_FAMILY].positions[item.name] if _FAMILY in item.stash else 0
    return Case(key.removesuffix(item.name) + shared, name, position)


def _split_name(item: pytest.Item) -> tuple[str, str | None]:
    """Return a test's name without the ids of the parameters of `across`, and those ids."""
    if not (across := _across(item)):
        return item.name, None
    shared = []
    own = []
    for names, text in _ids(item):
        pieces = text.split("-")
        if across >= {*names}:
            own.append(text)
        elif across.isdisjoint(names):
            shared.append(text)
        elif len(pieces) == len(names):
            for name, piece in zip(names, pieces, strict=True):
                if name in across:
                    own.append(piece)
                else:
                    shared.append(piece)
        else:
            raise ValueError(
                f"golden(across=...) can't split the id {text!r} between {' and '.join(names)}. "
                "Name all of them, or parametrize them apart."
            )
    shared_name = item.name.partition("[")[0]
    if shared:
        shared_name += f"[{'-'.join(shared)}]"
    return shared_name, "-".join(own) or "default"


def _across(item: pytest.Item) -> set[str]:
    """Return the parameters of a test over which its golden is shared."""
    markers = (x for x in item.iter_markers("golden") if "across" in x.kwargs)
    if not (marker := next(markers, None)):
        return set()
    names = _names(marker.kwargs["across"] or ())
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    # A class's or a module's marker may be meant for its other tests.
    unknown = [name for name in names if name not in parameters]
    if unknown and marker in item.own_markers:
        raise ValueError(
            f"golden(across=...) names {unknown[0]!r}, but the parameters of this test are: "
            f"{', '.join(parameters) or 'none'}"
        )
    return {name for name in names if name in parameters}


def _names(given: Any) -> list[str]:
    if isinstance(given, str):
        return re.findall(r"[^\s,]+", given)
    if not isinstance(given, list | tuple | set) or not all(isinstance(x, str) for x in given):
        raise TypeError(f"across takes the name of a parameter, or several, not {given!r}")
    return list(given)


def _ids(item: Any) -> list[tuple[list[str], str]]:
    """Return the parts of the item's id, each with the parameters that it stands for."""
    marks = (
        x.kwargs.get("argnames") or x.args[0]
        for x in item.iter_markers("parametrize")
        if x.args or x.kwargs
    )
    together = {name: names for names in map(_names, marks) for name in names}
    groups: list[list[str]] = []
    for name in item.callspec.params:
        group = together.get(name, [name])
        if group not in groups:
            groups.append(group)
    ids = internals.parameter_ids(item)
    if len(ids) == 1:
        return [(list(item.callspec.params), ids[0])]
    if len(ids) != len(groups):
        raise ValueError(
            "golden(across=...) can't tell which part of this test's id belongs to which "
            "parameter. Give its parameters with @pytest.mark.parametrize, and hide none."
        )
    return list(zip(groups, ids, strict=True))
