"""Keep each Python process of a rerun inside its copy of the project.

Imports that would lead into the working tree are led to the copy. A file outside the copy is saved
in the journal before the process changes it. A base also logs what it loads, reads and starts, so
that its parent can tell what really ran. And an instrument is carried into the processes that a
test starts. Python runs this file as it starts, so it imports only the standard library.
"""

import os
import re
import stat
import sys
from _thread import get_ident
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location

# These are bound now, before a test can mock them.
from json import dumps, loads
from os import fsdecode, write
from os.path import abspath, basename, dirname, isabs, isdir, join, lexists, realpath
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING or __name__ != "sitecustomize":
    from pytest_numgold.versions.site.numgold_journal import Journal
else:
    from numgold_journal import Journal

FOLDER = dirname(__file__)
SANDBOX = "NUMGOLD_SANDBOX"  # holds the `Settings`
CHECKOUT = "NUMGOLD_CHECKOUT"  # holds the commit, in a copy of another revision
INSTRUMENT = "NUMGOLD_INSTRUMENT"

# These are the kinds of entry in a base's log.
MODULE = "module"
CODE = "code"  # it was run by its path
READ = "read"
RESULT = "result"  # a file was read which the user's run has written
CWD = "cwd"  # a program was started there
UNREDIRECTED = "unredirected"  # a Python was started that won't load this file

_LISTINGS = ("os.listdir", "os.scandir")
# These events change a file, given by the argument at this place, also through a link.
_CHANGES_FILE = {"os.truncate": 0, "os.chmod": 0, "os.utime": 0, "shutil.copyfile": 1}
# These add or remove a name. Each has the places of the name and of its folder's descriptor.
_CHANGES_NAME = {
    "os.mkdir": (0, 2),
    "os.remove": (0, 1),
    "os.rmdir": (0, 1),
    "os.link": (1, 3),
    "os.symlink": (1, 2),
}
_OTHER_EVENTS = ("open", "exec", "ctypes.dlopen", "sqlite3.connect", "os.rename", "shutil.rmtree")
_PROGRAMS = ("subprocess.Popen", "os.system")
_AUDITED = frozenset({*_LISTINGS, *_CHANGES_FILE, *_CHANGES_NAME, *_OTHER_EVENTS, *_PROGRAMS})
_SURELY_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_WRITING = _SURELY_WRITING | os.O_RDWR
_NOT_READING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_DIRECTORY", 0)
_SYSTEM = ("/dev/", "/proc/", "/sys/")
_LARGE_BYTES = 64 << 20  # saving this much takes as long as a fork takes to start
_CACHE_SUFFIX = re.compile(r"-(data|datasets|extensions|cache)$|inductor-.*")

_instruments: list[Any] = []  # held for as long as the process lives


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


class Trees(NamedTuple):
    """This relates the paths of the working tree `top` to those of a copy."""

    top: str
    copy: str
    libraries: Sequence[str]  # folders in `top` that aren't its source, such as an environment

    def is_source(self, path: str) -> bool:
        """Tell whether a path leads to a file of the working tree."""
        return self._holds(realpath(path))

    def _holds(self, path: str) -> bool:
        return (
            is_inside(path, self.top)
            and {"site-packages", "dist-packages"}.isdisjoint(path[len(self.top) :].split(os.sep))
            and not any(is_inside(path, folder) for folder in self.libraries)
        )

    def place_of(self, path: str) -> str:
        """Return where the copy has a path of the working tree, and any other path as it is."""
        if isabs(path) and not is_inside(path, self.copy):
            # A link may lead into the working tree, or out of it.
            for spelling in (realpath(path), abspath(path)):
                if self._holds(spelling):
                    return self.copy + spelling[len(self.top) :]
        return path

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Move the paths in environment variables to the copy."""
        moved = {}
        for name, value in variables.items():
            paths = value.split(os.pathsep)
            places = self.import_path(paths) if name == "PYTHONPATH" else map(self.place_of, paths)
            moved[name] = os.pathsep.join(places)
        return moved

    def import_path(self, folders: Sequence[str]) -> list[str]:
        """Move an import path to the copy.

        A folder that the copy lacks stays, such as the links of a strict editable install. The
        finder then leads each of its modules to the copy.
        """
        places = map(self.place_of, folders)
        return [place if lexists(place) else x for x, place in zip(folders, places, strict=True)]


class Caches(NamedTuple):
    """This tells the caches of installed libraries, which hold no result of the project."""

    folders: Sequence[str]
    homes: Sequence[str]  # in these, a library keeps a folder that is named after it
    libraries: Sequence[str]

    def holds(self, path: str) -> bool:
        if "__pycache__" in path.split(os.sep) or any(is_inside(path, x) for x in self.folders):
            return True
        for home in self.homes:
            if is_inside(path, home):
                folder = path[len(home) + 1 :].partition(os.sep)[0]
                name = folder.lower().replace("_", "-").removeprefix(".")
                library = _CACHE_SUFFIX.sub("", name)
                # Elsewhere a plain name, as in ~/torch, is more likely the user's own folder.
                is_marked = folder[:1] == "." or library != name or "cache" in home.lower()
                if is_marked and library in self.libraries:
                    return True
        return False


class Settings(NamedTuple):
    """A parent tells this to all the processes of one child."""

    trees: Trees
    caches: Caches
    packages: dict[str, str] | None  # of another revision: where it has each, by dotted name
    log: str | None  # of a base
    own_folders: Sequence[str]  # the starts of the paths that the child may change for good
    staging: str | None  # the folder of the files that it exchanges with its parent
    journal: tuple[str, str, str]  # the arguments of its `Journal`
    run_started: float  # when the user's run did
    child_started: float


class _Log:
    """A base's processes write each entry here once. For any other rerun it keeps nothing."""

    def __init__(self, path: str | None) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT) if path else None
        self._entries: set[tuple[str, str, str]] = set()

    def add(self, kind: str, path: object, name: str = "") -> None:
        if self._file is None or not isinstance(path, str | bytes | os.PathLike):
            return
        try:
            entry = kind, abspath(fsdecode(path)), name
            if entry not in self._entries:
                self._entries.add(entry)
                write(self._file, f"{dumps(entry)}\n".encode())
        except OSError:  # the program has closed the log, or deleted its working directory
            pass

    def add_if_absolute(self, kind: str, path: object) -> None:
        if isinstance(path, str | os.PathLike) and isabs(path):
            self.add(kind, path)


class _Finder:
    """This finds modules in the copy. An editable install's own finder leads to the tree."""

    def __init__(self, settings: Settings, log: _Log) -> None:
        self._trees = settings.trees
        self._is_revision = settings.packages is not None
        self._packages = settings.packages or {}
        self._log = log

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = self._find(name, path, target)
        if spec and spec.has_location:
            self._log.add(MODULE, spec.origin, name)
        return spec

    def _find(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        trees = self._trees
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        if path and all(is_inside(folder, trees.copy) for folder in path):
            if spec := _module_in(name, path):
                return spec
        # That of meson-python would build the working tree if it were asked.
        elif any("editable_loader" in type(x).__module__ for x in finders):  # noqa: SIM102
            if spec := self._by_package(name):
                return spec
        specs = (x.find_spec(name, path, target) for x in finders if hasattr(x, "find_spec"))
        spec = next(filter(None, specs), None)
        if not spec:
            return self._only_in_the_revision(name, path)
        origin = str(spec.origin)
        if not spec.has_location or is_inside(origin, trees.copy):
            return spec
        if not trees.is_source(origin):
            # An installed copy stays only where there is no source, and is then refused.
            return self._by_package(name) or spec
        place = trees.place_of(origin)
        stem = dirname(place) if spec.submodule_search_locations else place
        own = _module_at(name, stem) or self._by_package(name)
        if not own and self._is_revision:
            raise ModuleNotFoundError(f"the base has no module {name!r}", name=name)
        return own or spec

    def _only_in_the_revision(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        if not self._is_revision:
            return None
        if self._packages.get(name, "").startswith("."):  # it was built, and has no source
            return self._by_package(name)
        return _module_in(name, [*map(self._trees.place_of, path)]) if path else None

    def _by_package(self, name: str) -> ModuleSpec | None:
        if name not in self._packages:
            return None
        return _module_at(name, join(self._trees.copy, *self._packages[name].split("/")))


def _module_in(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, folders)
    return spec if spec and spec.has_location else None


def _module_at(name: str, place: str) -> ModuleSpec | None:
    """Find the package or module at a place, which needn't be named as it is imported."""
    own_name = basename(place) if isdir(place) else basename(place).partition(".")[0]
    if own_name == name.rpartition(".")[2]:
        return _module_in(name, [dirname(place)])
    file = join(place, "__init__.py") if isdir(place) else place
    return spec_from_file_location(name, file) if lexists(file) else None


class _Auditor:
    """This hears of each file that the process is about to read or change."""

    def __init__(self, settings: Settings, log: _Log) -> None:
        self._settings = settings
        self._log = log
        self._journal = Journal(*settings.journal)
        self._own_folders = tuple(settings.own_folders)
        self._busy_threads: set[int] = set()

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if get_ident() in self._busy_threads:  # the journal opens files too
            return
        path = arguments[0] if event == "open" else None
        if type(path) is str and dirname(path) == self._settings.staging:
            return  # each test opens several such files, and to resolve their paths takes long
        self._busy_threads.add(get_ident())
        try:
            if self._settings.log:
                self._log_event(event, arguments)
            self._save_before(event, arguments)
        finally:
            self._busy_threads.discard(get_ident())

    def _log_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _LISTINGS:
            self._log.add(READ, arguments[0])
        elif event == "sqlite3.connect":
            self._log_read(_database(arguments[0]))
        elif event == "open" and not arguments[2] & _NOT_READING:
            self._log_read(arguments[0])
        elif event == "exec" and isinstance(arguments[0], CodeType):
            self._log.add_if_absolute(CODE, arguments[0].co_filename)
        elif event == "ctypes.dlopen":
            self._log.add_if_absolute(CODE, arguments[0])
        elif event == "subprocess.Popen":
            self._log_program(*arguments)
        elif event == "os.system":
            self._log_program(None, arguments[0], None, None)

    def _log_read(self, given: object) -> None:
        self._log.add(READ, given)
        path = _real_path(given)
        if path and self._is_the_users(path) and self._is_result(path):
            self._log.add(RESULT, path)

    def _log_program(self, program: Any, arguments: Any, folder: Any, variables: Any) -> None:
        import shutil

        words = _words(arguments)
        search = os.pathsep.join(os.get_exec_path(variables))
        program = shutil.which(fsdecode(program or [*words, ""][0]), path=search) or ""
        self._log.add_if_absolute(CODE, program)
        self._log.add(CWD, folder)
        for word in words:
            self._log.add_if_absolute(READ, word)
        if basename(program).startswith("python") or dirname(program) == dirname(sys.executable):
            given = os.environ if variables is None else variables
            is_reached = SANDBOX in given and FOLDER in given.get("PYTHONPATH", "")
            if not is_reached or {"-I", "-E", "-S"} & {*words[1:3]}:
                self._log.add(UNREDIRECTED, program)

    def _save_before(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & _WRITING:
                self._save_file(arguments[0], is_sure=bool(arguments[2] & _SURELY_WRITING))
        elif event in _CHANGES_FILE:
            self._save(_real_path(arguments[_CHANGES_FILE[event]]))
        elif event in _CHANGES_NAME:
            name, descriptor = _CHANGES_NAME[event]
            path = _real_name(arguments[name], arguments[descriptor])
            if not (event == "os.mkdir" and path and lexists(path)):
                self._save(path)
        elif event == "os.rename":
            source = _real_name(arguments[0], arguments[2])
            target = _real_name(arguments[1], arguments[3])
            for inner in _inner_paths(source):
                self._save(source and source + inner)
                self._save(target and target + inner)
        elif event == "shutil.rmtree":
            folder = _real_name(*arguments)
            if folder and self._is_the_users(folder):
                for inner in _inner_paths(folder):
                    self._save(folder + inner)
        elif event == "sqlite3.connect":
            database = _database(arguments[0])
            if database and "mode=ro" not in fsdecode(arguments[0]):
                for suffix in ("", "-journal", "-wal", "-shm"):
                    self._save_file(database + suffix, is_sure=False)
        elif event in _PROGRAMS:
            # What the user's run has written, and a program is now given, is likely its output.
            for word in _words(arguments[0 if event == "os.system" else 1]):
                path = _real_path(re.sub(r"""^.*[=>]|["';]""", "", word))
                if path and self._is_result(path):
                    self._save(path)

    def _save_file(self, given: object, *, is_sure: bool) -> None:
        """Save a file that is opened. Unless `is_sure`, it may be opened only to be read."""
        path = _real_path(given)
        if not path or isdir(path):
            return
        # The user's run has left it alone, as it does a memmap's file, and this is the same code.
        is_read = not is_sure and self._settings.packages is None and not self._is_result(path)
        if not (is_read and lexists(path) and os.lstat(path).st_size > _LARGE_BYTES):
            self._save(path)

    def _save(self, path: str | None) -> None:
        if path and self._is_the_users(path):
            self._journal.claim(path)

    def _is_the_users(self, path: str) -> bool:
        if (path + os.sep).startswith(self._own_folders) or path.startswith(_SYSTEM):
            return False
        return not self._settings.caches.holds(path)

    def _is_result(self, path: str) -> bool:
        """Tell whether a file was last written during the user's own run."""
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            return False
        is_then = self._settings.run_started <= status.st_mtime < self._settings.child_started
        return is_then and stat.S_ISREG(status.st_mode)


def _real_path(path: object) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    try:
        return realpath(fsdecode(path))
    except (OSError, ValueError):
        return None


def _real_name(path: Any, descriptor: int | None = None) -> str | None:
    """Resolve a path, except for its last part, which may be a link that is itself meant."""
    folder, name = os.path.split(fsdecode(path).rstrip(os.sep))
    if descriptor is not None and descriptor >= 0:
        folder = join(f"/proc/self/fd/{descriptor}", folder)
    real = _real_path(folder)
    return real and abspath(join(real, name))


def _inner_paths(path: str | None) -> Iterator[str]:
    """Yield what must be appended to a path to name it and each thing in it."""
    yield ""
    if path and not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            for name in (*folders, *files):
                yield join(folder, name)[len(path) :]


def _database(given: object) -> str | None:
    """Return the file of an SQLite database, which may be given as a URI."""
    text = fsdecode(given) if isinstance(given, str | bytes | os.PathLike) else ""
    if text.startswith("file:"):
        from urllib.parse import unquote, urlsplit

        text = unquote(urlsplit(text).path)
    return text if text not in ("", ":memory:") else None


def _words(command: Any) -> list[str]:
    """Split a command, also where a shell gets it as one argument."""
    arguments = [command] if isinstance(command, str | bytes | os.PathLike) else command
    return " ".join(map(fsdecode, arguments)).split()


def enter_sandbox() -> Trees:
    """Do as the variable `SANDBOX` says, for the rest of this process."""
    trees, caches, *rest = loads(os.environ[SANDBOX])
    settings = Settings(Trees(*trees), Caches(*caches), *rest)
    log = _Log(settings.log)
    tops = {name.partition(".")[0] for name in settings.packages or ()}
    for name, module in list(sys.modules.items()):
        # A lookup would load a lazy module, which has a type of its own.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if file and (file.startswith(settings.trees.top) or name.partition(".")[0] in tops):
            log.add(MODULE, file, name)
    sys.path[:] = settings.trees.import_path(sys.path)
    sys.meta_path.insert(0, _Finder(settings, log))
    auditor = _Auditor(settings, log)

    # It is called even for `id()`, and Python takes several times as long to call a method.
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _AUDITED:
            auditor.hear(event, arguments)

    sys.addaudithook(audit)
    return settings.trees


def _start() -> None:
    # The site's own comes first, since it may add to the import path.
    others = [folder for folder in sys.path if abspath(folder) != FOLDER]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))
    if SANDBOX in os.environ:
        enter_sandbox()
    if INSTRUMENT in os.environ:
        import pickle

        sys.path.append(join(FOLDER, "..", "..", ".."))
        _instruments.append(pickle.loads(bytes.fromhex(os.environ[INSTRUMENT])))
        sys.path.pop()
        _instruments[0].__enter__()


if __name__ == "sitecustomize":
    _start()
