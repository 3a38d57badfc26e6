"""Carrying an instrument into the processes that a test starts, and seeing where it can't go."""

import os
import pickle
import re
import sys
import traceback
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from pytest_numgold.runtime.variables import variables_set
from pytest_numgold.versions.site import sitecustomize

# They ask the system about itself, as libraries do while they are imported.
_INQUIRERS = (
    "importlib._bootstrap",
    "ctypes.util",
    "platform",
    "joblib.externals.loky.backend.context",
)
# The options of Python under which it doesn't load our sitecustomize.
_WITHOUT_SITE = re.compile(r"\S*( -[BOPbqsuv]+)* -[BOPbqsuv]*[EIS]")


class Inherited:
    """An instrument that the Python processes which a test starts run under too."""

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


class NotingPrograms:
    """An instrument that gives the names of the programs which another one doesn't reach."""

    def __init__(self, instrument: AbstractContextManager[Any]) -> None:
        self.instrument = instrument

    def __enter__(self) -> set[str]:
        if not _unreached:
            sys.addaudithook(_audit)
        _unreached.append(set())
        self.instrument.__enter__()
        return _unreached[-1]

    def __exit__(self, *error: Any) -> None:
        self.instrument.__exit__(*error)


_unreached: list[set[str]] = []  # of each test so far


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "subprocess.Popen":
        command, variables = arguments[1], os.environ if arguments[3] is None else arguments[3]
    elif event == "os.system":
        command, variables = arguments[0], os.environ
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
    callers = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    if not is_reached and set(callers).isdisjoint(_INQUIRERS):
        _unreached[-1].add(name)
