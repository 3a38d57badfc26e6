"""What a line of source may change, as its syntax tells."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

# A name and its attributes, such as ("self", "state").
Chain = tuple[str, ...]

_CLOCKS = frozenset({"time", "perf_counter", "monotonic", "process_time", "default_timer", "timer"})


class Statement(NamedTuple):
    line: int
    changes: tuple[Chain, ...]  # what it assigns to, calls a method of, or passes to a call
    allocates: bool  # it binds memory that nothing has written to
    is_timing: bool  # its plain floats are clock readings, which always differ


@lru_cache(maxsize=256)
def statements_of(file: str) -> dict[int, Statement]:
    """By each of their lines. Of a loop or a branch, only the head counts."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return {}
    statements, readings = {}, set[Chain]()
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    for node in sorted(nodes, key=lambda node: node.lineno):
        parts = [x for part in _head(node) for x in ast.walk(part)]
        calls = [part for part in parts if isinstance(part, ast.Call)]
        targets = {_chain(x) for x in parts if isinstance(getattr(x, "ctx", None), ast.Store)}
        passed = {_chain(x) for call in calls for x in _given_to(call)}
        is_timing = any(_called(call) in _CLOCKS for call in calls) or any(
            _chain(part) in readings for part in parts
        )
        readings |= targets - {()} if is_timing else set()
        value = node.value if isinstance(node, ast.Assign) else None
        allocates = isinstance(value, ast.Call) and "empty" in _called(value).split("_")
        changes = tuple(sorted((targets if allocates else targets | passed) - {()}))
        last = max(getattr(part, "end_lineno", 0) or 0 for part in parts) if parts else node.lineno
        for line in range(node.lineno, max(last, node.lineno) + 1):
            statements[line] = Statement(node.lineno, changes, allocates, is_timing)
    return statements


def _head(node: ast.stmt) -> list[ast.AST]:
    nested = (ast.stmt, ast.ExceptHandler, ast.match_case)
    return [child for child in ast.iter_child_nodes(node) if not isinstance(child, nested)]


def _given_to(call: ast.Call) -> Iterator[ast.AST]:
    yield from call.args
    yield from (keyword.value for keyword in call.keywords)
    if isinstance(call.func, ast.Attribute):
        yield call.func.value


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _chain(node: ast.AST) -> Chain:
    """Up to the first subscript. Empty for what doesn't start from a name."""
    names: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        names = [node.attr, *names] if isinstance(node, ast.Attribute) else []
        node = node.value
    return (node.id, *names) if isinstance(node, ast.Name) else ()
