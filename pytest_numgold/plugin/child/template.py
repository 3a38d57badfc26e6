"""Processes that import a run's libraries while it runs, so that children can be forked from them.

A fork isn't always like a new process, since its libraries load before the project's own code.
Whoever uses one must check that it computes the same.
"""

import os
import pickle
import select
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from inspect import getattr_static
from pathlib import Path
from typing import IO

import pytest

from pytest_numgold.plugin import startup
from pytest_numgold.plugin.child import main
from pytest_numgold.runtime.imports import is_installed
from pytest_numgold.runtime.start import process_start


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
    """It imports what it is sent until `seal`, and forks from then on."""

    def __init__(self, config: pytest.Config, variables: Mapping[str, str]) -> None:
        self.has_forked = False
        self._seen = set(config.stash[startup.FIRST_MODULES])
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, main.__file__, main.AS_TEMPLATE],
                cwd=config.invocation_params.dir,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._send(process_start().import_path)

    def catch_up(self) -> None:
        """Have it import the libraries that this process has loaded since the last call."""
        if libraries := list(self._new_libraries()):
            self._send(libraries)

    def seal(self) -> None:
        self._send(None)

    def fork(self, output: IO[bytes]) -> Fork | None:
        """Waits for the imports. None if the template has ended, as it does when it is unfit."""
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
        with suppress(OSError), self._requests, self._process:
            self._process.kill()

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _new_libraries(self) -> Iterator[str]:
        """Installed modules, without the tests and plugins that pytest loads in its own way."""
        for name in [name for name in list(sys.modules) if name not in self._seen]:
            self._seen.add(name)
            # An ordinary lookup would load a lazy module.
            spec = getattr_static(sys.modules.get(name), "__spec__", None)
            loader = getattr(spec, "loader", None)
            is_ordinary = isinstance(loader, SourceFileLoader | ExtensionFileLoader)
            if is_ordinary and spec.name == name and is_installed(Path(spec.origin)):
                yield name


class Templates:
    """One for each set of added variables, since libraries read them as they load."""

    def __init__(self, config: pytest.Config) -> None:
        self.have_forked = False
        self._config = config
        self._variables: dict[str, str] = {}
        self._started: dict[frozenset[tuple[str, str]], Template] = {}
        config.add_cleanup(self.close)

    def take_variables(self) -> None:
        """As the conftests have left them, which they often do before importing a library."""
        self._variables = {**os.environ, **process_start().for_children()}

    def prepare(self, added: Mapping[str, str]) -> None:
        """Only on Linux can a template tell whether it is safe to fork."""
        if sys.platform == "linux":
            template = self.get(added) or Template(self._config, {**self._variables, **added})
            self._started[frozenset(added.items())] = template
            template.catch_up()

    def get(self, added: Mapping[str, str]) -> Template | None:
        return self._started.get(frozenset(added.items()))

    def seal(self) -> None:
        for template in self._started.values():
            template.seal()

    def close(self) -> None:
        while self._started:
            _, template = self._started.popitem()
            template.close()
            self.have_forked |= template.has_forked
