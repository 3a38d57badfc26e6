"""Turns the keywords of an assertion and its markers into rules for each array of a value."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pytest_numgold.compare.alignment import check_rule, suits
from pytest_numgold.compare.equivalences import Equivalence, Order, checked_equivalence
from pytest_numgold.compare.rule import ErrorBars, Rule, Rules, make_rule, override
from pytest_numgold.compare.tables import with_whole_rows
from pytest_numgold.values import keys
from pytest_numgold.values.dtypes import is_number
from pytest_numgold.values.keys import Key
from pytest_numgold.values.leaf import Leaf, Leaves

__tracebackhide__ = True

T = TypeVar("T")
Tolerance = float | Mapping[Any, float] | None
AbsoluteTolerance = ArrayLike | Mapping[Any, ArrayLike] | None
Compare = Equivalence | Mapping[Any, Equivalence] | None
Ignore = Key | Collection[Any] | None


class Options(NamedTuple):
    """Holds the keywords of one assertion or marker.

    In the two mappings, the key None stands for the whole value.
    """

    tolerances: Mapping[Key | None, Rule] = {}
    equivalences: Mapping[Key | None, Equivalence] = {}
    ignore: tuple[Key, ...] = ()
    bitwise: bool | None = None
    store: str | None = None

    def given_keys(self) -> Iterator[tuple[str, Key]]:
        """Yield each key of the options, after the name of the argument that it was given to."""
        for ignored in self.ignore:
            yield "ignore", ignored
        for key in self.equivalences:
            if key is not None:
                yield "compare", key
        for key, rule in self.tolerances.items():
            if key is not None:
                yield next(iter(rule)), key

    def require_matches(self, paths: Collection[str]) -> None:
        """Refuse any key that matches none of these paths."""
        for argument, key in self.given_keys():
            keys.require_matches([key], paths, argument)


_NO_OPTIONS = Options()


def make_options(
    *,
    compare: Compare = None,
    ignore: Ignore = None,
    bitwise: bool | None = None,
    store: str | None = None,
    **tolerances: AbsoluteTolerance,
) -> Options:
    """Check the keywords as the user gave them, and bring them into one form."""
    if all(x is None for x in (compare, ignore, bitwise, store, *tolerances.values())):
        return _NO_OPTIONS
    if bitwise not in (None, True, False):
        raise TypeError(f"bitwise must be True or False, not {bitwise!r}")
    if store not in (None, "whole", "sketch"):
        raise ValueError(f'store must be "whole" or "sketch", not {store!r}')
    numbers: dict[Key | None, dict[str, object]] = {}
    for name, given in tolerances.items():
        for key, number in _by_key(given).items():
            numbers.setdefault(key, {})[name] = number
    return Options(
        {key: make_rule(**given) for key, given in numbers.items()},
        {key: checked_equivalence(rule) for key, rule in _by_key(compare).items()},
        () if ignore is None else keys.checked_keys(ignore),
        bitwise,
        store,
    )


def _by_key(given: Any) -> dict[Key | None, Any]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {keys.checked_key(key): x for key, x in given.items() if x is not None}
    return {None: given}


def ignored_keys(layers: Sequence[Options]) -> tuple[Key, ...]:
    return tuple(key for layer in layers for key in layer.ignore)


def tolerant_keys(layers: Sequence[Options]) -> list[Key | None]:
    return [key for layer in layers for key in layer.tolerances]


def rules_for(
    layers: Sequence[Options], leaves: Leaves, added: frozenset[str] = frozenset()
) -> Rules:
    """Combine layers of options into the rules for each array of a value.

    Each layer refines those before it, and within one a longer key refines a shorter one. `added`
    are the paths of the names that converters chose.
    """

    def as_meant(by_key: Mapping[Key | None, T]) -> dict[Key | None, T]:
        return {x if x is None else keys.as_meant(x, leaves, added): y for x, y in by_key.items()}

    tolerances = [as_meant(layer.tolerances) for layer in layers]
    whole: Rule = {}
    for layer in tolerances:
        whole = override(whole, layer.get(None, {}))
    parts = {}
    has_keys = any(layer.keys() - {None} for layer in tolerances)
    if has_keys or isinstance(whole.get("atol"), ErrorBars):
        for path, leaf in leaves.items():
            rule: Rule = {}
            for layer in tolerances:
                for inner in _matching(layer, path):
                    rule = override(rule, inner)
            rule = _fitted(rule, leaf, path)
            if rule != whole:
                parts[path] = rule
    equivalences = _equivalences_for([as_meant(layer.equivalences) for layer in layers], leaves)
    rules = Rules(whole, parts, equivalences)
    for path, equivalence in equivalences.items():
        if isinstance(equivalence, Order) and rules.error_bars(path) is not None:
            raise ValueError(f"an array as atol can't follow value{path} into another order")
    return rules


def _fitted(rule: Rule, leaf: Leaf, path: str) -> Rule:
    """Return the rule for one array, having checked that any error bars fit it.

    Error bars are meant for the numbers of a labelled array, and not for its labels.
    """
    bars = rule.get("atol")
    if not isinstance(bars, ErrorBars):
        return rule
    if leaf.is_label or leaf.exact or leaf.dtype == "bool" or not is_number(leaf.dtype):
        return {}
    names = leaf.axes.names if leaf.axes else None
    if bars.dims and names and names[-len(bars.dims) :] != bars.dims:
        raise ValueError(
            f"atol has the dimensions {bars.dims}, and value{path} has {names}. Give it the "
            "same ones in the same order, as its broadcast_like does."
        )
    try:
        np.broadcast_to(bars.array, leaf.shape)
    except ValueError:
        raise ValueError(
            f"atol has the shape {bars.array.shape}, which doesn't fit value{path} with "
            f"{leaf.shape}. Give each array its own by key, as in atol={{'counts': errors}}."
        ) from None
    return rule


def _matching(by_key: Mapping[Key | None, T], path: str) -> list[T]:
    """Return the settings whose keys match a path, the least specific first."""
    named = keys.by_specificity([key for key in by_key if key is not None], path)
    return [by_key[key] for key in (None, *named) if key in by_key]


def _equivalences_for(
    layers: Sequence[Mapping[Key | None, Equivalence]], leaves: Leaves
) -> dict[str, Equivalence]:
    """Choose the rule of `compare=` for each array.

    A rule passes over the labels and the other kinds of array beside those that it is for.
    """
    if not any(layers):
        return {}
    chosen = {}
    unsuited = {}
    for path, leaf in leaves.items():
        if leaf.is_label:
            continue
        for rule in (x for layer in layers for x in _matching(layer, path)):
            if suits(rule, leaf) or (isinstance(rule, Order) and leaf.axes):
                chosen[path] = rule
            elif not leaf.exact:
                unsuited[path] = rule
    # A rule of the assertion itself that suits no array is a mistake, which `check_rule` reports.
    for path, rule in unsuited.items():
        if rule in layers[-1].values() and rule not in chosen.values():
            chosen[path] = rule
    chosen = with_whole_rows(chosen, leaves)
    for path, rule in chosen.items():
        check_rule(rule, leaves, path)
    return chosen
