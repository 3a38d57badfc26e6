"""Building a base whose compiled sources differ from the working tree's, and keeping the build."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from filelock import FileLock

from pytest_numgold.environment.distributions import canonical, installed_on
from pytest_numgold.errors import BuildError
from pytest_numgold.git import export, without_repository
from pytest_numgold.report import words
from pytest_numgold.rerun.watchdog import Watchdog, kill
from pytest_numgold.runtime.start import process_start
from pytest_numgold.versions.project import OwnCode, Products, build_settings, files_in

_KEPT = 4
_LINES_SHOWN = 15
_QUIET_SECONDS = 15
_COMPILER_VARIABLE = re.compile(r"CC|CXX|FC|F77|F90|\w*FLAGS|CMAKE_\w+|SKBUILD_\w+")
_FINISHED = "products.json"  # written last, so a build without it is never used


class Builder(NamedTuple):
    command: str | None  # golden_build
    folder: Callable[[], Path]  # of the builds that are kept
    variables: Mapping[str, str]
    say: Callable[[str], None]
    watchdog: Watchdog

    def names(self, file: str) -> bool:
        """Whether the command mentions this file, as it does its script."""
        paths = re.findall(r"[\w./-]+", self.command or "")
        return any(f"/{file}".endswith(f"/{path.removeprefix('./')}") for path in paths)

    def products(
        self, own: OwnCode, commit: str, root: Path, sources: Mapping[str, bytes]
    ) -> Products:
        """Builds the folder `root` of a commit, unless a build of these sources is kept."""
        folder = self.folder() / self._key(sources)
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / _FINISHED).exists():
                shutil.rmtree(folder, ignore_errors=True)
                self._build(own, commit, root, folder)
            folder.touch()
            places: dict[str, str] = json.loads((folder / _FINISHED).read_text())
        kept = sorted(filter(Path.is_dir, folder.parent.iterdir()), key=os.path.getmtime)
        for old in kept[:-_KEPT]:
            shutil.rmtree(old, ignore_errors=True)
        return {place: folder / file for place, file in places.items()}

    def _key(self, sources: Mapping[str, bytes]) -> str:
        installed = installed_on(process_start().import_path)
        facts = [
            sorted(sources.items()),
            (self.command, sys.executable, sys.version),
            [installed[x].version for x in ("numpy", "torch", "cython") if x in installed],
            sorted(x for x in self.variables.items() if _COMPILER_VARIABLE.fullmatch(x[0])),
        ]
        return xxhash.xxh3_64_hexdigest(ascii(facts).encode())

    def _build(self, own: OwnCode, commit: str, root: Path, folder: Path) -> None:
        """Where it is kept, since a library may hold the absolute path of another."""
        source, prefix = folder / own.top.name, folder / "pip-prefix"
        export(own.top, commit, source)
        given = set(source.rglob("*"))
        command = self.command or _pip_command(source / root)
        self.say(f"building {commit[:8]}: {command}")
        variables = without_repository(self.variables) | {
            # So that no pip changes the user's environment. A target would break isolated builds.
            "PIP_PREFIX": str(prefix),
            "PIP_IGNORE_INSTALLED": "1",
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), self.variables["PATH"]]),
            "GIT_CEILING_DIRECTORIES": str(folder),
            "SETUPTOOLS_SCM_PRETEND_VERSION": next((x.version for x in own.distributions), "0"),
        }
        if status := self._run(command, source / root, variables, log := folder / "build.log"):
            end = log.read_text(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
            raise BuildError(
                "\n  ".join([f"its build ended with status {status}:", *end])
                + f"\nThe whole log is in {log}\nNext: mend the build, or set golden_build to the "
                "command that builds a checkout in place."
            )
        made = {x.relative_to(source).as_posix(): x for x in files_in(source) if x not in given}
        # What pip leaves in the source is only on its way to being installed.
        files = made if self.command else {}
        for site in prefix.rglob("*-packages"):
            for file in (x for x in site.rglob("*") if x.is_file() and x.suffix != ".pyc"):
                place = own.place_of(file.relative_to(site).as_posix())
                if place and source / place not in given:
                    files[place] = file
        places = {place: file.relative_to(folder).as_posix() for place, file in files.items()}
        (folder / "unfinished").write_text(json.dumps(places))
        (folder / "unfinished").rename(folder / _FINISHED)

    def _run(self, command: str, folder: Path, variables: dict[str, str], log: Path) -> int:
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                shell=True,
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.watchdog.watch(process.pid)
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(_QUIET_SECONDS)
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                self.say(f"still building: {words.clipped(last.strip(), 100)}")
        finally:
            kill(process.pid)
            process.wait()
            self.watchdog.forget(process.pid)


def _pip_command(project: Path) -> str:
    """With the tools that are installed, if all are, since they built the working tree."""
    system: Any = next(iter(build_settings(project)), None) or {}
    tools = {canonical(re.split(r"[^\w.-]", x)[0]) for x in system.get("requires", ["setuptools"])}
    has_tools = tools <= installed_on(process_start().import_path).keys()
    command = [sys.executable, "-m", "pip", "install", "-v", "--no-deps", "--no-compile"]
    command += ["--no-build-isolation", "."] if has_tools else ["."]
    return subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)
