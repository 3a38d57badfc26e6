"""Proves from a file's source that a test is gone. An uncollected one may only be hidden."""

import ast
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

_DYNAMIC = frozenset({"globals", "locals", "setattr", "exec", "vars"})
_NAMESPACES = frozenset({"f_locals", "f_globals"})
_TESTLESS_BASES = frozenset({"object", "TestCase", "unittest.TestCase"})


class SourceFile:
    """Answers questions about one test file from its syntax. In doubt, a test may exist."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _tree(self) -> ast.Module | None:
        try:
            return ast.parse(self.path.read_bytes())
        except (SyntaxError, ValueError, OSError):
            return None

    @cached_property
    def _binds_dynamically(self) -> bool:
        """Tell whether the file has code that may define tests by computed names."""
        return self._tree is not None and any(
            (isinstance(node, ast.Name) and node.id in _DYNAMIC)
            or (isinstance(node, ast.Attribute) and node.attr in _NAMESPACES)
            or (isinstance(node, ast.alias) and node.name == "*")
            for node in ast.walk(self._tree)
        )

    @cached_property
    def _attributes_set(self) -> set[str]:
        nodes = ast.walk(self._tree) if self._tree else ()
        return {
            x.attr for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)
        }

    def lacks(self, names: Sequence[str]) -> bool:
        """Tell whether no branch binds the last of `names`, inside the classes before it."""
        tree = self._tree
        if tree is None or not names[-1].isidentifier() or self._binds_dynamically:
            return False
        # The module's own doctest has its name, and any code may set an attribute.
        is_doctest = names[-1] == self.path.stem and ">>>" in (ast.get_docstring(tree) or "")
        if is_doctest or names[-1] in self._attributes_set:
            return False
        scopes: list[ast.AST] = [tree]
        for name in names[:-1]:
            scopes = [node for scope in scopes for node in _bindings(scope, name)]
            # The list grows as it is read, by the bases of each class.
            for scope in scopes:
                if not isinstance(scope, ast.ClassDef):
                    return False
                for base in set(map(ast.unparse, scope.bases)) - _TESTLESS_BASES:
                    found = list(_bindings(tree, base))
                    if not found:
                        return False
                    scopes += [node for node in found if node not in scopes]
        return not any(True for scope in scopes for _ in _bindings(scope, names[-1]))

    def may_generate(self, name: str, collected: Collection[str]) -> bool:
        """Tell whether other code may define that test, as a decorator or a factory does.

        `collected` are the names of the functions and classes that pytest did find here.
        """
        tree = self._tree
        if tree is None:
            return False
        classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        for node in (node for scope in (tree, *classes) for node in _in_scope(scope)):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                is_like_test = node.name.lower().startswith("test") or name.startswith(node.name)
                is_class = isinstance(node, ast.ClassDef)
                if (
                    is_like_test
                    and _is_transformed(node)
                    and (is_class or node.name not in collected)
                ):
                    return True
            elif isinstance(node, ast.If | ast.For | ast.While | ast.Try | ast.With | ast.Match):
                is_script = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
                if not is_script and any(_calls_in(node)):
                    return True
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                given = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
                if given & {"__name__", *(each.name for each in classes)}:
                    return True
        return False


def _is_transformed(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    """Tell whether a definition has a metaclass, or a decorator that isn't pytest's own."""
    decorators = map(ast.unparse, node.decorator_list)
    has_metaclass = isinstance(node, ast.ClassDef) and bool(node.keywords)
    return has_metaclass or not all(text.startswith("pytest.") for text in decorators)


def _calls_in(scope: ast.AST) -> Iterator[ast.Call]:
    """Yield the calls in a scope that are made only for their effect."""
    for node in _in_scope(scope):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield node.value


def _in_scope(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of a scope, without entering its functions and classes."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _in_scope(node)


def _bindings(scope: ast.AST, name: str) -> Iterator[ast.AST]:
    """Yield the nodes that bind a name in a scope: definitions, assignments and imports."""
    for node in _in_scope(scope):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            continue
        bound = getattr(node, "asname", None) or getattr(node, "name", getattr(node, "id", None))
        if bound == name:
            yield node
