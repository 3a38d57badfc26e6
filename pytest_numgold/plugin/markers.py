"""What the `golden` and `deterministic` markers ask for."""

import pytest

from pytest_numgold.compare.rule import Rule, make_rule, override

__tracebackhide__ = True

_GOLDEN_KEYWORDS = ("tol", "floor", "rtol", "atol", "bitwise")


def golden_defaults(item: pytest.Item) -> tuple[Rule, bool | None]:
    """A test's marker refines its class's, and that its module's."""
    rule: Rule = {}
    bitwise = None
    for marker in reversed(list(item.iter_markers("golden"))):
        given = dict(marker.kwargs)
        if marker.args or given.keys() - _GOLDEN_KEYWORDS:
            raise TypeError(
                f"the golden marker takes only the keywords {', '.join(_GOLDEN_KEYWORDS)}"
            )
        bitwise = given.pop("bitwise", bitwise)
        rule = override(rule, make_rule(**given))
    return rule, bitwise


def deterministic_seed(item: pytest.Item, always: bool) -> int | None:
    marker = item.get_closest_marker("deterministic")
    if marker is None:
        return 0 if always else None
    seeds = [*marker.args, *marker.kwargs.values()]
    if len(seeds) > 1 or marker.kwargs.keys() - {"seed"} or None in seeds:
        raise TypeError("the deterministic marker takes only a seed")
    return seeds[0] if seeds else 0
