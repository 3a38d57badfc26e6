"""Another Python as the base: the same code and tests, with that environment's libraries."""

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
    def __init__(self, path: Path, label: str, root: Path, variables: Mapping[str, str]) -> None:
        """Raises UsageError if it can't run the tests."""
        self.path, self.label = path, label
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
        """Ours without the environment, and with the source of what is installed from here."""
        prefixes = (sys.prefix, sys.base_prefix)
        folders = [
            folder
            for folder in process_start().import_path
            if not is_installed(Path(folder))
            and not any(
                Path(folder).is_relative_to(x) and not root.is_relative_to(x) for x in prefixes
            )
        ]
        if own := own_code(root):
            # Extensions are built for one environment, so its own install of those is better.
            kept = self._installed.keys() if own.products else ()
            names = (x for each in own.distributions if each.name not in kept for x in each.modules)
            folders += [str(own.top / own.modules[x]) for x in names if x in own.modules]
        return folders

    def library(self, module: str) -> tuple[str, str, str]:
        """The name of what provides a top-level module, with its version there and here."""
        here = _provider(module, self._installed_here)
        there = _provider(module, self._installed)
        if not (known := here or there):
            return _STANDARD, self.version, sys.version.split()[0]
        return known.name, *(x.version if x else "not installed" for x in (there, here))  # type: ignore[return-value]


def _provider(module: str, installed: Mapping[str, Distribution]) -> Distribution | None:
    return next((each for each in installed.values() if module in each.modules), None)


def _code_in(package: Path) -> dict[Path, str]:
    return {x.relative_to(package): x.read_text("utf-8") for x in package.rglob("*.py")}
