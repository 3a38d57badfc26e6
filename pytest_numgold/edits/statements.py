"""These functions find the statements that an edit has changed, whatever its layout."""

import ast
import copy
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple, TypeGuard

from pytest_numgold.edits.source import Edit, parse

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


class Changes(NamedTuple):
    """These are the lines of each statement that only one of the versions has."""

    old: list[range]
    new: list[range]


class _Statement(NamedTuple):
    """This is a simple statement, or the head of a compound one."""

    code: tuple[str, str]  # the blocks that it lies in, and what it says
    lines: range


def changed_statements(edit: Edit) -> Changes:
    """Return the changes of a whole definition."""
    old = _statements(edit.old, edit.old_line)
    new = _statements(edit.new, edit.line)
    changes = Changes([], [])
    matcher = SequenceMatcher(None, [x.code for x in old], [x.code for x in new], autojunk=False)
    for kind, start, end, first, last in matcher.get_opcodes():
        if kind != "equal":
            changes.old.extend(x.lines for x in old[start:end])
            changes.new.extend(x.lines for x in new[first:last])
    return changes


def docstring_lines(edit: Edit) -> set[str]:
    """Return the lines of the docstrings in either version of a definition, without indents."""
    found = set()
    for lines in (edit.old, edit.new):
        for node in (x for top in _parsed(lines, 1) for x in ast.walk(top)):
            if lines and _is_docstring(node):
                found |= {x.strip() for x in lines[node.lineno - 1 : node.end_lineno]}
    return found


def _parsed(lines: Sequence[str] | None, first: int) -> list[Any]:
    """Parse lines that may be indented. The head of a class alone gives no statement."""
    if not lines:
        return []
    is_indented = lines[0][:1].isspace()
    try:
        module: Any = parse("\n".join(["if 1:" if is_indented else "", *lines]))
    except SyntaxError:
        return []
    ast.increment_lineno(module, first - 2)
    return list(module.body[0].body if is_indented else module.body)


def _statements(lines: Sequence[str] | None, first: int) -> list[_Statement]:
    return [x for node in _parsed(lines, first) for x in _flattened(node, "")]


def _flattened(node: Any, within: str) -> Iterator[_Statement]:
    if _is_docstring(node):
        return
    head = copy.copy(node)
    for block in _BLOCKS:
        if hasattr(head, block):
            setattr(head, block, [])
    parts: list[Any] = [x for x in ast.walk(head) if hasattr(x, "lineno")]
    last = max(x.lineno if x is head else x.end_lineno for x in parts)
    lines = range(min(x.lineno for x in parts), last + 1)
    if not isinstance(node, ast.Global | ast.Nonlocal):  # which never run
        yield _Statement((within, ast.dump(head)), lines)
    for block in _BLOCKS:
        for child in getattr(node, block, ()):
            yield from _flattened(child, f"{within} {block}")


def _is_docstring(node: ast.AST) -> TypeGuard[ast.Expr]:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
