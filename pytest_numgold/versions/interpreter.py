"""Use another Python as the base: the same code and tests, with that environment's libraries."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import pytest_numgold
from pytest_numgold.environment.distributions import Distribution, installed_on
from pytest_numgold.errors import UsageError
from pytest_numgold.runtime.imports import is_installed
from pytest_numgold.runtime.start import process_start
from pytest_numgold.versions.project import own_code

_INQUIRY = """
import json, platform, sys
import pytest_numgold.plugin.server, pytest_numgold.assertion
print(json.dumps([sys.path[1:], platform.python_version(), pytest_numgold.__path__[0]]))
"""
_STANDARD = "Python"


def is_python(path: Path) -> bool:
    return path.name.startswith("python") and path.is_file() and os.access(path, os.X_OK)


class Interpreter:
    """This is the Python of another environment, which has this plugin too."""

    def __init__(self, path: Path, label: str, root: Path, variables: Mapping[str, str]) -> None:
        """Ask it about itself, and raise UsageError if it can't run the tests."""
        self.path = path
        self.label = label
        try:
            done = subprocess.run(
                [path, "-c", _INQUIRY], cwd=path.parent, env=variables, capture_output=True
            )
        except OSError as error:
            raise UsageError(f"can't start {label}: {error}") from None
        if done.returncode:
            cause = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
            raise self._unfit(f"can't import pytest and this plugin ({cause})")
        its_path, self.version, package = json.loads(done.stdout.splitlines()[-1])
        # Their processes exchange pickles.
        if _code_in(Path(package)) != _code_in(Path(pytest_numgold.__path__[0])):
            raise self._unfit("has another version of this plugin")
        self._installed = installed_on(its_path)
        self._installed_here = installed_on(process_start().import_path)
        self.import_path = [*dict.fromkeys([*self._project_path(root), *its_path])]

    def _unfit(self, problem: str) -> UsageError:
        own = installed_on(process_start().import_path).get("pytest-numgold")
        source = (own and own.requirement) or "/path/to/pytest-numgold"
        pip = [self.label, "-m", "pip", "install"]
        command = shlex.join([*pip, source])
        if "another version" in problem:
            command = shlex.join([*pip, "--force-reinstall", "--no-deps", source])
        return UsageError(f"{self.label} {problem}. Run:\n  {command}")

    def _project_path(self, root: Path) -> list[str]:
        """Return our import path without its environment, and with the project's source."""
        prefixes = [x for x in (sys.prefix, sys.base_prefix) if not root.is_relative_to(x)]
        folders = [
            str(folder)
            for folder in map(Path, process_start().import_path)
            if not is_installed(folder) and not any(map(folder.is_relative_to, prefixes))
        ]
        if not (own := own_code(root)):
            return folders
        # Extensions are built for one environment, so its own install of those is better.
        kept = self._installed.keys() if own.products else ()
        names = {name for x in own.distributions if x.name not in kept for name in x.modules}
        for package, source in own.packages.items():
            if package.partition("/")[0] in names and f"/{source}".endswith(f"/{package}"):
                folders.append(str(own.top / source.removesuffix(package)))
        return folders

    def library(self, module: str) -> tuple[str, str, str]:
        """Return the name of what provides a top-level module, and its version there and here."""
        here = _provider(module, self._installed_here)
        there = _provider(module, self._installed)
        if not (known := here or there):
            return _STANDARD, self.version, sys.version.split()[0]
        return known.name, _version_of(there), _version_of(here)


def _version_of(distribution: Distribution | None) -> str:
    return distribution.version if distribution else "not installed"


def _provider(module: str, installed: Mapping[str, Distribution]) -> Distribution | None:
    return next((each for each in installed.values() if module in each.modules), None)


def _code_in(package: Path) -> dict[Path, str]:
    return {x.relative_to(package): x.read_text("utf-8") for x in package.rglob("*.py")}
