"""The arguments of `assert_golden` that might accept a mismatch, for the comparison to try."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_numgold.compare.differences import Difference
from pytest_numgold.compare.equivalences import Order
from pytest_numgold.compare.options import make_options, rules_for
from pytest_numgold.compare.rule import Rules, is_elementwise
from pytest_numgold.values.keys import key_of
from pytest_numgold.values.leaf import Leaf, Source, gather


class Advice(NamedTuple):
    arguments: str
    rules: Rules  # the test's own with them


def advice_for(
    differences: Sequence[Difference], actual: Mapping[str, Source], rules: Rules
) -> Advice | None:
    """By key, so that the other parts of the value stay as strict as they are."""
    given: dict[str, dict[str, object]] = {}
    for found in (x for x in differences if x.cure and not x.tolerated):
        path, cure = found.path, found.cure
        if isinstance(cure, Order):
            if not (whole := _whole_rows(cure, path, actual)):
                return None
            path, cure = whole
        for argument, setting in (cure if isinstance(cure, dict) else {"compare": cure}).items():
            given.setdefault(argument, {})[path] = setting
    if not given:
        return None
    leaves = {path: x if isinstance(x, Leaf) else _in_memory(x) for path, x in actual.items()}
    options = {name: x.get("") or {key_of(k): y for k, y in x.items()} for name, x in given.items()}
    try:
        new = rules_for([make_options(**options)], leaves)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    parts = {**rules.parts, **{path: new.of(path) for path in leaves if new.of(path)}}
    arguments = ", ".join(_argument(name, settings) for name, settings in given.items())
    if rules.up_to and "" not in given.get("compare", [""]):
        arguments += " (keep the other keys)"
    elif rules.whole and not is_elementwise(rules.whole) and new.whole:
        arguments += f" (in place of {' and '.join(rules.whole)})"
    return Advice(arguments, Rules(rules.whole, parts, {**rules.up_to, **new.up_to}))


def _in_memory(source: Source) -> Leaf:
    return Leaf(gather(source), source.dtype, exact=source.exact, is_label=source.exact)


def _whole_rows(rule: Order, path: str, actual: Mapping[str, Source]) -> tuple[str, Order] | None:
    """None if it would part an array from others of its length, as a field from its mesh."""
    source, rule = actual[path], Order(rule.axis)
    if isinstance(source, Leaf) and source.axes and source.axes.names:
        is_grid = len(source.axes.names) > 1
        path, rule = source.axes.table, rule if is_grid else Order(0)
    lengths = set(source.shape if rule.axis is None else [source.shape[rule.axis]])
    others = (x for other, x in actual.items() if not other.startswith(path))
    return None if any(lengths.intersection(x.shape) for x in others) else (path, rule)


def _argument(name: str, settings: Mapping[str, object]) -> str:
    if "" in settings:
        return f"{name}={settings['']!r}"
    return f"{name}={{{', '.join(f'{quoted_key(x)}: {y!r}' for x, y in settings.items())}}}"


def keyword(argument: str, path: str, setting: object) -> str:
    return _argument(argument, {path: setting})


def quoted_key(path: str) -> str:
    return json.dumps(key_of(path), ensure_ascii=False)
