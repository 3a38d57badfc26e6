"""What the `golden` and `deterministic` markers ask for."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_numgold.compare.options import Options

__tracebackhide__ = True

_GOLDEN_KEYWORDS = ("tol", "floor", "rtol", "atol", "bitwise", "ignore", "compare", "store")


def golden_options(item: pytest.Item) -> list[Options]:
    """Those of its module, its class and the test itself, in that order."""
    return [_options(marker) for marker in item.iter_markers("golden")][::-1]


def require_keys_to_match(item: pytest.Item, paths: Collection[str]) -> None:
    """The keys of a class's or a module's marker may be meant for other tests."""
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
    marker = item.get_closest_marker("deterministic")
    if marker is None:
        return 0 if always else None
    seeds = [*marker.args, *marker.kwargs.values()]
    if len(seeds) > 1 or marker.kwargs.keys() - {"seed"} or None in seeds:
        raise TypeError("the deterministic marker takes only a seed")
    return seeds[0] if seeds else 0
