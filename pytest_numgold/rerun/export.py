"""Another process exports a base's files while the tests run, since a large tree takes long.

It then compiles the edited modules, which each child would otherwise do. A thread would be
simpler, but the tests would see it, and their mocks would reach it.
"""

import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pytest_numgold
from pytest_numgold.rerun.watchdog import Watchdog
from pytest_numgold.versions.checkout import bytecode_of

_SCRIPT = """
import pathlib, py_compile, sys
home, top, commit, folder, bytecode = sys.argv[1:]
sys.path.append(home)
from pytest_numgold.git import changed_files, export
export(pathlib.Path(top), commit, pathlib.Path(folder))
print("done", flush=True)  # a test that waits for any child may take the exit status
for file in changed_files(pathlib.Path(top), commit):
    if file.endswith(".py") and all(pathlib.Path(x, file).is_file() for x in (top, folder)):
        # By its hash, since a mix may put another text of the same size and time in its place.
        mode = py_compile.PycInvalidationMode.CHECKED_HASH
        py_compile.compile(f"{folder}/{file}", f"{bytecode}/{file}c", invalidation_mode=mode)
"""


class EarlyExport:
    """This is an export that may still be under way."""

    def __init__(
        self, top: Path, commit: str, variables: Mapping[str, str], watchdog: Watchdog
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=watchdog.folder), top.name)
        self._watchdog = watchdog
        home = Path(pytest_numgold.__file__).parents[1]
        arguments = map(str, [home, top, commit, self._folder, bytecode_of(self._folder)])
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", "-c", _SCRIPT, *arguments],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        watchdog.watch(self._process.pid)

    def wait(self) -> Path | None:
        """Return the folder, or None if git has failed. Another try then says why."""
        assert self._process.stdout
        output = self._process.stdout.readline()
        self.stop()
        return self._folder if output.strip() == b"done" else None

    def stop(self) -> None:
        if self._process.poll() is None:
            self._watchdog.kill(self._process.pid)
        else:  # a test may have waited for it, and its id may then be another process's
            self._watchdog.forget(self._process.pid)
        self._process.communicate()
