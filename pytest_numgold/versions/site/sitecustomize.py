"""In each Python process of a checkout: import its code in place of the working tree's.

It also logs what the process loads, reads and starts, so that its owner can tell what really ran.
And it carries an instrument into the processes that a test starts. Python runs this file as it
starts, so it imports nothing but the standard library.
"""

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import CodeType, ModuleType
from typing import Any

FOLDER = os.path.dirname(__file__)
CHECKOUT, INSTRUMENT = "NUMGOLD_CHECKOUT", "NUMGOLD_INSTRUMENT"
# The kinds of entry in the log.
MODULE, CODE, READ, CWD, UNREDIRECTED = "mcrfu"

# As they are before any test can mock them.
_absolute, _decoded, _write, _as_json = os.path.abspath, os.fsdecode, os.write, json.dumps
_LISTINGS = ("os.listdir", "os.scandir")
_AUDITED = frozenset({*_LISTINGS, "open", "exec", "ctypes.dlopen", "subprocess.Popen"})
_NOT_READING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_DIRECTORY", 0)


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


_instruments: list[Any] = []  # held for as long as the process lives


class Trees:
    """`top` is the working tree, and `export` holds the other revision.

    `libraries` are folders inside `top` that aren't its source, such as a virtual environment.
    """

    def __init__(self, top: str, export: str, libraries: Sequence[str]) -> None:
        self.top, self.export, self.libraries = top, export, libraries

    def is_source(self, path: str) -> bool:
        """Whether it lies in the working tree."""
        real = os.path.realpath(path)
        return (
            is_inside(real, self.top)
            and {"site-packages", "dist-packages"}.isdisjoint(real[len(self.top) :].split(os.sep))
            and not any(is_inside(real, folder) for folder in self.libraries)
        )

    def place_of(self, path: str) -> str:
        """Where the other revision has it."""
        if not (os.path.isabs(path) and self.is_source(path)):
            return path
        return self.export + os.path.realpath(path)[len(self.top) :]


class _Redirection:
    """A finder, since an editable install may have its own, which leads into the working tree."""

    def __init__(self, trees: Trees, modules: dict[str, str], log: str) -> None:
        """`modules` are the project's top-level ones, each with the folder of its source."""
        self._modules = modules
        self._trees, self._logged = trees, set[tuple[str, str, str]]()
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def log(self, kind: str, path: object, name: str = "") -> None:
        if isinstance(path, str | bytes | os.PathLike):
            entry = kind, _absolute(_decoded(path)), name
            if entry not in self._logged:
                self._logged.add(entry)
                _write(self._log, f"{_as_json(entry)}\n".encode())

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        trees, others = self._trees, sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = None
        if path and all(is_inside(folder, trees.export) for folder in path):
            spec = PathFinder.find_spec(name, path)
        elif any("editable_loader" in type(x).__module__ for x in others):
            # That of meson-python would build the working tree if it were asked.
            spec = self._in_its_source(name, path)
        if not (spec and spec.has_location):
            specs = (x.find_spec(name, path, target) for x in others if hasattr(x, "find_spec"))
            spec = next(filter(None, specs), None)
        origin = str(spec.origin) if spec and spec.has_location else None
        if spec and origin and not is_inside(origin, trees.export):
            if trees.is_source(origin):
                folder = os.path.dirname(trees.place_of(origin))
                folder = os.path.dirname(folder) if spec.submodule_search_locations else folder
                spec = self._own_spec(name, folder) or self._in_its_source(name, path)
                if not spec:
                    raise ModuleNotFoundError(f"the base has no module {name!r}", name=name)
            else:  # an installed copy stays only where there is no source, and is then refused
                spec = self._in_its_source(name, path) or spec
        if spec and spec.has_location:
            self.log(MODULE, spec.origin, name)
        return spec

    def _in_its_source(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        if path or name not in self._modules:
            return None
        return self._own_spec(name, os.path.join(self._trees.export, self._modules[name]))

    def _own_spec(self, name: str, folder: str) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, [folder])
        return spec if spec and spec.has_location else None

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        try:
            if event in _LISTINGS or (event == "open" and not arguments[2] & _NOT_READING):
                self.log(READ, arguments[0])
            elif event == "exec" and isinstance(arguments[0], CodeType):
                self._log_if_absolute(CODE, arguments[0].co_filename)
            elif event == "ctypes.dlopen":
                self._log_if_absolute(CODE, arguments[0])
            elif event == "subprocess.Popen":
                self._log_program(*arguments)
        except OSError:  # the program has closed the log, or deleted its working directory
            pass

    def _log_if_absolute(self, kind: str, path: object) -> None:
        if isinstance(path, str | os.PathLike) and os.path.isabs(path):
            self.log(kind, path)

    def _log_program(self, program: Any, arguments: Any, folder: Any, variables: Any) -> None:
        import shutil

        words = arguments.split() if isinstance(arguments, str) else [*map(os.fsdecode, arguments)]
        search = os.pathsep.join(os.get_exec_path(variables))
        program = shutil.which(os.fsdecode(program or words[0]), path=search) or ""
        self._log_if_absolute(CODE, program)
        self.log(CWD, folder)
        for word in " ".join(words).split():  # a shell gets its command as one argument
            self._log_if_absolute(READ, word)
        name = os.path.basename(program)
        if name.startswith("python") or os.path.dirname(program) == os.path.dirname(sys.executable):
            given = os.environ if variables is None else variables
            is_reached = CHECKOUT in given and FOLDER in given.get("PYTHONPATH", "")
            if not is_reached or {"-I", "-E", "-S"} & {*words[1:3]}:
                self.log(UNREDIRECTED, program)


def redirect() -> None:
    log, modules, *places = json.loads(os.environ[CHECKOUT])
    trees = Trees(*places)
    redirection = _Redirection(trees, modules, log)
    for name, module in list(sys.modules.items()):
        # A lookup would load a lazy module, which has a type of its own.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and (file.startswith(trees.top) or name.partition(".")[0] in modules):
            redirection.log(MODULE, file, name)
    sys.path[:] = map(trees.place_of, sys.path)
    sys.meta_path.insert(0, redirection)

    # It is called even for `id()`, and Python takes several times as long to call a method.
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _AUDITED:
            redirection.audit(event, arguments)

    sys.addaudithook(audit)


def _start() -> None:
    # The site's own comes first, since it may add to the import path.
    others = [folder for folder in sys.path if os.path.abspath(folder) != FOLDER]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))
    if CHECKOUT in os.environ:
        redirect()
    if INSTRUMENT in os.environ:
        import pickle

        sys.path.append(os.path.join(FOLDER, "..", "..", ".."))
        _instruments.append(pickle.loads(bytes.fromhex(os.environ[INSTRUMENT])))
        sys.path.pop()
        _instruments[0].__enter__()


if __name__ == "sitecustomize":
    _start()
