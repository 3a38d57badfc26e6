"""This module lays out JSON for reading in a diff, and names the damage of what it reads."""

import json
from typing import Any

from pytest_numgold.errors import DamagedGoldenError
from pytest_numgold.git import LFS_POINTER
from pytest_numgold.store.files import Files

__tracebackhide__ = True

MAX_BYTES = 32 << 20  # so that a damaged manifest can't fill the memory
GENERATOR = "pytest-numgold"
FORMAT_VERSION = 4

_LONGEST_LINE = 100
_one_line = json.JSONEncoder(allow_nan=False).encode


def dump(data: Any) -> bytes:
    """Return JSON with each record, and each short list, on one line."""
    return (_text(data, "") + "\n").encode("ascii")


def _text(data: Any, indent: str, key: str = "") -> str:
    if not isinstance(data, dict | list):
        return _one_line(data)
    inner = indent + "  "
    if key == "records" and isinstance(data, list):
        return "[\n" + ",\n".join(inner + _one_line(item) for item in data) + f"\n{indent}]"
    if isinstance(data, dict) and data:
        lines = (
            f"{inner}{_one_line(name)}: {_text(item, inner, name)}" for name, item in data.items()
        )
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    line = _one_line(data)
    if isinstance(data, list) and (len(line) > _LONGEST_LINE or "{" in line[:2]):
        return "[\n" + ",\n".join(inner + _text(item, inner) for item in data) + f"\n{indent}]"
    return line


def read(files: Files, path: str) -> bytes | None:
    """Return the bytes of a JSON file, or None if there is no such file."""
    content = files.read(path, MAX_BYTES + 1)
    if content and len(content) > MAX_BYTES:
        problem = f"is larger than the limit of {MAX_BYTES >> 20} MiB"
        raise DamagedGoldenError(files.show(path), problem)
    return content


def load(content: bytes, shown: object) -> Any:
    """Parse JSON, or raise a DamagedGoldenError that says what is wrong with it."""
    try:
        return json.loads(content)
    except RecursionError:
        raise DamagedGoldenError(shown, "is nested far deeper than any golden") from None
    except ValueError as error:
        refuse_lfs_pointer(content, shown)
        if content.startswith(b"<<<<<<<") or b"\n<<<<<<<" in content:
            cure = "keep one side (git checkout --ours or --theirs)"
            raise DamagedGoldenError(shown, "holds merge-conflict markers", cure) from None
        raise DamagedGoldenError(shown, f"is not valid JSON ({error})") from None


def refuse_lfs_pointer(start: bytes, shown: object) -> None:
    if start.startswith(LFS_POINTER):
        raise DamagedGoldenError(shown, "is a Git LFS pointer", "run `git lfs pull`") from None
