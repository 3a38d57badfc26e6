"""`up_to.order` for a table, a labelled array or a sparse matrix, whose rows move whole."""

from collections.abc import Callable, Mapping

import numpy as np

from pytest_numgold.compare.equivalences import Equivalence, Order
from pytest_numgold.compare.reordering import common_order
from pytest_numgold.values.converters.scipy import SPARSE
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.leaf import Leaf, Leaves, Source, gather, whole_shape

__tracebackhide__ = True

_SHAPE, _INDICES, _DATA = "['shape']", "['indices']", "['data']"


def with_whole_rows(rules: Mapping[str, Equivalence], leaves: Leaves) -> dict[str, Equivalence]:
    """Where all the data of a table has one `Order`, its arrays and labels get a common one."""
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
            result = {path: x for path, x in result.items() if path not in members} | together
    return result


def _names(leaf: Leaf) -> tuple[str, ...] | None:
    return leaf.axes.names if leaf.axes else ()


def _orders(rule: Order, table: str, members: Leaves, data: list[str]) -> dict[str, Order]:
    """Empty if each array is left to itself, as when all the elements of a grid may move."""
    if scattered := [path for path, leaf in members.items() if _names(leaf) is None]:
        raise ValueError(
            f"{rule!r} can't move the rows of value{table}, because value{scattered[0]} is in a "
            "column of lists or of mixed types. Sort the rows in the test."
        )
    axes = {path: _names(leaf) or () for path, leaf in members.items()}
    if axes[data[0]] == (SPARSE,):
        rank = members[table + _SHAPE].array.size if table + _SHAPE in members else 0
        if rule.axis is None or not -rank <= rule.axis < rank or table + _INDICES not in members:
            return {}
        return dict.fromkeys(
            (table + _INDICES, table + _DATA), Order(rule.axis % rank, table, True)
        )
    if rule.axis is None and any(len(axes[path]) > 1 for path in data):
        is_one_shape = len({x.shape for path, x in members.items() if axes[path]}) == 1
        return {x: Order(None, table) for x in members if axes[x]} if is_one_shape else {}
    axis = rule.axis or 0
    moving = {axes[x][axis] for x in data if -len(axes[x]) <= axis < len(axes[x])}
    orders = {}
    for path, names in axes.items():
        if len(own := moving.intersection(names)) > 1:
            raise ValueError(
                f"{rule!r} would move both {' and '.join(sorted(own))} of value{path}. Transpose "
                "the variables, so that one dimension comes first in all."
            )
        for name in own:
            orders[path] = Order(names.index(name), f"{table} {name}")
    return orders


def in_common_order(
    rules: Mapping[str, Order],
    actual: Mapping[str, Source],
    reference: Mapping[str, Source],
    allowed: Callable[[str], float],
) -> Leaves:
    """The arrays of one table. Empty where the two differ in form, for the comparison to report."""
    for path in rules:
        if path not in actual or path not in reference or reference[path].sketch_of:
            return {}
        if whole_shape(actual[path]) != whole_shape(reference[path]) or 0 in actual[path].shape:
            return {}
    now, was = (
        {x: Leaf(gather(side[x]), side[x].dtype, exact=side[x].exact) for x in rules}
        for side in (actual, reference)
    )
    if (first := next(iter(rules.values()))).is_sparse:
        return _sparse(first, now, was, allowed)

    def slices(leaves: Leaves, path: str) -> Leaf:
        array, axis = leaves[path].array, rules[path].axis
        return Leaf(
            array.ravel() if axis is None else np.moveaxis(array, axis, 0), leaves[path].dtype
        )

    order = common_order([(slices(now, x), slices(was, x), allowed(x)) for x in rules])
    for path, leaf in now.items():
        leaf.array = leaf.array.take(order, rules[path].axis).reshape(leaf.shape)
    return now


def _sparse(rule: Order, now: Leaves, was: Leaves, allowed: Callable[[str], float]) -> Leaves:
    """Only rows with entries are paired. The empty ones are all alike."""
    indices, data, axis = f"{rule.rows}{_INDICES}", f"{rule.rows}{_DATA}", rule.axis or 0
    (rows, *own), (targets, *theirs) = (_padded(x[indices], x[data], axis) for x in (now, was))
    if own[0].shape != theirs[0].shape:
        return {}
    order = common_order([(own[0], theirs[0], 0.0), (own[1], theirs[1], allowed(data))])
    renumbered, places = np.empty_like(targets), now[indices].array
    renumbered[order] = targets
    places[axis] = renumbered[rows.searchsorted(places[axis])]
    entries = np.lexsort(places[::-1])
    now[indices].array, now[data].array = places[:, entries], now[data].array[entries]
    return now


def _padded(indices: Leaf, data: Leaf, axis: int) -> tuple[Array, Leaf, Leaf]:
    """The numbers of the rows with entries, and the places and the values in each."""
    entries = np.argsort(indices.array[axis], kind="stable")
    places = indices.array[:, entries]
    rows, starts, row_of = np.unique(places[axis], return_index=True, return_inverse=True)
    slots = np.arange(len(entries)) - starts[row_of]
    columns = np.full((len(rows), slots.max() + 1, len(places) - 1), -1)
    values = np.zeros(columns.shape[:2] + data.shape[1:], data.array.dtype)
    columns[row_of, slots], values[row_of, slots] = (
        np.delete(places, axis, 0).T,
        data.array[entries],
    )
    return rows, Leaf(columns, "int64"), Leaf(values, data.dtype)
