"""A review sees both sides of each `assert`, by adding a call to what pytest makes of it.

pytest keeps each part of an assertion in a variable of its own, so nothing is evaluated twice.
"""

import ast
from collections.abc import Iterator

from pytest_numgold.capture import operands

_ALIAS = "@numgold"  # which is no name that a test could use


def report_operands(module: ast.Module) -> None:
    """Change a module that pytest has rewritten, so that it hands its operands to the watcher."""
    imports = (x for x in module.body if isinstance(x, ast.Import))
    for statement in (x for x in imports if x.names[-1].asname == "@pytest_ar"):
        statement.names.append(ast.copy_location(ast.alias(operands.__name__, _ALIAS), statement))
    nodes = list(_compound_statements(module))
    uses_jax = any(_imports_jax(x) for node in nodes for x in getattr(node, "body", ()))
    for node in nodes:
        for field in ("body", "orelse", "finalbody"):
            if statements := getattr(node, field, None):
                for statement in statements if uses_jax and node is not module else ():
                    _report_result(statement)
                setattr(node, field, list(_with_calls(statements)))


def _compound_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield each node that holds statements. Unlike `ast.walk`, this spares the expressions."""
    yield node
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            if hasattr(child, "body") or hasattr(child, "cases"):
                yield from _compound_statements(child)


def _imports_jax(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import):
        return any(alias.name.partition(".")[0] == "jax" for alias in statement.names)
    return isinstance(statement, ast.ImportFrom) and f"{statement.module}.".startswith("jax.")


def _report_result(statement: ast.stmt) -> None:
    """Hand over what a bare call returns, since no Python runs in a call of a jitted function."""
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        name = getattr(call.func, "attr", getattr(call.func, "id", "function"))
        function = ast.Attribute(ast.Name(_ALIAS, ast.Load()), "dropped", ast.Load())
        statement.value = ast.copy_location(
            ast.Call(function, [call, ast.Constant(name)], []), call
        )
        ast.fix_missing_locations(statement)


def _with_calls(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for place, statement in enumerate(statements):
        value = _part_of_assertion(statement)
        sides: list[ast.expr] = []
        if isinstance(value, ast.Compare):
            sides = [value.left, *value.comparators]
        elif isinstance(value, ast.Call) and not _is_compared(statements, place):
            sides = value.args  # as in `assert np.allclose(a, b)`
        if names := [ast.Name(x.id, ast.Load()) for x in sides if isinstance(x, ast.Name)]:
            function = ast.Attribute(ast.Name(_ALIAS, ast.Load()), "operands", ast.Load())
            call = ast.Expr(ast.Call(function, list(names), []))
            yield ast.fix_missing_locations(ast.copy_location(call, statement))
        yield statement


def _part_of_assertion(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.Assign(targets=[ast.Name(name)], value=value) if name.startswith("@py_assert"):
            return value
    return None


def _is_compared(statements: list[ast.stmt], place: int) -> bool:
    """Tell whether a comparison follows in the same assertion, which then has the true sides."""
    for statement in statements[place + 1 :]:
        value = _part_of_assertion(statement)
        if value is None or isinstance(value, ast.Compare):
            return value is not None
    return False
