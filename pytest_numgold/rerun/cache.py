"""The bits that a base has computed, kept between runs.

They only ever spare a run that would pass, so they can't fail a test. They are used only for the
same commit, tests, arguments and variables, and while no file that the base read has changed.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from pytest_numgold.check.baseline import BaseValue
from pytest_numgold.rerun.reruns import Invocation

_KEPT = 8
# The shell and pytest change these from one command to the next.
_VOLATILE_VARIABLES = ("_", "OLDPWD", "SHLVL", "PYTEST_CURRENT_TEST")
_VOLATILE_ARGUMENTS = ("--cache-clear", "--basetemp=")

# By a test's id, and then by the name of an assertion.
Values = dict[str, dict[str, BaseValue]]


class _Content(msgspec.Struct):
    inputs: list[tuple[bytes, int, int]]
    values: Values


class BaseCache:
    def __init__(self, folder: Path, invocation: Invocation, *facts: object) -> None:
        """`facts` are whatever else the results depend on."""
        key = [
            [x for x in invocation.arguments if not x.startswith(_VOLATILE_ARGUMENTS)],
            sorted(x for x in invocation.variables.items() if x[0] not in _VOLATILE_VARIABLES),
            invocation.options,
            invocation.folder,
            facts,
        ]
        self._file = folder / f"{xxhash.xxh3_128_hexdigest(ascii(key).encode())}.json"

    def read(self) -> Values:
        with suppress(OSError, msgspec.MsgspecError):
            content = msgspec.json.decode(self._file.read_bytes(), type=_Content)
            if all(_state(known[0]) == known for known in content.inputs):
                return content.values
        return {}

    def write(self, values: Values, inputs: Iterable[str]) -> None:
        content = _Content([_state(os.fsencode(path)) for path in inputs], values)
        with suppress(OSError):
            self._file.write_bytes(msgspec.json.encode(content))
            by_age = sorted(self._file.parent.iterdir(), key=lambda each: -each.stat().st_mtime)
            for old in by_age[_KEPT:]:
                shutil.rmtree(old) if old.is_dir() else old.unlink()


def _state(path: bytes) -> tuple[bytes, int, int]:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return path, -1, -1
    return path, status.st_size, status.st_ctime_ns + status.st_mtime_ns
