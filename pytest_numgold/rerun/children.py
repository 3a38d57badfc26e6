"""These instruments carry a probe into the processes that a test starts, and see where it stops."""

import os
import pickle
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

from pytest_numgold.moved import Unreached
from pytest_numgold.results import TestRun
from pytest_numgold.runtime.float64 import Widening, widening_of_test
from pytest_numgold.runtime.imports import is_inquiry
from pytest_numgold.runtime.tf32 import convolutions_seen
from pytest_numgold.runtime.variables import started_xla_backends, variables_set
from pytest_numgold.versions.site import sitecustomize

# The options of Python under which it doesn't load our sitecustomize.
_WITHOUT_SITE = re.compile(r"\S*( -[BOPbqsuv]+)* -[BOPbqsuv]*[EIS]")


class Inherited:
    """This applies an instrument to the Python processes that a test starts as well."""

    def __init__(self, instrument: AbstractContextManager[Any]) -> None:
        self.instrument = instrument

    def __enter__(self) -> Any:
        path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        variables = {
            sitecustomize.INSTRUMENT: pickle.dumps(self.instrument).hex(),
            "PYTHONPATH": os.pathsep.join(
                filter(None, dict.fromkeys([sitecustomize.FOLDER, *path]))
            ),
            # A module compiled under directed rounding may hold other constants.
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        self._stack = ExitStack()
        self._stack.enter_context(variables_set(variables))
        self._stack.callback(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode)
        sys.dont_write_bytecode = True
        return self._stack.enter_context(self.instrument)

    def __exit__(self, *error: object) -> None:
        self._stack.close()


class Together:
    """This enters several instruments as one."""

    def __init__(self, instruments: Sequence[AbstractContextManager[Any]]) -> None:
        self.instruments = instruments

    def __enter__(self) -> None:
        self._stack = ExitStack()
        for instrument in self.instruments:
            self._stack.enter_context(instrument)

    def __exit__(self, *error: object) -> None:
        self._stack.close()


@dataclass
class Reach:
    """This says what one test did that a probe may not reach."""

    programs: set[str] = field(default_factory=set)  # that it started without the probe
    has_xla: bool = False
    has_convolutions: bool = False  # which only the probe of TF32 tells
    widening: Widening = field(default_factory=Widening)

    def uses(self, run: TestRun) -> set[Unreached]:
        used = {
            Unreached.IMPORTS: True,
            Unreached.PROGRAMS: bool(self.programs),
            Unreached.XLA: self.has_xla,
            Unreached.GPU: run.has_gpu,
        }
        return {place for place, is_used in used.items() if is_used}


class Probing:
    """This runs one test under an instrument, and gives its `Reach`."""

    def __init__(self, instrument: AbstractContextManager[Any]) -> None:
        self.instrument = instrument

    def __enter__(self) -> Reach:
        self._stack = ExitStack()
        self._reach = Reach(widening=self._stack.enter_context(widening_of_test()))
        if not _programs:
            sys.addaudithook(_audit)
        _programs[:] = [self._reach.programs]
        convolutions_seen.clear()
        self._stack.enter_context(self.instrument)
        return self._reach

    def __exit__(self, *error: object) -> None:
        self._stack.close()
        self._reach.has_xla = bool(started_xla_backends())
        self._reach.has_convolutions = bool(convolutions_seen)


_programs: list[set[str]] = []  # those of the latest test


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Note each program that starts without the probe."""
    if event == "subprocess.Popen":
        command = arguments[1]
        variables = os.environ if arguments[3] is None else arguments[3]
    elif event == "os.system":
        command = arguments[0]
        variables = os.environ
    else:
        return
    words = [command] if isinstance(command, str | bytes | os.PathLike) else command
    line = " ".join(map(os.fsdecode, words)).removeprefix("/bin/sh -c ")
    name = os.path.basename([*line.split(), ""][0])  # noqa: PTH119
    is_python = line.startswith(sys.executable) or name.startswith("python")
    is_reached = (
        is_python
        and sitecustomize.INSTRUMENT in variables
        and sitecustomize.FOLDER in variables.get("PYTHONPATH", "")
        and not _WITHOUT_SITE.match(line.removeprefix(sys.executable))
    )
    if not (is_reached or is_inquiry()):
        _programs[0].add(name)
