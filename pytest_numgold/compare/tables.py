"""This module applies `up_to.order` to tables, labelled arrays and sparse matrices.

Their rows move whole, so all the arrays of one table get the same order.
"""

from collections.abc import Callable, Mapping

import numpy as np

from pytest_numgold.compare.equivalences import Equivalence, Order
from pytest_numgold.compare.reordering import common_order
from pytest_numgold.values.converters.scipy import SPARSE
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Leaf, Leaves, Source, gather, whole_shape

__tracebackhide__ = True

_SHAPE = "['shape']"
_INDICES = "['indices']"
_DATA = "['data']"

# It gives the absolute allowance of the array at a path.
Allowed = Callable[[str], float]


def with_whole_rows(rules: Mapping[str, Equivalence], leaves: Leaves) -> dict[str, Equivalence]:
    """Give all the arrays and labels of a table a common rule, if all its data has one `Order`."""
    tables: dict[str, Leaves] = {}
    for path, leaf in leaves.items():
        if leaf.axes:
            tables.setdefault(leaf.axes.table, {})[path] = leaf
    result = dict(rules)
    for table, members in tables.items():
        data = [path for path, leaf in members.items() if not leaf.is_label and _names(leaf) != ()]
        rule = rules.get(data[0]) if data else None
        if not (isinstance(rule, Order) and all(rules.get(path) == rule for path in data)):
            continue
        if together := _orders(rule, table, members, data):
            for path in members:
                result.pop(path, None)
            result.update(together)
    return result


def _names(leaf: Leaf) -> tuple[str, ...] | None:
    return leaf.axes.names if leaf.axes else ()


def _orders(rule: Order, table: str, members: Leaves, data: list[str]) -> dict[str, Order]:
    """Return the rule of each array that moves with the rows.

    There are none if each array is left to itself, as when all the elements of a grid may move.
    """
    if scattered := [path for path, leaf in members.items() if _names(leaf) is None]:
        raise ValueError(
            f"{rule!r} can't move the rows of value{table}, because value{scattered[0]} is in a "
            "column of lists or of mixed types. Sort the rows in the test."
        )
    axes = {path: _names(leaf) or () for path, leaf in members.items()}
    if axes[data[0]] == (SPARSE,):
        return _sparse_orders(rule, table, members)
    if rule.axis is None and any(len(axes[path]) > 1 for path in data):
        with_axes = [path for path in members if axes[path]]
        if len({members[path].shape for path in with_axes}) > 1:
            return {}
        return dict.fromkeys(with_axes, Order(None, table))
    axis = rule.axis or 0
    moving = {axes[x][axis] for x in data if -len(axes[x]) <= axis < len(axes[x])}
    orders = {}
    for path, names in axes.items():
        own = moving.intersection(names)
        if len(own) > 1:
            raise ValueError(
                f"{rule!r} would move both {' and '.join(sorted(own))} of value{path}. Transpose "
                "the variables, so that one dimension comes first in all."
            )
        for name in own:
            orders[path] = Order(names.index(name), f"{table} {name}")
    return orders


def _sparse_orders(rule: Order, table: str, members: Leaves) -> dict[str, Order]:
    if rule.axis is None or not {table + _SHAPE, table + _INDICES} <= members.keys():
        return {}
    rank = members[table + _SHAPE].array.size
    if not -rank <= rule.axis < rank:
        return {}
    return dict.fromkeys((table + _INDICES, table + _DATA), Order(rule.axis % rank, table, True))


class OrderedTables:
    """Puts the rows of each table of a value in the order of the reference, once for each."""

    def __init__(self, rules: Mapping[str, Equivalence], reference: Mapping[str, Source]) -> None:
        self.reference = reference
        self._ordered: dict[str, Leaves] = {}
        self._members: dict[str, dict[str, Order]] = {}
        self._table_of: dict[str, str] = {}
        for path, rule in rules.items():
            if isinstance(rule, Order) and rule.rows is not None:
                self._members.setdefault(rule.rows, {})[path] = rule
                self._table_of[path] = rule.rows

    def beside(self, path: str) -> Mapping[str, Order]:
        """Return the rules of all the arrays whose rows move with those of this one."""
        return self._members[self._table_of[path]] if path in self._table_of else {}

    def ordered(self, actual: Mapping[str, Source], path: str, allowed: Allowed) -> Source:
        """Return one array of a table, with its rows in the order of the reference."""
        table = self._table_of[path]
        if table not in self._ordered:
            rules = self._members[table]
            self._ordered[table] = _in_common_order(rules, actual, self.reference, allowed)
        return self._ordered[table].get(path, actual[path])


def _in_common_order(
    rules: Mapping[str, Order],
    actual: Mapping[str, Source],
    reference: Mapping[str, Source],
    allowed: Allowed,
) -> Leaves:
    """Return the arrays of one table, or none if their form differs, which is reported later."""
    for path in rules:
        if path not in actual or path not in reference or reference[path].sketch_of:
            return {}
        if whole_shape(actual[path]) != whole_shape(reference[path]) or 0 in actual[path].shape:
            return {}
    now = {path: _in_memory(actual[path]) for path in rules}
    was = {path: _in_memory(reference[path]) for path in rules}
    first = next(iter(rules.values()))
    if first.is_sparse:
        return _sparse(first, now, was, allowed)
    order = common_order(
        [
            (_rows_first(now[path], rule), _rows_first(was[path], rule), allowed(path))
            for path, rule in rules.items()
        ]
    )
    for path, leaf in now.items():
        leaf.data = leaf.array.take(order, rules[path].axis).reshape(leaf.shape)
    return now


def _in_memory(source: Source) -> Leaf:
    return Leaf(gather(source), source.dtype, exact=source.exact)


def _rows_first(leaf: Leaf, rule: Order) -> Leaf:
    if rule.axis is None:
        return Leaf(leaf.array.ravel(), leaf.dtype)
    return Leaf(np.moveaxis(leaf.array, rule.axis, 0), leaf.dtype)


def _sparse(rule: Order, now: Leaves, was: Leaves, allowed: Allowed) -> Leaves:
    """Pair the rows of two sparse matrices. The rows without entries are all alike."""
    indices = f"{rule.rows}{_INDICES}"
    data = f"{rule.rows}{_DATA}"
    axis = rule.axis or 0
    rows, columns, values = _padded(now[indices], now[data], axis)
    target_rows, target_columns, target_values = _padded(was[indices], was[data], axis)
    if columns.shape != target_columns.shape:
        return {}
    order = common_order([(columns, target_columns, 0.0), (values, target_values, allowed(data))])
    renumbered = np.empty_like(target_rows)
    renumbered[order] = target_rows
    places = now[indices].array
    places[axis] = renumbered[rows.searchsorted(places[axis])]
    entries = np.lexsort(places[::-1])
    now[indices].data = places[:, entries]
    now[data].data = now[data].array[entries]
    return now


def _padded(indices: Leaf, data: Leaf, axis: int) -> tuple[Array, Leaf, Leaf]:
    """Return the numbers of the rows with entries, and the places and the values in each."""
    entries = np.argsort(indices.array[axis], kind="stable")
    places = indices.array[:, entries]
    rows, starts, row_of = np.unique(places[axis], return_index=True, return_inverse=True)
    slots = np.arange(len(entries)) - starts[row_of]
    columns = np.full((len(rows), slots.max() + 1, len(places) - 1), -1)
    columns[row_of, slots] = np.delete(places, axis, 0).T
    values = np.zeros(columns.shape[:2] + data.shape[1:], data.array.dtype)
    values[row_of, slots] = data.array[entries]
    return rows, Leaf(columns, "int64"), Leaf(values, data.dtype)
