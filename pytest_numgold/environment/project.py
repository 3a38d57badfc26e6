"""Telling the project under test from the libraries that it uses."""

import re
from contextlib import suppress
from pathlib import Path

from pytest_numgold import toml
from pytest_numgold.environment.distributions import Distribution, canonical

BUILD_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_SOURCE_FOLDERS = ("", "src", "python", "lib")
_SETUP_NAME = re.compile(r"""(?:^|setup\()\s*name\s*=\s*["']?([\w.-]+)""", re.MULTILINE)


class Project:
    """Known by its files as well as its place, so that a copy of the repository is the same."""

    def __init__(self, root: Path) -> None:
        above = [root := root.resolve(), *root.parents]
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
        source, modules = distribution.source_folder, distribution.modules
        return (
            distribution.name in self._names
            or distribution.is_editable
            or (source is not None and source.resolve().is_relative_to(self._folders[-1]))
            # Not just any module, since some libraries install a stray `tests`.
            or self.has_source_of(distribution.name.replace("-", "_"))
            or (bool(modules) and modules <= self._modules)
        )

    @property
    def modules(self) -> frozenset[str]:
        """The top-level names that its source provides."""
        return frozenset(self._modules)

    def has_source_of(self, module: str) -> bool:
        return module in self._modules


def _declared_names(folder: Path) -> list[str]:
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
    # Inside a package, `torch/` is a subpackage and not torch's source.
    sources = [folder / x for x in _SOURCE_FOLDERS if not (folder / x / "__init__.py").exists()]
    packages = [file.parent.name for source in sources for file in source.glob("*/__init__.py")]
    return packages + [file.stem for source in sources for file in source.glob("[!.]*.py")]
