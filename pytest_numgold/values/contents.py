"""This module adds the contents of files, folders and texts to a walk."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pytest_numgold.values import files
from pytest_numgold.values.leaf import Leaf
from pytest_numgold.values.text import LINES, WORDS, Text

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
        return walk.ignoring.leaves_out(path + steps)

    with files.opened(file, is_ignored) as contents:
        if type(contents) in (dict, Text) and contents in ({}, Text("")):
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
        walk.remark("{} isn't UTF-8 text, so its bytes are compared exactly", f"value{path}")
        walk.add(path, Leaf(np.frombuffer(part.content, np.uint8), "uint8", exact=True))


def _add_text(walk: Walk, text: Text, path: str) -> None:
    strings = [key for key in walk.ignore if isinstance(key, str)]
    globs = [key for key in strings if text.matches(key)]
    # These may stand for a line that comes only now and then.
    wildcards = [key for key in strings if "*" in key]
    walk.ignored += [f"{path}[{glob!r}]" for glob in dict.fromkeys(globs + wildcards)]
    leaves = text.leaves(globs)
    if globs and not leaves[LINES].array.size:
        raise ValueError(f"ignore leaves no line of value{path}, so nothing would be checked")
    walk.ignoring.added.update((path + WORDS, path + LINES))
    for inner, leaf in leaves.items():
        if not leaf.is_label and walk.ignore and walk.ignoring.leaves_out(path + inner, globs):
            walk.ignored.append(path + inner)
        else:
            leaf.axes = leaf.axes and leaf.axes._replace(table=path + leaf.axes.table)
            walk.add(path + inner, leaf)
