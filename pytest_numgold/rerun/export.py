"""Another process exports a base's files while the tests run, since a large tree takes long.

A thread would be simpler, but the tests would see it, and their mocks would reach it.
"""

import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pytest_numgold
from pytest_numgold.rerun.watchdog import Watchdog

_SCRIPT = """
import pathlib, sys
home, top, commit, folder = sys.argv[1:]
sys.path.append(home)
from pytest_numgold.git import export
export(pathlib.Path(top), commit, pathlib.Path(folder))
print("done")  # a test that waits for any child may take the exit status
"""


class EarlyExport:
    """This is an export that may still be under way."""

    def __init__(
        self, top: Path, commit: str, variables: Mapping[str, str], watchdog: Watchdog
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=watchdog.folder), top.name)
        self._watchdog = watchdog
        home = Path(pytest_numgold.__file__).parents[1]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", "-c", _SCRIPT, home, top, commit, self._folder],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        watchdog.watch(self._process.pid)

    def wait(self) -> Path | None:
        """Return the folder, or None if git has failed. Another try then says why."""
        output, _ = self._process.communicate()
        self._watchdog.forget(self._process.pid)
        return self._folder if output.strip() == b"done" else None

    def stop(self) -> None:
        self._watchdog.kill(self._process.pid)
        self._process.communicate()
