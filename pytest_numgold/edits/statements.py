"""These functions find the statements that an edit has changed, whatever its layout."""

import ast
import copy
import sys
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple, TypeGuard

from pytest_numgold.edits.source import Edit, parse

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


class Statement(NamedTuple):
    """This is a simple statement, or the head of a compound one."""

    code: tuple[str, str]  # the blocks that it lies in, and what it says
    lines: range
    node: ast.AST
    edited: Collection[int] = ()  # those of its lines whose text the other version lacks


class Changes(NamedTuple):
    """These are the statements that only one of the versions has."""

    old: list[Statement]
    new: list[Statement]

    @property
    def may_act_unseen(self) -> bool:
        """Tell whether one is a call for its effect alone, or gives a parameter another default."""
        old, new = (
            {name: x for each in side for name, x in _defaults(each.node).items()} for side in self
        )
        if any(old[name] != new[name] for name in old.keys() & new.keys()):
            return True
        return any(isinstance(x.node, ast.Expr) for x in (*self.old, *self.new))


def changed_statements(edit: Edit) -> Changes:
    """Return the changes of a whole definition."""
    old = _statements(edit.old, edit.old_line, edit.new)
    new = _statements(edit.new, edit.line, edit.old)
    changes = Changes([], [])
    matcher = SequenceMatcher(None, [x.code for x in old], [x.code for x in new], autojunk=False)
    for kind, start, end, first, last in matcher.get_opcodes():
        if kind != "equal":
            changes.old.extend(old[start:end])
            changes.new.extend(new[first:last])
    return changes


def _defaults(node: ast.AST) -> dict[str, str]:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return {}
    given = node.args
    positional = reversed([*given.posonlyargs, *given.args])
    pairs = [
        *zip(positional, reversed(given.defaults), strict=False),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    return {parameter.arg: ast.dump(default) for parameter, default in pairs if default}


def constants_of(edit: Edit) -> list[float]:
    """Return the numbers in a definition: first those that changed, each beside its partner."""
    old, new = (dict.fromkeys(_numbers_in(_parsed(lines, 1))) for lines in (edit.old, edit.new))
    changed = zip_longest((x for x in old if x not in new), (x for x in new if x not in old))
    changes = changed_statements(edit)
    beside = _numbers_in([statement.node for statement in (*changes.old, *changes.new)])
    found = (*(x for pair in changed for x in pair if x is not None), *beside, *old)
    return list(dict.fromkeys(found))


def _numbers_in(nodes: Sequence[ast.AST]) -> Iterator[float]:
    for node in nodes:
        is_negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
        value: Any = getattr(getattr(node, "operand", None) if is_negated else node, "value", None)
        if type(value) in (int, float) and abs(value) < sys.float_info.max:
            yield float(-value if is_negated else value)
        else:
            yield from _numbers_in(list(ast.iter_child_nodes(node)))


def docstring_lines(edit: Edit) -> set[str]:
    """Return the lines of the docstrings in either version of a definition, without indents."""
    found = set()
    for lines in (edit.old, edit.new):
        for node in (x for top in _parsed(lines, 1) for x in ast.walk(top)):
            if lines and _is_docstring(node):
                found |= {x.strip() for x in lines[node.lineno - 1 : node.end_lineno]}
    return found


def is_prose(hunk: Edit) -> bool:
    """Tell whether a hunk of a definition changes only lines inside its docstrings."""
    if hunk.whole is None:
        return False
    lines = {line.strip() for line in (*(hunk.old or ()), *(hunk.new or ()))}
    return lines <= docstring_lines(hunk.whole) and not any('"""' in x or "'''" in x for x in lines)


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


def _statements(
    lines: Sequence[str] | None, first: int, other: Sequence[str] | None
) -> list[Statement]:
    known = set(other or ())
    edited = {number for number, line in enumerate(lines or (), first) if line not in known}
    statements = (x for node in _parsed(lines, first) for x in _flattened(node, ""))
    return [x._replace(edited=edited.intersection(x.lines)) for x in statements]


def _flattened(node: Any, within: str) -> Iterator[Statement]:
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
        yield Statement((within, ast.dump(head)), lines, node)
    for block in _BLOCKS:
        for child in getattr(node, block, ()):
            yield from _flattened(child, f"{within} {block}")


def _is_docstring(node: ast.AST) -> TypeGuard[ast.Expr]:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
