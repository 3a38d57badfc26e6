"""Traces the arrays that each line of the project's own code leaves behind."""

import ast
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.compare.findings import Line, Site
from pytest_numgold.runtime.imports import Author, author_of
from pytest_numgold.runtime.operators import enters_compiled_code
from pytest_numgold.values.libraries import is_array, is_instance, is_tensor

# Every line is read, so only this many items of a container are, and only this deep.
_MOST_ITEMS = 64
_DEEPEST = 2
_ALLOCATORS = {
    "numpy": ("empty", "empty_like"),
    "cupy": ("empty", "empty_like"),
    "torch": ("empty", "empty_like", "empty_strided"),
}

Tracer = Callable[[FrameType, str, Any], Any]

# A chain is a name and its attributes, such as ("self", "state").
Chain = tuple[str, ...]

_CLOCKS = frozenset({"time", "perf_counter", "monotonic", "process_time", "default_timer", "timer"})


class Statement(NamedTuple):
    """Says what one statement of the source may change."""

    line: int
    changes: tuple[Chain, ...]  # what it assigns to, calls a method of, or passes to a call
    allocator: Chain  # the function in `target = function(...)`, whose target then comes first
    is_timing: bool  # its plain floats are clock readings, which always differ


class Lines:
    """Tells `on_step` of each statement of this thread as it ends, and what it may change."""

    def __init__(self, on_step: Callable[[Site, list[Any]], None]) -> None:
        self.on_step = on_step
        self.is_reading = False
        self._compiled_depth = 0

    @contextmanager
    def traced(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(outer)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        """Return the trace function for a new frame, if it is the project's and isn't compiled."""
        code = frame.f_code
        if enters_compiled_code(code):
            self._compiled_depth += 1
            return self._in_compiled_code
        if self._compiled_depth or author_of(code.co_filename) is not Author.PROJECT:
            return None
        statements = statements_of(code.co_filename)
        running = None

        def on_event(frame: FrameType, event: str, argument: Any) -> Tracer:
            nonlocal running
            now = statements.get(frame.f_lineno)
            # The lines of one statement run in any order, and a loop may hold just one statement.
            if running and (
                event == "return" or (event == "line" and (now and now.line) != running.line)
            ):
                self._end(running, frame, argument)
            if event == "line":
                running = now
            if event == "exception" and running:  # so it has bound nothing
                running = running._replace(allocator=())
            return on_event

        return on_event

    def _in_compiled_code(self, frame: FrameType, event: str, argument: Any) -> Tracer:
        if event == "return":
            self._compiled_depth -= 1
        return self._in_compiled_code

    def _end(self, statement: Statement, frame: FrameType, returned: Any) -> None:
        """Read the arrays that a statement has left behind."""
        self.is_reading = True
        try:
            names = frame.f_locals
            values = [returned, *(_resolved(x, names, frame.f_globals) for x in statement.changes)]
            arrays = [x for value in values for x in arrays_of(value, not statement.is_timing)]
            if _is_allocator(statement.allocator, names, frame.f_globals):
                _clear(_bound(statement.changes[0], names, frame.f_globals))
            elif arrays:
                self._step(frame, statement.line, arrays)
        finally:
            self.is_reading = False

    def _step(self, frame: FrameType, line: int, arrays: list[Any]) -> None:
        self.on_step(Site(Line(frame.f_code.co_filename, line)), arrays)


def _resolved(chain: Chain, names: Mapping[str, Any], others: Mapping[str, Any]) -> Any:
    """Follow a chain up to its first array, without calling a property."""
    value = names.get(chain[0], others.get(chain[0]))
    for name in chain[1:]:
        attributes = getattr(value, "__dict__", {})
        found = (x[name] for x in (attributes, attributes.get("_buffers", ())) if name in x)
        if not is_array(value):
            value = next(found, None)
    return value


def arrays_of(value: Any, floats: bool, depth: int = 0) -> Iterator[Any]:
    """Yield the arrays in a value, and its plain `floats` if asked.

    Integers are left out, since a width or a process id differs by design.
    """
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biufcV":
            yield value
    elif isinstance(value, float | complex | np.inexact):
        if floats or isinstance(value, np.generic):
            yield value
    elif (
        is_array(value)
        or is_instance(value, "jax", "Array")
        or is_instance(value, "cupy", "ndarray")
        or is_instance(value, "scipy.sparse", "sparray", "spmatrix")  # in any order of storage
    ):
        yield value
    elif is_instance(value, "pandas", "DataFrame", "Series"):
        yield from arrays_of(np.asarray(value), floats)
    elif depth < _DEEPEST and isinstance(value, dict | list | tuple):
        # Read the end, which is where a loop appends.
        items = value.values() if isinstance(value, dict) else value
        for item in islice(reversed(items), _MOST_ITEMS):
            yield from arrays_of(item, floats, depth + 1)
    elif depth == 0 and not isinstance(value, type | type(sys)):
        # Sort by name, since another release of its class may set them in another order.
        for _, item in sorted(getattr(value, "__dict__", {}).items(), key=lambda x: str(x[0])):
            yield from arrays_of(item, False, _DEEPEST)


def _is_allocator(function: Chain, names: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
    """Tell whether a name stands for a function such as `np.empty`.

    It goes by the object, since a function of the project may have any name.
    """
    if not function:
        return False
    if function[1:] and function[-1] == "new_empty":
        return is_tensor(_bound(function[:-1], names, others))
    called = _bound(function, names, others)
    return called is not None and any(
        called is getattr(sys.modules.get(library), name, None)
        for library, allocators in _ALLOCATORS.items()
        for name in allocators
    )


def _bound(chain: Chain, names: Mapping[str, Any], others: Mapping[str, Any]) -> Any:
    """Return the value of a chain, or None unless each name in it is a plain attribute."""
    value = names.get(chain[0], others.get(chain[0]))
    for name in chain[1:]:
        if hasattr(type(value), name):  # such as a property
            return None
        value = getattr(value, "__dict__", {}).get(name)
    return value


def _clear(array: Any) -> None:
    """Zero new memory, which would otherwise differ in every line that fills a part of it."""
    with suppress(TypeError, ValueError, RuntimeError):
        if getattr(array, "dtype", object) != object:  # noqa: E721
            array[...] = 0


@lru_cache(maxsize=256)
def statement_nodes(file: str) -> list[ast.stmt]:
    """Return all statements of a source file, nested ones too, in the order of their lines."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    return sorted(nodes, key=lambda node: node.lineno)


@lru_cache(maxsize=256)
def statements_of(file: str) -> dict[int, Statement]:
    """Map each line of a file to its statement. Of a loop or a branch, only the head counts."""
    statements = {}
    readings: set[Chain] = set()  # the names that hold a reading of a clock
    for node in statement_nodes(file):
        parts = [x for part in head_of(node) for x in ast.walk(part)]
        calls = [part for part in parts if isinstance(part, ast.Call)]
        targets = {chain_of(x) for x in parts if isinstance(getattr(x, "ctx", None), ast.Store)}
        passed = {chain_of(x) for call in calls for x in _given_to(call)}
        is_timing = any(_called(call) in _CLOCKS for call in calls) or any(
            chain_of(part) in readings for part in parts
        )
        if is_timing:
            readings |= targets - {()}
        changes = (*sorted(targets - {()}), *sorted(passed - targets - {()}))
        last = max(getattr(part, "end_lineno", 0) or 0 for part in parts) if parts else node.lineno
        for line in range(node.lineno, max(last, node.lineno) + 1):
            statements[line] = Statement(node.lineno, changes, _assigned_call(node), is_timing)
    return statements


def _assigned_call(node: ast.stmt) -> Chain:
    """Return the function of a statement such as `self.x = np.empty(n)`.

    A statement with a subscript or `out=` has none.
    """
    if not (isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)):
        return ()
    call = node.value
    parts = (x for side in (*node.targets, call.func) for x in ast.walk(side))
    is_plain = all(isinstance(x, ast.Name | ast.Attribute | ast.expr_context) for x in parts)
    binds_more = any(isinstance(x, ast.NamedExpr) for x in ast.walk(call))
    has_out = any(keyword.arg in ("out", None) for keyword in call.keywords)
    return chain_of(call.func) if is_plain and not (binds_more or has_out) else ()


def head_of(node: ast.stmt) -> list[ast.AST]:
    """Return the parts of a statement, without the statements nested in it."""
    nested = (ast.stmt, ast.ExceptHandler, ast.match_case)
    return [child for child in ast.iter_child_nodes(node) if not isinstance(child, nested)]


def _given_to(call: ast.Call) -> Iterator[ast.AST]:
    yield from call.args
    yield from (keyword.value for keyword in call.keywords)
    if isinstance(call.func, ast.Attribute):
        yield call.func.value


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def chain_of(node: ast.AST) -> Chain:
    """Return a dotted name up to its first subscript, or () if it starts from no name."""
    names: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        names = [node.attr, *names] if isinstance(node, ast.Attribute) else []
        node = node.value
    return (node.id, *names) if isinstance(node, ast.Name) else ()
