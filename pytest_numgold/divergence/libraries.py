"""Finds the libraries that a line of the project's code calls."""

import ast
import sys
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

from pytest_numgold.divergence.lines import Chain, chain_of, head_of, statement_nodes
from pytest_numgold.runtime.imports import Author, author_of_module


def libraries_called(frame: FrameType, line: int) -> list[str]:
    """Return the top-level modules of the libraries that a line calls, the outermost call first.

    A line such as `a @ b` calls none by name, so it gets the libraries of its operands.
    """
    nodes: list[ast.AST] = []
    for statement in statement_nodes(frame.f_code.co_filename):
        if statement.lineno == line:
            for part in head_of(statement):
                nodes.extend(ast.walk(part))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    return _libraries_of(called, frame) or _libraries_of(nodes, frame)


def _libraries_of(nodes: Iterable[ast.AST], frame: FrameType) -> list[str]:
    libraries = []
    for node in nodes:
        library = _library_of(chain_of(node), frame)
        if library and library not in libraries:
            libraries.append(library)
    return libraries


def _library_of(chain: Chain, frame: FrameType) -> str | None:
    """Follow a dotted name through the project's own objects, until it reaches a library's."""
    if not chain:
        return None
    value = frame.f_locals.get(chain[0], frame.f_globals.get(chain[0]))
    for attribute in chain[1:]:
        if _is_library(_home_of(value)):
            break
        # Reading the dictionary runs no property.
        value = getattr(value, "__dict__", {}).get(attribute)
    home = _home_of(value)
    return home if _is_library(home) else None


def _home_of(value: Any) -> str:
    """Return the top-level module that defines a module, a function or an object's class."""
    name = type(value).__module__
    if isinstance(value, ModuleType):
        name = value.__name__
    elif callable(value):
        name = getattr(value, "__module__", None) or name
    return str(name).partition(".")[0]


def _is_library(name: str) -> bool:
    module = sys.modules.get(name)
    # pytest may have imported a test module without entering it in `sys.modules`.
    if module is None or name == "builtins":
        return False
    return author_of_module(module) is not Author.PROJECT
