"""Build a base whose sources differ from the working tree's, and keep the build for later runs."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import xxhash
from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from pytest_numgold.environment.distributions import Distribution, Project, canonical, installed_on
from pytest_numgold.errors import BuildError
from pytest_numgold.git import export, without_repository
from pytest_numgold.report import words
from pytest_numgold.runtime.imports import is_installed
from pytest_numgold.runtime.start import process_start
from pytest_numgold.versions.project import (
    BUILT,
    OwnCode,
    Packages,
    Products,
    files_in,
    locate,
    place_in,
)
from pytest_numgold.versions.sources import build_settings

if TYPE_CHECKING:
    from pytest_numgold.rerun.watchdog import Watchdog

_KEPT = 4  # enough to switch between a few branches, while a build may take gigabytes
_LINES_SHOWN = 15  # a compiler's last error fits, with pip's words after it
_QUIET_SECONDS = 15  # after this long, a user wonders whether it hangs
_COMPILER_VARIABLE = re.compile(r"CC|CXX|FC|F77|F90|\w*FLAGS|CMAKE_\w+|SKBUILD_\w+")
# They would lead an installer out of the build's own environment.
_OTHER_TARGETS = ("PIP_USER", "PIP_TARGET", "PIP_PYTHON", "PIP_ROOT", "UV_SYSTEM_PYTHON")
# The setuptools of a fresh environment of Python 3.11 is older, and needs the package `wheel`.
_MAKES_WHEELS_ALONE = SpecifierSet(">=70.1")
_FINISHED = "build.json"  # written last, so a build without it is never used


class Build(NamedTuple):
    """This is what a build has made, and where in a checkout its packages belong."""

    products: Products
    packages: Packages


class Builder(NamedTuple):
    """This builds commits, each in a copy and an environment of its own."""

    command: str | None  # the setting golden_build
    folder: Callable[[], Path]  # holds the builds that are kept
    variables: Mapping[str, str]
    say: Callable[[str], None]
    watchdog: "Watchdog"

    def build(self, own: OwnCode, commit: str, root: Path, sources: Mapping[str, str]) -> Build:
        """Build the folder `root` of a commit, unless a build is kept for these digests."""
        folder = self.folder() / self._key(sources)
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / _FINISHED).exists():
                shutil.rmtree(folder, ignore_errors=True)
                self._build(own, commit, root, folder)
            folder.touch()
            places, packages = json.loads((folder / _FINISHED).read_bytes())
        kept = sorted(filter(Path.is_dir, folder.parent.iterdir()), key=os.path.getmtime)
        for old in kept[:-_KEPT]:
            shutil.rmtree(old, ignore_errors=True)
        return Build({place: folder / file for place, file in places.items()}, packages)

    def _key(self, sources: Mapping[str, str]) -> str:
        installed = installed_on(process_start().import_path)
        facts = [
            sorted(sources.items()),
            (self.command, sys.executable, sys.version),
            [installed[x].version for x in ("numpy", "torch", "cython") if x in installed],
            sorted(x for x in self.variables.items() if _COMPILER_VARIABLE.fullmatch(x[0])),
        ]
        return xxhash.xxh3_64_hexdigest(ascii(facts).encode())

    def _build(self, own: OwnCode, commit: str, root: Path, folder: Path) -> None:
        """Build in the folder that is kept, since a library may hold another's absolute path."""
        source = folder / "source" / own.top.name
        export(own.top, commit, source)
        (folder / "CACHEDIR.TAG").touch()
        given = {file.relative_to(source).as_posix() for file in files_in(source)}
        environment = _Environment(folder / "environment")
        variables = environment.activated(without_repository(self.variables))
        variables["GIT_CEILING_DIRECTORIES"] = str(folder)
        version = next((each.version for each in own.distributions), "0")
        variables["SETUPTOOLS_SCM_PRETEND_VERSION"] = version
        if "maturin" in (self.command or ""):  # it refuses to choose between two environments
            variables.pop("CONDA_PREFIX", None)
        command = self.command or _install_command(source / root, variables["PATH"])
        self.say(f"building {commit[:8]}: {command}")
        self._run(command, source / root, variables, folder / "build.log")

        products: Products = {}
        if self.command:  # what an installer leaves in the source is only on its way elsewhere
            products = {file.relative_to(source).as_posix(): file for file in files_in(source)}
        installed = environment.files_of(Project(source / root))
        packages = _like_the_working_tree(locate(installed, given), own)
        for name, file in installed.items():
            if place := place_in(packages, name):
                products[place] = file
        places = {
            place: file.relative_to(folder).as_posix()
            for place, file in products.items()
            if place not in given
        }
        (folder / "unfinished").write_text(json.dumps([places, packages]))
        (folder / "unfinished").rename(folder / _FINISHED)

    def _run(self, command: str, folder: Path, variables: dict[str, str], log: Path) -> None:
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
            while not _has_ended(process):
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                self.say(f"still building: {words.clipped(last.strip(), 100)}")
        finally:
            self.watchdog.kill(process.pid)
            process.wait()
        if process.returncode:
            end = log.read_text(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
            raise BuildError(
                "\n  ".join([f"its build ended with status {process.returncode}:", *end])
                + f"\nThe whole log is in {log}\nNext: mend the build, or set golden_build to the "
                "command that builds a checkout in place."
            )


class _Environment:
    """This virtual environment sees the user's libraries, and takes whatever a build installs."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder, symlinks=sys.platform != "win32")
        scheme = "nt" if sys.platform == "win32" else "posix_prefix"
        paths = sysconfig.get_paths(scheme, vars={"base": folder, "platbase": folder})
        self._folder = folder
        self._scripts = Path(paths["scripts"])
        libraries = [x for x in process_start().import_path if _holds_libraries(Path(x))]
        Path(paths["purelib"], "libraries.pth").write_text("\n".join(libraries), "utf-8")

    def activated(self, variables: Mapping[str, str]) -> dict[str, str]:
        path = [str(self._scripts), str(Path(sys.executable).parent), variables.get("PATH", "")]
        return {x: y for x, y in variables.items() if x not in _OTHER_TARGETS} | {
            "PATH": os.pathsep.join(path),
            "VIRTUAL_ENV": str(self._folder),
            "UV_PYTHON": str(self._folder),
            "UV_PROJECT_ENVIRONMENT": str(self._folder),
            # The `pip` on the path belongs to the user's environment, whichever one is active.
            "PIP_PREFIX": str(self._folder),
            "PIP_IGNORE_INSTALLED": "1",
        }

    def files_of(self, project: Project) -> dict[str, Path]:
        """Return the project's installed files, without those of its dependencies."""
        sites = map(str, self._folder.rglob("*-packages"))
        own = filter(project.owns, installed_on(sites).values())
        return {name: file for each in own for name, file in each.files.items()}


def _holds_libraries(folder: Path) -> bool:
    return is_installed(folder) or any(folder.glob("*.dist-info"))


def _has_ended(process: "subprocess.Popen[bytes]") -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_QUIET_SECONDS)
    return process.returncode is not None


def _like_the_working_tree(packages: Packages, own: OwnCode) -> Packages:
    """Put an extension without a package where the working tree has built its own."""
    placed = dict(packages)
    for package, place in packages.items():
        if place.startswith(f"{BUILT}/") and package not in own.packages:
            stems = (re.sub(r"\.[^/]*$", "", product) for product in own.products)
            twins = [stem for stem in stems if f"/{stem}".endswith(f"/{package}")]
            placed[package] = min(twins, key=len, default=place)
    return placed


def _install_command(project: Path, path: str) -> str:
    """Use the build tools that are installed if all are, since they built the working tree."""
    installed = installed_on(process_start().import_path)
    options = ["--no-deps", "."]
    if _has_build_tools(project, installed):
        options.insert(0, "--no-build-isolation")
    pip = f"python -m pip install -v --no-compile {shlex.join(options)}"
    if "pip" in installed:
        return pip
    if shutil.which("uv", path=path):
        return f"uv pip install {shlex.join(options)}"
    return f"python -m ensurepip && {pip}"


def _has_build_tools(project: Path, installed: Mapping[str, Distribution]) -> bool:
    def is_met(text: str) -> bool:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            return False
        if requirement.marker and not requirement.marker.evaluate():
            return True
        tool = installed.get(canonical(requirement.name))
        if not tool or not requirement.specifier.contains(tool.version, prereleases=True):
            return False
        if tool.name == "setuptools" and "wheel" not in installed:
            return _MAKES_WHEELS_ALONE.contains(tool.version, prereleases=True)
        return True

    system = build_settings(project).get("build-system", {})
    return all(map(is_met, system.get("requires", ["setuptools"])))
