"""Finds what is installed, and which of it is the project under test. It imports none of it."""

import csv
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pytest_numgold import toml

_HEADER = re.compile(r"^(Name|Version|Classifier|Requires-Dist): *(.*)", re.MULTILINE)
_EXTRA = re.compile(r"""extra *== *["']([^"']+)""")
_TOP_MODULE = re.compile(r"\n(\w+)(?:/|(?:\.[\w-]+)?\.(?:py|so|pyd),)")

BUILD_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_SOURCE_FOLDERS = ("", "src", "python", "lib")
_SETUP_NAME = re.compile(r"""(?:^|setup\()\s*name\s*=\s*["']?([\w.-]+)""", re.MULTILINE)


def canonical(name: str) -> str:
    """Return a distribution's name in the form in which pip compares names."""
    return re.sub(r"[-_.]+", "-", name).lower()


class Distribution:
    """Reads the metadata of one installed package."""

    def __init__(self, files: metadata.Distribution) -> None:
        self._files = files
        # importlib parses the whole file as an email, which takes twenty times as long.
        text = self._read("METADATA") or self._read("PKG-INFO")
        headers: dict[str, list[str]] = {}
        for header, value in _HEADER.findall(text.partition("\n\n")[0]):
            headers.setdefault(header, []).append(value.strip())
        self.name = canonical(headers.get("Name", [""])[0])
        self.version = headers.get("Version", [""])[0]
        self.classifiers = headers.get("Classifier", [])
        requirements = headers.get("Requires-Dist", [])
        if not requirements and self._read("requires.txt"):
            requirements = files.requires or []
        # They go by the extra that asks for them; "" holds those that it always needs.
        self.requirements: dict[str, set[str]] = {"": set()}
        for requirement in requirements:
            name = canonical(re.split(r"[^\w.-]", requirement, maxsplit=1)[0])
            for extra in _EXTRA.findall(requirement) or [""]:
                self.requirements.setdefault(extra, set()).add(name)

    @cached_property
    def modules(self) -> frozenset[str]:
        """Return the top-level modules that it installs."""
        names = self._read("top_level.txt").split() or _TOP_MODULE.findall(
            "\n" + self._read("RECORD")
        )
        return frozenset(names or [self.name.replace("-", "_")]) - {"__pycache__"}

    @property
    def files(self) -> dict[str, Path]:
        """Map the path of each of its files, as it was installed, to where that lies."""
        names = (row[0] for row in csv.reader(self._read("RECORD").splitlines()) if row)
        return {name: Path(str(self._files.locate_file(name))) for name in names}

    @property
    def requirement(self) -> str | None:
        """Return what pip installs it from again, unless that is an index."""
        url = self._origin.get("url")
        repository = self._origin.get("vcs_info")
        if repository:
            return f"{repository['vcs']}+{url}@{repository['commit_id']}"
        return str(self.source_folder or url or "") or None

    @cached_property
    def is_pytest_plugin(self) -> bool:
        return "[pytest11]" in self._read("entry_points.txt")

    @property
    def is_left_by_a_build(self) -> bool:
        """Tell the egg-info that setuptools leaves beside a source, which installs nothing."""
        return bool(self._read("SOURCES.txt")) and not self._read("installed-files.txt")

    @property
    def is_editable(self) -> bool:
        return bool(self._origin.get("dir_info", {}).get("editable"))

    @property
    def source_folder(self) -> Path | None:
        """Return the folder that it was installed from, if it was installed from one."""
        if "dir_info" not in self._origin:
            return None
        path = unquote(urlsplit(str(self._origin.get("url"))).path)
        return Path(re.sub(r"^/(?=\w:)", "", path))

    @cached_property
    def _origin(self) -> dict[str, dict[str, object]]:
        try:
            return dict(json.loads(self._read("direct_url.json") or "{}"))
        except ValueError:
            return {}

    def _read(self, name: str) -> str:
        """Read a file of the metadata, or nothing.

        Another package's broken metadata must not fail a test.
        """
        try:
            return self._files.read_text(name) or ""
        except (OSError, ValueError):
            return ""


def installed_on(import_path: Iterable[str]) -> dict[str, Distribution]:
    """Return the distributions by name. As in an import, the first one found hides the rest."""
    found: dict[str, Distribution] = {}
    for folder in import_path:
        for distribution in _installed_in(folder):
            first = found.get(distribution.name)
            if first is None or first.is_left_by_a_build:
                found[distribution.name] = distribution
    return found


@cache
def _installed_in(folder: str) -> list[Distribution]:
    return [x for x in map(Distribution, metadata.distributions(path=[folder])) if x.name]


class Project:
    """Recognizes the project under test among the installed distributions.

    It goes by files as well as by place, so that a copy of the repository is the same project.
    """

    def __init__(self, root: Path) -> None:
        root = root.resolve()
        above = [root, *root.parents]
        # The project reaches up to the top of its repository, or else to its build files.
        marked = (
            index
            for marks in ((".git",), BUILD_FILES)
            for index, folder in enumerate(above)
            if any((folder / mark).exists() for mark in marks)
        )
        self._folders = above[: next(marked, 0) + 1]
        self._names = {canonical(x) for folder in self._folders for x in _declared_names(folder)}
        self._modules = {x for folder in self._folders for x in _source_modules(folder)}

    def owns(self, distribution: Distribution) -> bool:
        source = distribution.source_folder
        modules = distribution.modules
        return (
            self.declares(distribution.name)
            or distribution.is_editable
            or (source is not None and source.resolve().is_relative_to(self._folders[-1]))
            # One shared module isn't enough, since some libraries install a stray `tests`.
            or self.has_source_of(distribution.name.replace("-", "_"))
            or (bool(modules) and modules <= self._modules)
        )

    @property
    def modules(self) -> frozenset[str]:
        """Return the top-level names that its source provides."""
        return frozenset(self._modules)

    def declares(self, name: str) -> bool:
        """Tell whether its build files give this name to its distribution."""
        return name in self._names

    def has_source_of(self, module: str) -> bool:
        return module in self._modules


def _declared_names(folder: Path) -> list[str]:
    """Return the names that a folder's build files give to its distribution."""
    names = []
    with suppress(OSError, ValueError):
        settings = toml.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))
        tables = settings.get("project", {}), settings.get("tool", {}).get("poetry", {})
        names += [str(table["name"]) for table in tables if "name" in table]
    for file in ("setup.cfg", "setup.py"):
        with suppress(OSError, ValueError):
            names += _SETUP_NAME.findall((folder / file).read_text(encoding="utf-8"))[:1]
    return names


def _source_modules(folder: Path) -> list[str]:
    """Return the top-level modules whose source lies in a folder, in any usual layout."""
    # Inside a package, `torch/` is a subpackage and not torch's source.
    sources = [folder / x for x in _SOURCE_FOLDERS if not (folder / x / "__init__.py").exists()]
    packages = [file.parent.name for source in sources for file in source.glob("*/__init__.py")]
    return packages + [file.stem for source in sources for file in source.glob("[!.]*.py")]
