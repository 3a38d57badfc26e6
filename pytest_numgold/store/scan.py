"""This module tells our files from others in a goldens folder. It imports no NumPy."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_numgold.errors import DamagedGoldenError
from pytest_numgold.store import jsontext, names
from pytest_numgold.store.files import Files

ARRAY_FILE = re.compile(r"(?P<stem>.+)\.(?P<digest>[0-9a-f]{32})\.npy")


def walk(root: Path, start: str = "") -> Iterator[tuple[str, list[str]]]:
    """Yield each folder's prefix from `root`, such as "tests/test_a/", with its files' names.

    It follows no link, and passes over hidden folders and the environments.
    """
    for folder, subfolders, files in os.walk(root / start):
        subfolders[:] = sorted(x for x in subfolders if x[0] != "." and x != names.ENVIRONMENTS)
        relative = Path(folder).relative_to(root).as_posix()
        yield "" if relative == "." else f"{relative}/", sorted(files)


def read_json(files: Files, path: str) -> Any:
    """Return what a file holds, or None if it can't be read as JSON."""
    try:
        return jsontext.load(jsontext.read(files, path) or b"", path)
    except (DamagedGoldenError, OSError):
        return None


def claims_to_be_ours(data: Any) -> bool:
    return isinstance(data, dict) and data.get("written_by") == jsontext.GENERATOR
