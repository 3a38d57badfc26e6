"""Which libraries a line of the project's code uses."""

import ast
import linecache
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import FrameType, ModuleType
from typing import Any

from pytest_numgold.divergence.lines import Chain, chain_of, head_of
from pytest_numgold.runtime.imports import Author, author_of

# The top-level name of a library, and the constant that is taken from it, if any.
Use = tuple[str, float | None]


def uses_of(frame: FrameType, line: int) -> set[Use]:
    """Also through a module's own constant or a default argument, which no test computes."""
    file = frame.f_code.co_filename
    statements = [
        x for x in ast.walk(_parsed(file)) if isinstance(x, ast.stmt) and x.lineno == line
    ]
    chains = {x for node in statements for part in head_of(node) for x in _chains_in(part)}
    defaults = _defaults(file, frame.f_code.co_name)
    uses: set[Use] = set()
    for chain in chains:
        if chain[0] in frame.f_locals and frame.f_locals is not frame.f_globals:
            uses |= _of_value(frame.f_locals[chain[0]], chain[1:], set())
            for other in defaults.get(chain[0], ()):
                uses |= _of_global(frame.f_globals, other, set())
        else:
            uses |= _of_global(frame.f_globals, chain, set())
    return uses


def _of_global(names: Mapping[str, Any], chain: Chain, seen: set[tuple[int, str]]) -> set[Use]:
    if chain[0] not in names or (key := (id(names), chain[0])) in seen:
        return set()
    seen.add(key)
    uses = _of_value(names[chain[0]], chain[1:], seen)
    if isinstance(names[chain[0]], ModuleType) or callable(names[chain[0]]):
        return uses
    for node in _parsed(names.get("__file__") or "").body:
        if isinstance(node, ast.ImportFrom):
            for alias in (x for x in node.names if (x.asname or x.name) == chain[0]):
                package = names.get("__package__", "").rsplit(".", node.level - 1)[:1]
                name = ".".join(filter(None, [*package * bool(node.level), node.module]))
                uses |= _of_value(sys.modules.get(name), (alias.name,), seen)
        elif isinstance(node, ast.Assign) and (chain[0],) in map(chain_of, node.targets):
            uses = uses.union(*(_of_global(names, x, seen) for x in _chains_in(node.value)))
    return uses


def _of_value(value: Any, attributes: Chain, seen: set[tuple[int, str]]) -> set[Use]:
    """No property is called."""
    while attributes and isinstance(value, ModuleType):
        inner = vars(value).get(attributes[0])
        if _is_own(value):
            return _of_global(vars(value), attributes, seen)
        if not isinstance(inner, ModuleType):
            return {(_home_of(value), float(inner) if isinstance(inner, float) else None)}
        value, attributes = inner, attributes[1:]
    stored = getattr(value, "__dict__", {}) if attributes and not callable(value) else {}
    if attributes and attributes[0] in stored and _is_own(sys.modules.get(_home_of(value))):
        return _of_value(stored[attributes[0]], attributes[1:], seen)
    home = _home_of(value)
    return set() if home == "builtins" or _is_own(sys.modules.get(home)) else {(home, None)}


def _home_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    name = getattr(value, "__module__", None) if callable(value) else None
    return str(name or type(value).__module__).partition(".")[0]


def _is_own(module: ModuleType | None) -> bool:
    if module is None:
        return True  # such as a test module that pytest has imported in its own way
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "<")
    return author_of(place) is Author.PROJECT


def _chains_in(node: ast.AST) -> Iterator[Chain]:
    if isinstance(node, ast.Name | ast.Attribute) and (chain := chain_of(node)):
        yield chain
    for child in ast.iter_child_nodes(node):
        yield from _chains_in(child)


def _defaults(file: str, function: str) -> dict[str, list[Chain]]:
    found: dict[str, list[Chain]] = {}
    for node in ast.walk(_parsed(file)):
        if isinstance(node, ast.FunctionDef) and node.name == function:
            given = node.args
            pairs = [
                *zip([*given.posonlyargs, *given.args][::-1], given.defaults[::-1], strict=False),
                *zip(given.kwonlyargs, given.kw_defaults, strict=True),
            ]
            found |= {name.arg: list(_chains_in(default)) for name, default in pairs if default}
    return found


@lru_cache(maxsize=64)
def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return ast.parse("")
