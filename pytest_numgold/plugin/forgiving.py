"""A probe goes on past a failing assertion.

Other rounding fails an exact assertion, and the values after it would then have no measured noise.
So a probe's child rewrites the tests, as pytest does, to catch what their assertions raise.
"""

import ast

_HANDLER = "try: pass\nexcept (AssertionError, __import__('pytest').fail.Exception): pass"


def forgive_assertions(module: ast.Module) -> None:
    """Change a test module so that a statement which fails an assertion is passed over."""
    _Forgiving().visit(module)


class _Forgiving(ast.NodeTransformer):
    """This wraps assertions and bare calls, except where the test itself expects an error."""

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        return _forgiven(node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if isinstance(node.value, ast.Call | ast.Await):
            return _forgiven(node)
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        if node.handlers:
            return node
        return self.generic_visit(node)

    def visit_With(self, node: ast.With) -> ast.stmt:
        managers = " ".join(ast.unparse(item) for item in node.items).lower()
        if "raises" not in managers and "suppress" not in managers:
            self.generic_visit(node)
        # `pytest.raises` and `pytest.warns` fail as they end.
        return _forgiven(node)


def _forgiven(statement: ast.stmt) -> ast.stmt:
    [wrapper] = ast.parse(_HANDLER).body
    assert isinstance(wrapper, ast.Try)
    for node in ast.walk(wrapper):
        ast.copy_location(node, statement)
    wrapper.body = [statement]
    return wrapper
