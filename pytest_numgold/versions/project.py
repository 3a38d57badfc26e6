"""The working tree's own code: its source, what was built from that, and what is installed."""

import filecmp
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import islice
from pathlib import Path, PurePosixPath
from stat import S_ISDIR
from types import ModuleType

import pytest_numgold
from pytest_numgold import toml
from pytest_numgold.environment.distributions import (
    BUILD_FILES,
    Distribution,
    Project,
    installed_on,
)
from pytest_numgold.errors import GitError
from pytest_numgold.git import git, ignored_in, top_of
from pytest_numgold.runtime.imports import is_installed
from pytest_numgold.runtime.start import process_start

# Built files, by their places in a checkout.
Products = dict[str, Path]

_COMPILED_SOURCE = re.compile(
    r"\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inc|cu|cuh|hip|f|for|f\d\d|pyf|pyx|pxd|pxi|rs|go|zig|s|asm|i"
    r"|cmake|mk)(\.(in|src|tp))?$|(^|/)(setup\.py|makefile|meson\.(build|options)|meson_options\.txt"
    r"|cmakelists\.txt|cargo\.(toml|lock))$|_template\.\w+$",
    re.IGNORECASE,
)
_BUILD_TOOLS = ("setuptools", "meson-python", "scikit-build", "maturin")
_MESON_PLAN = "meson-info/intro-install_plan.json"
_BINARY = re.compile(r"\.(pyd|so(\.\d+)*|dylib|dll|exe|ptx|cubin)$")
NO_PROJECT_FILES = ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta")  # a folder with one holds none
_MOST_WATCHED = 10_000
_TOP_LEVEL = ".built"  # in a checkout, for the extensions that belong to no package


class OwnCode:
    def __init__(self, top: Path, root: Path) -> None:
        """`root` is the project's, inside the repository `top`."""
        self.top = top
        self.tracked = set(git(top, "ls-files", "-z").split("\0")) - {""}
        untracked = git(top, "ls-files", "-zo", "--exclude-standard").split("\0")
        self.files = self.tracked | {x for x in untracked if x and not is_binary(top / x)}
        self._unignored = [Path(x) for x in untracked if x and x not in self.files]
        self._roots = {root.resolve()} | {
            top / x.parent for x in map(Path, self.tracked) if x.name in BUILD_FILES
        }
        projects = list(map(Project, self._roots))
        installed = installed_on(process_start().import_path).values()
        copies = [x for x in installed if not x.is_editable and any(p.owns(x) for p in projects)]
        editable = [
            x
            for x in installed
            if x.is_editable and x.source_folder and x.source_folder.resolve().is_relative_to(top)
        ]
        self.distributions = [*editable, *copies]
        names = set[str]().union(*(x.modules for x in projects), *(x.modules for x in copies))
        names |= {x for each in editable for x in each.modules if "editable" not in x}
        names -= {*sys.stdlib_module_names, pytest_numgold.__name__}
        # By each top-level name, the folder that holds its source, from the top.
        self.modules = {name: self._folder_of(name) for name in sorted(names)}

    def _folder_of(self, name: str) -> str:
        endings = (f"/{name}/__init__.py", f"/{name}.py")
        found = [
            f"/{x}".removesuffix(y) for y in endings for x in self.files if f"/{x}".endswith(y)
        ]
        return min(found, key=lambda x: (x.count("/"), x), default=_TOP_LEVEL).lstrip("/")

    def place_of(self, installed: str) -> str | None:
        """Where a file that is installed under this path belongs, from the top."""
        name = re.split(r"[/.]", installed)[0]
        if self.modules.get(name, _TOP_LEVEL) != _TOP_LEVEL:
            return str(PurePosixPath(self.modules[name], installed))
        return f"{_TOP_LEVEL}/{installed}" if name and _BINARY.search(installed) else None

    def source_of(self, file: str) -> str:
        """The working tree's file, for one of an installed copy. Any other is returned as it is."""
        return str(self.top / self._installed[file]) if file in self._installed else file

    @cached_property
    def _installed(self) -> dict[str, str]:
        files = (x for each in self.distributions for x in _files_of(each).items())
        places = ((str(path), self.place_of(name)) for name, path in files)
        return {path: place for path, place in places if place and not place.endswith(".pyc")}

    @cached_property
    def compiled_sources(self) -> set[str]:
        """With the Python modules that Cython or mypyc has compiled."""
        extensions = (x for x in self.products if x.endswith(tuple(EXTENSION_SUFFIXES)))
        compiled = {re.sub(r"\.[^/]*$", ".py", file) for file in extensions}
        return {file for file in self.files if is_compiled_source(file) or file in compiled}

    @cached_property
    def products(self) -> Products:
        return self._built_in_tree | self._built_and_installed

    @cached_property
    def _built_and_installed(self) -> Products:
        return {x: Path(path) for path, x in self._installed.items() if x not in self.files}

    @cached_property
    def _built_in_tree(self) -> Products:
        has_sources = any(is_compiled_source(x) and x != "setup.py" for x in self.files)
        paths = [self.top / path for path in (*ignored_in(self.top), *self._unignored)]
        files = (x for path in paths for x in (files_in(path) if has_sources else [path]))
        packages = [self.top / folder / name for name, folder in self.modules.items()]
        return {
            file.relative_to(self.top).as_posix(): file
            for file in files
            if is_binary(file)
            # Such as the wrappers that SWIG writes.
            or (has_sources and file.suffix == ".py" and any(map(file.is_relative_to, packages)))
        }

    def build_root(self, source: str) -> Path:
        """The folder that pip would be given, from the top."""
        around = (x for x in self._roots if any((x / name).exists() for name in BUILD_FILES))
        holding = [x for x in around if (self.top / source).is_relative_to(x)]
        return min(holding, key=lambda x: len(x.parts), default=self.top).relative_to(self.top)

    def staleness(self) -> str | None:
        """Why the code that this process has run isn't what the source says."""
        copies = [
            (x, twin)
            for x, twin in self._loaded_files()
            if not x.is_relative_to(self.top) or is_installed(x)
        ]
        for file, source in copies:
            if source.is_file() and not filecmp.cmp(file, source, shallow=False):
                name = source.relative_to(self.top).as_posix()
                return (
                    f"the installed copy of {name} isn't that of the working tree. Install it again"
                )
        if copies:
            products = self._built_and_installed
        else:
            editable = {
                x for y in self.distributions if y.is_editable for x in _files_of(y).values()
            }
            products = {x: y for x, y in self._built_and_installed.items() if y in editable}
            products |= self._built_in_tree
        # The newest, since a build leaves alone what hasn't changed.
        built = max(filter(is_binary, products.values()), key=_changed_at, default=None)
        source = max(
            (self.top / x for x in self.compiled_sources), key=_changed_at, default=self.top
        )
        if built and source != self.top and _changed_at(source) > _changed_at(built):
            name = source.relative_to(self.top).as_posix()
            return f"{built.name} is older than {name}. Build the project again"
        return None

    def _loaded_files(self) -> Iterator[tuple[Path, Path]]:
        """Of the project's modules, each with the place of its source."""
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if file and name.partition(".")[0] in self.modules:
                depth = name.count(".") + 1 + Path(file).name.startswith("__init__.")
                place = self.place_of("/".join(Path(file).parts[-depth:]))
                if place and file.endswith(".py"):
                    yield Path(file).resolve(), self.top / place


@cache
def _own_code(root: Path, start: object) -> OwnCode | None:
    with suppress(GitError):
        return OwnCode(top_of(root), root)
    return None


def own_code(root: Path) -> OwnCode | None:
    """None outside a repository."""
    return _own_code(root, process_start())


def _files_of(distribution: Distribution) -> dict[str, Path]:
    """An editable install of meson-python leaves them in a build folder, which its loader names."""
    files = distribution.files
    loaders = [path for name, path in files.items() if name.endswith("_editable_loader.py")]
    folders = (x for y in loaders for x in re.findall(r"^ +'(.+)',$", y.read_text("utf-8"), re.M))
    for plan in filter(Path.exists, (Path(x, _MESON_PLAN) for x in folders)):
        for path, entry in (x for y in json.loads(plan.read_bytes()).values() for x in y.items()):
            place, _, name = entry["destination"].partition("/")
            if place in ("{py_platlib}", "{py_purelib}") and Path(path).is_file():
                files[name] = Path(path)
    return files


def is_compiled_source(file: str) -> bool:
    return bool(_COMPILED_SOURCE.search(file))


def build_settings(folder: Path) -> list[object]:
    """What its pyproject.toml says of a build."""
    with suppress(OSError, ValueError):
        tables = toml.loads((folder / "pyproject.toml").read_text("utf-8"))
        return [tables.get("build-system"), *map(tables.get("tool", {}).get, _BUILD_TOOLS)]
    return []


def is_binary(path: Path) -> bool:
    """A shared library or a program."""
    if not path.is_file() or _BINARY.search(path.name):
        return path.is_file()
    if not os.access(path, os.X_OK | os.R_OK):
        return False
    with path.open("rb") as file:  # on some file systems every file is executable
        return file.read(4) in (b"\x7fELF", b"\xcf\xfa\xed\xfe")


def files_in(path: Path) -> Iterable[Path]:
    """Without environments and caches."""
    if not path.is_dir() or path.is_symlink():
        return [path]
    if path.name in ("__pycache__", ".git") or is_installed(Path(path.name)):
        return []
    if any((path / name).exists() for name in NO_PROJECT_FILES):
        return []
    return (file for inner in sorted(path.iterdir()) for file in files_in(inner))


def change_times(root: Path) -> dict[Path, int]:
    """Of the files and folders nearest to `root`, without hidden ones, environments and caches."""
    times, paths = {}, [root]
    for path in islice(paths, _MOST_WATCHED):  # which grows on the way
        with suppress(OSError):
            times[path] = (status := path.lstat() if path != root else path.stat()).st_mtime_ns
            names = os.listdir(path) if S_ISDIR(status.st_mode) else []  # noqa: PTH208
            if set(names).isdisjoint(NO_PROJECT_FILES):
                paths += (path / x for x in sorted(names) if not x.startswith((".", "__pycache__")))
    return times


def _changed_at(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0
