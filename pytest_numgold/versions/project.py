"""Find the working tree's own code: its source, what was built from it, and what is installed."""

import filecmp
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path, PurePosixPath
from types import ModuleType

import pytest_numgold
from pytest_numgold.environment.distributions import (
    BUILD_FILES,
    Distribution,
    Project,
    installed_on,
)
from pytest_numgold.errors import GitError
from pytest_numgold.git import ignored_in, top_of, tracked_files, untracked_files
from pytest_numgold.runtime.imports import is_installed
from pytest_numgold.runtime.start import process_start
from pytest_numgold.versions.sources import BuildSources, is_compiled_source

# Built files, by their places in a checkout.
Products = dict[str, Path]
# The place of each package's source, by its installed path, as in {"acme/pkg": "src/acme/pkg"}.
# A module that belongs to no package is listed too, without its suffix.
Packages = dict[str, str]

# A checkout keeps here what has no source folder, such as a package that is all Rust.
BUILT = ".built"

_MARKS_OF_TOOLS = ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "node_modules")
_MESON_PLAN = "meson-info/intro-install_plan.json"
_BINARY = re.compile(r"\.(pyd|so(\.\d+)*|dylib|dll|exe|ptx|cubin)$")
_PROGRAM_STARTS = (b"\x7fELF", b"\xcf\xfa\xed\xfe")  # on Linux and on macOS
_VERSION_SETTING = re.compile(r"""(?:version|write_to).*?["'= ]([\w./-]+\.py)\b""", re.IGNORECASE)


class OwnCode:
    """This is the code of one repository. Its files are named by their paths from `top`."""

    def __init__(self, top: Path, root: Path) -> None:
        """Look at the repository `top`, which holds the project in `root`."""
        self.top = top
        self.tracked = tracked_files(top)
        untracked = untracked_files(top)
        self._untracked_binaries = {file for file in untracked if is_binary(top / file)}
        self.files = self.tracked | (untracked - self._untracked_binaries)
        self._roots = {root.resolve()}
        self._roots.update(top / x.parent for x in map(Path, self.tracked) if x.name in BUILD_FILES)
        self._projects = [Project(folder) for folder in self._roots]
        installed = installed_on(process_start().import_path).values()
        self.distributions = [each for each in installed if self._is_own(each)]
        self.packages = self._find_packages([x for x in installed if x not in self.distributions])
        self.modules = {package.partition("/")[0] for package in self.packages}

    def _is_own(self, distribution: Distribution) -> bool:
        source = distribution.source_folder
        if source and source.resolve().is_relative_to(self.top):
            return True
        if distribution.is_editable or not any(x.owns(distribution) for x in self._projects):
            return False
        if any(project.declares(distribution.name) for project in self._projects):
            return True
        # A library may have the name of one of the project's modules, but not most of its files.
        modules = [name for name in distribution.files if name.endswith(".py")]
        packages = locate(distribution.files, self.files)
        found = [name for name in modules if place_in(packages, name) in self.files]
        if len(modules) == 1 and found:
            place = self.top / str(place_in(packages, found[0]))
            return place.is_file() and filecmp.cmp(distribution.files[found[0]], place)
        return 2 * len(found) > len(modules)

    def _find_packages(self, libraries: list[Distribution]) -> Packages:
        names = {name for project in self._projects for name in project.modules}
        names.update(name for each in self.distributions for name in each.modules)
        # Where a library has the same name, the import path decides, as it did for the tests.
        names.difference_update(name for library in libraries for name in library.modules)
        packages = {}
        for name in sorted(names):
            if source := _source_named(name, self.files):
                packages[name] = source
        for distribution in self.distributions:
            packages |= locate(_files_of(distribution), self.files)
        foreign = {*sys.stdlib_module_names, pytest_numgold.__name__}
        return {x: y for x, y in packages.items() if x.partition("/")[0] not in foreign}

    def source_of(self, file: str) -> str:
        """Return the working tree's file for one of an installed copy, and any other as it is."""
        if file in self._installed:
            return str(self.top / self._installed[file])
        return file

    @cached_property
    def _installed(self) -> dict[str, str]:
        places = {}
        for distribution in self.distributions:
            for name, path in _files_of(distribution).items():
                if place := place_in(self.packages, name):
                    places[str(path)] = place
        return places

    @cached_property
    def ignored(self) -> list[Path]:
        return ignored_in(self.top)

    def build_sources(self, command: str | None) -> BuildSources:
        """Return what a build reads. `command` is the project's own, if it has one."""
        extensions = [x for x in self.products if x.endswith(tuple(EXTENSION_SUFFIXES))]
        return BuildSources(
            self.top,
            self.files,
            command,
            modules={*self.packages.values()},
            compiled_modules={re.sub(r"\.[^/]*$", ".py", file) for file in extensions},
        )

    @cached_property
    def products(self) -> Products:
        return self._built_in_tree | self.built_and_installed

    @cached_property
    def built_and_installed(self) -> Products:
        return {x: Path(path) for path, x in self._installed.items() if x not in self.files}

    @cached_property
    def has_compiled_sources(self) -> bool:
        return any(is_compiled_source(x) and Path(x).name != "setup.py" for x in self.files)

    @cached_property
    def _built_in_tree(self) -> Products:
        products = {}
        for path in [*self.ignored, *map(Path, self._untracked_binaries)]:
            files = files_in(self.top / path) if self.has_compiled_sources else [self.top / path]
            for file in files:
                place = file.relative_to(self.top)
                # SWIG, for one, writes modules into a package.
                is_wrapper = self.has_compiled_sources and self._is_module_of_a_package(place)
                if is_wrapper or is_binary(file):
                    products[place.as_posix()] = file
        return products

    def _is_module_of_a_package(self, place: Path) -> bool:
        initialisers = ((folder / "__init__.py").as_posix() for folder in place.parents)
        return place.suffix == ".py" and not self.files.isdisjoint(initialisers)

    @cached_property
    def version_files(self) -> Products:
        """Return the ignored modules into which a build has written the project's version."""
        named: set[Path] = set()
        for settings in (root / name for root in self._roots for name in BUILD_FILES):
            with suppress(OSError):
                paths = _VERSION_SETTING.findall(settings.read_text("utf-8", "replace"))
                named.update(settings.parent / path for path in paths)
        return {
            path.as_posix(): self.top / path
            for path in self.ignored
            if path.suffix == ".py" and ("version" in path.name or self.top / path in named)
        }

    def build_root(self, source: str) -> Path:
        """Return the folder that pip would be given to build a source, from the top."""
        projects = [x for x in self._roots if any((x / name).exists() for name in BUILD_FILES)]
        around = [x for x in projects if (self.top / source).is_relative_to(x)]
        outermost = min(around or projects, key=lambda x: (len(x.parts), x), default=self.top)
        return outermost.relative_to(self.top)

    def staleness(self) -> str | None:
        """Say why the code that this process has run isn't what the source says, if it isn't."""
        copies = dict(self._loaded_copies())
        for copy, source in copies.items():
            if source.is_file() and not filecmp.cmp(copy, source, shallow=False):
                name = source.relative_to(self.top).as_posix()
                return (
                    f"the installed copy of {name} isn't that of the working tree. Install it again"
                )
        products = [*self.built_and_installed.values()]
        loaded = {Path(file) for _, file in _loaded_modules()}
        if not copies:
            # An ordinary install that the tests didn't import may be as old as it likes.
            editable = [x for x in self.distributions if x.is_editable]
            in_use = loaded.union(*(_files_of(each).values() for each in editable))
            products = [x for x in products if x in in_use] + [*self._built_in_tree.values()]
        binaries = [file for file in products if is_binary(file)]
        if binaries and (stale := self.build_sources(None).stale(binaries, loaded)):
            return f"{stale.binary.name} is older than {stale.source}. Build the project again"
        return None

    def _loaded_copies(self) -> Iterator[tuple[Path, Path]]:
        """Yield each of the project's modules that was loaded from a copy, with its source."""
        for name, file in _loaded_modules():
            if name.partition(".")[0] not in self.modules or not file.endswith(".py"):
                continue
            path = Path(file).resolve()
            if path.is_relative_to(self.top) and not is_installed(path):
                continue
            ending = "/__init__.py" if path.name == "__init__.py" else ".py"
            if place := place_in(self.packages, name.replace(".", "/") + ending):
                yield path, self.top / place


@cache
def _own_code(root: Path, start: object) -> OwnCode | None:
    with suppress(GitError):
        return OwnCode(top_of(root), root)
    return None


def own_code(root: Path) -> OwnCode | None:
    """Return the code of the repository around `root`, or None if there is no repository."""
    return _own_code(root, process_start())


def locate(installed: Iterable[str], files: Collection[str]) -> Packages:
    """Find the source of each installed package among a repository's files."""
    names = {name for name in installed if name.endswith((".py", *EXTENSION_SUFFIXES))}
    members: dict[str, list[str]] = {}
    for name in names:
        # The folders above the outermost __init__.py are namespaces, which others may share.
        folders = reversed(PurePosixPath(name).parents[:-1])
        outermost = next((str(x) for x in folders if f"{x}/__init__.py" in names), None)
        package = outermost or re.sub(r"\.[^/]*$", "", name)
        if "editable" not in package and all(map(str.isidentifier, package.split("/"))):
            members.setdefault(package, [])
            if outermost and name.endswith(".py"):
                members[package].append(name.removeprefix(outermost))
    packages = {}
    for package, modules in members.items():
        source = _source_named(package, files) or _folder_with(modules, files)
        packages[package] = source or _beside_its_namespace(package, files)
    return packages


def _source_named(package: str, files: Collection[str]) -> str | None:
    """Return the package or module of this name that is nearest to the top."""
    endings = (f"/{package}/__init__.py", f"/{package}.py")
    found = [x for x in files if f"/{x}".endswith(endings)]
    places = [re.sub(r"(/__init__)?\.py$", "", file) for file in found]
    return min(places, key=lambda place: (place.count("/"), place), default=None)


def _folder_with(modules: list[str], files: Collection[str]) -> str | None:
    """Return the folder that has most of a package's modules, since `package-dir` may rename it."""
    modules = [name for name in modules if name != "/__init__.py"]
    folders = sorted(x.removesuffix("/__init__.py") for x in files if x.endswith("/__init__.py"))
    counts = {folder: sum(folder + name in files for name in modules) for folder in folders}
    best = max(counts, key=counts.__getitem__, default=None)
    return best if best and 2 * counts[best] > len(modules) else None


def _beside_its_namespace(package: str, files: Collection[str]) -> str:
    """Return the place for a package that has no source of its own."""
    namespace, _, name = package.rpartition("/")
    source = _source_named(namespace, files) if namespace else None
    return f"{source}/{name}" if source else f"{BUILT}/{package}"


def place_in(packages: Packages, installed: str) -> str | None:
    """Return where a file that is installed under this path belongs in a checkout."""
    if installed.endswith(".pyc") or installed.startswith(".."):
        return None
    for package, source in packages.items():
        if installed.startswith((f"{package}/", f"{package}.")):
            return source + installed.removeprefix(package)
    return f"{BUILT}/{installed}" if _BINARY.search(installed) else None


def _loaded_modules() -> Iterator[tuple[str, str]]:
    """Yield the name and the file of each module, without waking a lazy one."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and (file := vars(module).get("__file__")):
            yield name, file


def _files_of(distribution: Distribution) -> dict[str, Path]:
    """Return its files, with those that an editable meson-python leaves in its build folder."""
    files = distribution.files
    for loader in [path for name, path in files.items() if name.endswith("_editable_loader.py")]:
        for folder in re.findall(r"^ +'(.+)',$", loader.read_text("utf-8"), re.MULTILINE):
            if (plan := Path(folder, _MESON_PLAN)).exists():
                files |= _planned_by_meson(plan)
    return files


def _planned_by_meson(plan: Path) -> dict[str, Path]:
    files = {}
    for section in json.loads(plan.read_bytes()).values():
        for path, entry in section.items():
            place, _, name = entry["destination"].partition("/")
            if place in ("{py_platlib}", "{py_purelib}") and Path(path).is_file():
                files[name] = Path(path)
    return files


def is_binary(path: Path) -> bool:
    """Tell whether a file is a shared library or a compiled program."""
    if not path.is_file():
        return False
    if _BINARY.search(path.name):
        return True
    if not os.access(path, os.X_OK | os.R_OK):
        return False
    with path.open("rb") as file:  # on some file systems every file is executable
        return file.read(4) in _PROGRAM_STARTS


def files_in(path: Path) -> Iterator[Path]:
    """Yield the files at or under a path, without those of environments and caches."""
    if not path.is_dir() or path.is_symlink():
        yield path
    elif path.name not in ("__pycache__", ".git") and not holds_no_project_files(str(path)):
        for inner in sorted(path.iterdir()):
            yield from files_in(inner)


def holds_no_project_files(folder: str) -> bool:
    """Tell whether a folder is an environment, a tool's cache, or full of libraries."""
    if Path(folder).name in _LIBRARY_FOLDERS:
        return True
    return any(os.path.exists(Path(folder, name)) for name in _MARKS_OF_TOOLS)  # noqa: PTH110
