"""These functions read a test's `golden` and `deterministic` markers."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import pytest

__tracebackhide__ = True

if TYPE_CHECKING:
    from pytest_numgold.compare.options import Options

_GOLDEN_KEYWORDS = ("tol", "floor", "rtol", "atol", "bitwise", "ignore", "compare", "store")


def golden_options(item: pytest.Item) -> list[Options]:
    """Return the options in the markers of a test's module, its class and itself, in order."""
    return [_options(marker) for marker in item.iter_markers("golden")][::-1]


def require_keys_to_match(item: pytest.Item, paths: Collection[str]) -> None:
    """Refuse keys of a test's own marker that match no part of its values.

    The keys of a class's or a module's marker may be meant for other tests.
    """
    for marker in item.own_markers:
        if marker.name == "golden":
            _options(marker).require_matches(paths)


def _options(marker: pytest.Mark) -> Options:
    from pytest_numgold.compare.options import make_options

    given = {name: value for name, value in marker.kwargs.items() if name != "across"}
    if marker.args or given.keys() - _GOLDEN_KEYWORDS:
        keywords = ", ".join(_GOLDEN_KEYWORDS)
        raise TypeError(f"the golden marker takes only the keywords {keywords} and across")
    return make_options(**given)


def deterministic_seed(item: pytest.Item, always: bool) -> int | None:
    """Return the seed that a test should run under, or None if it isn't seeded."""
    marker = item.get_closest_marker("deterministic")
    if marker is None:
        return 0 if always else None
    seeds = [*marker.args, *marker.kwargs.values()]
    if len(seeds) > 1 or marker.kwargs.keys() - {"seed"} or None in seeds:
        raise TypeError("the deterministic marker takes only a seed")
    return seeds[0] if seeds else 0
