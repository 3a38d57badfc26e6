"""A test's key: the same at every width, in every process, and from every working directory."""

import os
from functools import lru_cache
from pathlib import Path

import pytest


def key_of(item: pytest.Item, root: Path) -> str:
    return f"{path_from(root, item.path)}::{name_in_file(item)}"


@lru_cache(maxsize=256)
def path_from(root: Path, path: Path) -> str:
    relative = Path(os.path.relpath(path, root)).as_posix()
    return "" if relative == "." else relative


def name_in_file(item: pytest.Item) -> str:
    names = [item.name]
    for node in item.parent.iter_parents() if item.parent else ():
        if isinstance(node, pytest.File | pytest.Directory | pytest.Session):
            break
        names.append(node.name)
    return "::".join(reversed(names))
