"""This module adds the contents of files, folders and texts to a walk."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pytest_numgold.values import files, keys
from pytest_numgold.values.leaf import Leaf
from pytest_numgold.values.text import LINES, Text
from pytest_numgold.values.text.tables import names_a_block

if TYPE_CHECKING:
    from pytest_numgold.values.walk import Walk

__tracebackhide__ = True

# The walk hands a part of one of these types to `add_marked`.
MARKS = frozenset({Text, files.Undecoded})


def add_file(walk: Walk, file: Path, path: str) -> None:
    """Add what a file or a folder holds."""

    def is_ignored(steps: str, name: str) -> bool:
        if "." in name:
            walk.ignoring.files.add(path + steps)
        if not walk.ignoring.leaves_out(path + steps):
            return False
        walk.ignoring.for_files.update(x for x in walk.ignore if keys.match(x, path + steps))
        return True

    with files.opened(file, is_ignored) as contents:
        is_empty_text = type(contents) is Text and not contents.content
        if is_empty_text or (type(contents) is dict and not contents):
            walk.remark("{} holds nothing", file.name)
        walk.visit(contents, path, "cpu")


def add_lines(walk: Walk, string: str, path: str) -> None:
    """Add a string of several lines as a text."""
    _add_text(walk, Text(string), path)


def add_marked(walk: Walk, part: Text | files.Undecoded, path: str) -> None:
    """Add a part that a reader of files has marked."""
    if isinstance(part, Text):
        _add_text(walk, part, path)
    else:
        walk.remark("{} isn't text, so its bytes are compared exactly", f"value{path}")
        leaf = Leaf(np.frombuffer(part.content, np.uint8), "uint8", exact=True)
        walk.ignoring.added.add(path + files.UNDECODED)
        walk.add(path + files.UNDECODED, leaf)


def _add_text(walk: Walk, text: Text, path: str) -> None:
    """Add a text's arrays. A key of `ignore` may mean lines or columns, unless it means files."""
    ignoring = walk.ignoring
    strings = [x for x in walk.ignore if isinstance(x, str) and x not in ignoring.for_files]
    globs = [key for key in strings if text.matches(key)]
    # These may stand for a line that comes only now and then.
    wildcards = [key for key in strings if "*" in key]
    walk.ignored += [f"{path}[{glob!r}]" for glob in dict.fromkeys(globs + wildcards)]
    ignoring.for_texts.update(globs)

    def is_ignored(table: str, column: str) -> bool:
        if keys.matches_any(ignoring.for_files, path + table):
            ignoring.added.add(path + table)
        if not walk.ignore or not ignoring.leaves_out(path + column, [*globs, *ignoring.for_files]):
            return False
        walk.ignored.append(path + column)
        ignoring.for_texts.update(x for x in walk.ignore if keys.match(x, path + column))
        return True

    leaves = text.leaves(globs, is_ignored)
    if globs and not leaves[LINES].size:
        raise ValueError(f"ignore leaves no line of value{path}, so nothing would be checked")
    for inner, leaf in leaves.items():
        if leaf.is_label or names_a_block(inner):
            ignoring.added.add(path + inner)
        if leaf.axes:
            leaf.axes = leaf.axes._replace(table=path + leaf.axes.table)
        walk.add(path + inner, leaf)
