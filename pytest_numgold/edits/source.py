"""Two versions of a Python file become one list of fixed text and edits, which makes any mix."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign)


@dataclass(eq=False, kw_only=True)
class Edit:
    """An edit is a changed definition or statement, a hunk of one, or a whole file."""

    file: str
    definition: str | None  # None for a whole file
    old: Sequence[str] | None  # its lines; None where that side lacks it
    new: Sequence[str] | None
    line: int  # the first of them in the working tree, or where they were
    old_line: int = 1  # the same at the base, for a whole definition
    names: frozenset[str] = frozenset()  # by which other code refers to it
    is_function: bool = False
    is_class: bool = False  # a whole one
    is_import: bool = False
    sources: tuple[str, ...] = ()  # all the compiled files that have changed, as one edit
    whole: "Edit | None" = field(default=None, repr=False)  # of a hunk

    @property
    def is_code(self) -> bool:
        """Tell a definition that runs when it is called from one that runs on import."""
        return self.is_function or self.is_class

    @cached_property
    def old_words(self) -> set[str]:
        return _words_of_code(self.old or ())

    @cached_property
    def new_words(self) -> set[str]:
        return _words_of_code(self.new or ())

    @property
    def hunks(self) -> list["Edit"]:
        """Return its hunks, or itself if it can't be divided."""
        return [piece for piece in self._pieces if isinstance(piece, Edit)] or [self]

    def lines(self, applied: Container["Edit"]) -> Sequence[str]:
        if self in applied:
            return self.new or ()
        if not self._pieces:
            return self.old or ()
        return mixed(self._pieces, applied)

    @cached_property
    def _pieces(self) -> list["str | Edit"]:
        old, new = self.old, self.new
        pieces: list[str | Edit] = []
        if old is None or new is None or self.whole or self.definition is None:
            return []
        for kind, start, end, first, last in SequenceMatcher(None, old, new, False).get_opcodes():
            if kind == "equal":
                pieces += new[first:last]
                continue
            spans = [(old[start:end], new[first:last])]
            if end - start == last - first:  # neighbouring lines may be separate changes
                spans = [([a], [b]) for a, b in zip(*spans[0], strict=True)]
            pieces += [
                Edit(
                    file=self.file,
                    definition=self.definition,
                    old=before,
                    new=after,
                    line=self.line + first + offset,
                    whole=self,
                )
                for offset, (before, after) in enumerate(spans)
            ]
        return pieces


Pieces = list[str | Edit]


def mixed(pieces: Pieces, applied: Container[Edit]) -> list[str]:
    return [
        line
        for piece in pieces
        for line in ([piece] if isinstance(piece, str) else piece.lines(applied))
    ]


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings():  # the user's import has given them already
        warnings.simplefilter("ignore")
        return ast.parse(text)


def _words_of_code(lines: Sequence[str]) -> set[str]:
    """Return the words of some lines, but for those of their comments and docstrings."""
    text = "\n".join(lines)
    with suppress(SyntaxError, ValueError, RecursionError):  # a hunk may not stand alone
        tree = parse(f"if 1:\n{text}" if text[:1].isspace() else text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        text = ast.unparse(tree).replace("\\n", " ")  # as it spells the lines of a string
    return set(re.findall(r"\w+", text))


def pieces_of(file: str, old: str, new: str) -> Pieces:
    """Merge two versions of a file. Raise SyntaxError or ValueError if either isn't Python."""
    sides = [_units(parse(text).body, text.split("\n")) for text in (old, new)]
    shebang = new.split("\n")[:1] if new.startswith("#!") else []
    return [*shebang, *_merged(file, "", 1, *sides)]


class _Unit(NamedTuple):
    """A unit is a statement, those that share a line, or one name of an import."""

    node: ast.stmt
    code: str  # equal where only comments, docstrings or layout differ
    name: str | None  # that it binds, by which it is paired with its other version
    line: int
    lines: list[str]
    source: list[str]  # of the whole file

    @property
    def key(self) -> str:
        return self.name or self.code


def _first_line(node: ast.stmt) -> int:
    return int(min(x.lineno for x in (node, *getattr(node, "decorator_list", ()))))


def _units(body: list[ast.stmt], source: list[str]) -> list[_Unit]:
    groups: list[list[ast.stmt]] = []
    for node in body:
        if groups and node.lineno == groups[-1][-1].end_lineno:
            groups[-1].append(node)
        else:
            groups.append([node])
    units: list[_Unit] = []
    for node, *others in groups:
        line, last = _first_line(node), [node, *others][-1].end_lineno
        if isinstance(node, _IMPORTS) and not others:
            units += _imported_names(node, source)
        else:
            code = "".join(map(_code, (node, *others)))
            name = None if others else _name(node)
            units.append(_Unit(node, code, name, line, source[line - 1 : last], source))
    return units


def _imported_names(node: ast.Import | ast.ImportFrom, source: list[str]) -> Iterator[_Unit]:
    indent, start = source[node.lineno - 1][: node.col_offset], "import"
    if isinstance(node, ast.ImportFrom):
        start = f"from {'.' * node.level}{node.module or ''} import"
    for alias in node.names:
        code = f"{start} {ast.unparse(alias)}"
        name = None if alias.name == "*" else alias.asname or alias.name
        yield _Unit(node, code, name, alias.lineno, [indent + code], source)


def _code(node: ast.stmt) -> str:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    docstrings = (
        ast.get_docstring(x, False) for x in ast.walk(node) if isinstance(x, _DEFINITIONS)
    )
    code = ast.dump(node)
    for text in filter(None, docstrings):
        code = code.replace(f"Expr(value=Constant(value={text!r})), ", "", 1)
    return code


def _name(node: ast.stmt) -> str | None:
    if isinstance(node, _DEFINITIONS):
        return node.name
    if isinstance(node, _ASSIGNMENTS):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return None


def _pairs(old: list[_Unit], new: list[_Unit]) -> list[tuple[_Unit | None, _Unit | None]]:
    """Pair the units, in the new order. A definition may have moved, but a statement may not."""
    counts = Counter(x.name for x in old) | Counter(x.name for x in new)
    keys = [[x.key if counts[x.name] == 1 else x.code for x in side] for side in (old, new)]
    blocks = SequenceMatcher(None, keys[0], keys[1], False).get_opcodes()
    gone = [unit for kind, a, b, _, _ in blocks if kind != "equal" for unit in old[a:b]]
    earlier: dict[int, _Unit] = {}
    for kind, a, b, c, d in blocks:
        if kind == "equal":
            earlier |= dict(zip(map(id, new[c:d]), old[a:b], strict=True))
            continue
        for unit in new[c:d]:
            if isinstance(unit.node, _DEFINITIONS + _IMPORTS):
                alike = [x for x in gone if x.key == unit.key]
            else:
                alike = [x for x in old[a:b] if x in gone and _is_same_kind(x, unit)]
            if alike:
                earlier[id(unit)] = alike[0]
                gone.remove(alike[0])
    pairs: list[tuple[_Unit | None, _Unit | None]] = []
    for _, a, b, c, d in blocks:
        pairs += [(unit, None) for unit in old[a:b] if unit in gone]
        pairs += [(earlier.get(id(unit)), unit) for unit in new[c:d]]
    return pairs


def _is_same_kind(first: _Unit, second: _Unit) -> bool:
    return first.name == second.name and type(first.node) is type(second.node)


def _merged(file: str, scope: str, line: int, old: list[_Unit], new: list[_Unit]) -> Pieces:
    pieces: Pieces = []
    on_both_sides = {unit.name for unit in old} & {unit.name for unit in new}
    for before, after in _pairs(old, new):
        unit = after or before
        assert unit is not None
        if after:
            line = after.line
        if before and after and before.code == after.code:
            pieces += after.lines
        elif before and after and (indent := _shared_indent(before, after)):
            pieces += [*_merged_class(file, scope, before, after), f"{indent}pass"]
        elif unit.code:
            # One more assignment to a name is an edit of its own, which no other one needs.
            is_named = unit.name and ((before and after) or unit.name not in on_both_sides)
            names = re.findall(r"(?:^|[(, ])(\w+)", unit.name or "") if is_named else []
            edit = Edit(
                file=file,
                definition=scope + unit.name if unit.name else scope.rstrip(".") or "<module>",
                old=before.lines if before else None,
                new=after.lines if after else None,
                line=line,
                old_line=before.line if before else 1,
                names=frozenset(names),
                is_function=isinstance(unit.node, _FUNCTIONS),
                is_class=isinstance(unit.node, ast.ClassDef),
                is_import=isinstance(unit.node, _IMPORTS),
            )
            pieces.append(edit)
        if after:
            line += len(after.lines)
    return pieces


def _shared_indent(*units: _Unit) -> str | None:
    """Return the indent of their bodies, if both are classes whose statements can be mixed."""
    indents = set()
    for unit in units:
        if not isinstance(unit.node, ast.ClassDef):
            return None
        first = unit.node.body[0]
        indents.add(unit.source[first.lineno - 1][: first.col_offset])
    return indents.pop() if len(indents) == 1 and min(indents).isspace() else None


def _merged_class(file: str, scope: str, before: _Unit, after: _Unit) -> Pieces:
    heads, bodies = [], []
    for unit in (before, after):
        assert isinstance(unit.node, ast.ClassDef)
        lines = unit.source[unit.line - 1 : _first_line(unit.node.body[0]) - 1]
        heads.append([x for x in lines if x.strip() and not x.lstrip().startswith("#")])
        bodies.append(_units(unit.node.body, unit.source))
    name, head = f"{scope}{after.name}", list[str | Edit](heads[1])
    if heads[0] != heads[1]:
        head = [Edit(file=file, definition=name, old=heads[0], new=heads[1], line=after.line)]
    return head + _merged(file, f"{name}.", after.line + len(heads[1]), *bodies)
