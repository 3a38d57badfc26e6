"""A process that imports a run's libraries once, so that children can be forked from it.

A fork isn't always like a new process, since its libraries load before the project's own code.
Whoever uses one must check that it computes the same.
"""

import os
import pickle
import select
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from inspect import getattr_static
from pathlib import Path
from typing import IO

from pytest_numgold.plugin.child import main
from pytest_numgold.runtime.imports import is_installed
from pytest_numgold.runtime.start import process_start


def libraries_among(modules: Iterable[str]) -> list[str]:
    """Installed ones, without the tests and plugins that pytest loads in its own way."""
    # An ordinary lookup would load a lazy module.
    specs = {name: getattr_static(sys.modules.get(name), "__spec__", None) for name in modules}
    return [
        name
        for name, spec in specs.items()
        if isinstance(getattr(spec, "loader", None), SourceFileLoader | ExtensionFileLoader)
        and spec.name == name
        and is_installed(Path(spec.origin))
    ]


class Fork:
    """It has the parts of `Popen` that a child needs. Its exit status is lost."""

    returncode = None

    def __init__(self, stdin: IO[bytes], stdout: IO[bytes]) -> None:
        self.stdin, self.stdout = stdin, stdout
        self.pid: int = pickle.load(stdout)

    def wait(self, timeout: float | None = None) -> None:
        hangup = select.poll()
        hangup.register(self.stdout, select.POLLHUP)
        hangup.poll(timeout and 1000 * timeout)


class Template:
    """For Linux only."""

    def __init__(self, libraries: Sequence[str], variables: Mapping[str, str], cwd: Path) -> None:
        self.has_forked = False
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, main.__file__, main.AS_TEMPLATE],
                cwd=cwd,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as stdin:
            stdin.write(pickle.dumps(libraries) + pickle.dumps(process_start().import_path))

    def fork(self, output: IO[bytes]) -> Fork | None:
        """Waits for the imports. None if the template has ended, as it does when it's unfit."""
        (their_input, writing), (reading, their_output) = os.pipe(), os.pipe()
        stdin, stdout = os.fdopen(writing, "wb"), os.fdopen(reading, "rb")
        with suppress(OSError):
            socket.send_fds(self._requests, [b"."], [their_input, their_output, output.fileno()])
        os.close(their_input)
        os.close(their_output)
        try:
            fork = Fork(stdin, stdout)
        except EOFError:
            stdin.close()
            stdout.close()
            return None
        self.has_forked = True
        return fork

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._requests.close()
