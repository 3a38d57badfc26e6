"""A test's key: the same at every width, in every process, and from every working directory."""

from pathlib import Path

import pytest

from pytest_numgold.store.homes import path_from


def key_of(item: pytest.Item, root: Path) -> str:
    return f"{path_from(root, item.path)}::{name_in_file(item)}"


def name_in_file(item: pytest.Item) -> str:
    names = [item.name]
    for node in item.parent.iter_parents() if item.parent else ():
        if isinstance(node, pytest.File | pytest.Directory | pytest.Session):
            break
        names.append(node.name)
    return "::".join(reversed(names))
