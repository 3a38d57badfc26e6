"""Words the arguments of `assert_golden` that might accept a mismatch, so they can be tried."""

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
    """Holds some arguments as the user would type them, and the rules that they come to."""

    arguments: str
    rules: Rules  # the test's own with them


def advice_for(
    differences: Sequence[Difference], actual: Mapping[str, Source], rules: Rules
) -> Advice | None:
    """Turn the cures of the failing arrays into arguments, or return None if there are none.

    They go by key, so that the other parts of the value stay as strict as they are.
    """
    given: dict[str, dict[str, object]] = {}
    for found in differences:
        if not found.cure or found.tolerated:
            continue
        path = found.path
        cure = found.cure
        if isinstance(cure, Order):
            if not (whole := _whole_rows(cure, path, actual)):
                return None
            path, cure = whole
        keywords = cure if isinstance(cure, dict) else {"compare": cure}
        for argument, setting in keywords.items():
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
    """Return the path and the rule that reorder an array, or the whole table that it is in.

    Return None if that would part the array from others of its length, as a field from its mesh.
    """
    source = actual[path]
    rule = Order(rule.axis)
    if isinstance(source, Leaf) and source.axes and source.axes.names:
        path = source.axes.table
        if len(source.axes.names) == 1:  # It is a column of a table, and no grid.
            rule = Order(0)
    lengths = set(source.shape if rule.axis is None else [source.shape[rule.axis]])
    others = (x for other, x in actual.items() if not other.startswith(path))
    return None if any(lengths.intersection(x.shape) for x in others) else (path, rule)


def _argument(name: str, settings: Mapping[str, object]) -> str:
    if "" in settings:
        return f"{name}={settings['']!r}"
    return f"{name}={{{', '.join(f'{quoted_key(x)}: {y!r}' for x, y in settings.items())}}}"


def keyword(argument: str, path: str, setting: object) -> str:
    """Write one argument for one array, such as `atol={"counts": 2}`."""
    return _argument(argument, {path: setting})


def quoted_key(path: str) -> str:
    return json.dumps(key_of(path), ensure_ascii=False)
