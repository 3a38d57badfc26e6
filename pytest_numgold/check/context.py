"""These types hold what all the tests of one process share. This module imports no NumPy."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pytest_numgold.check.decide import Action, Decision, Update, update_for
from pytest_numgold.compare.rule import Defaults
from pytest_numgold.errors import UsageError
from pytest_numgold.store.files import Files, Staging
from pytest_numgold.store.layout import GoldensFolder, Layout, goldens_around, path_from
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.owners import Owner

if TYPE_CHECKING:
    from pytest_numgold.environment.fields import Environment
    from pytest_numgold.store.folder import Folder


class Role(Enum):
    """A role says what a process does in a run."""

    CONTROLLER = auto()  # the process that the user started
    WORKER = auto()  # of xdist, or a child that runs tests in its parent's place
    CHILD = auto()  # one that only shows its parent what tests compute


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings hold what the command line and the ini file ask for."""

    action: Action = Action.CHECK
    mode: Literal["auto", "bitwise", "tolerance"] = "auto"
    defaults: Defaults = field(default_factory=Defaults)
    packages: tuple[str, ...] = ()
    widths: tuple[int, ...] = ()
    repeat: int = 1
    calibrate: bool = False  # every test that passes
    calibrate_new: bool = False  # what a recording adds or replaces
    prune: bool = False
    strict: bool = False
    explain: bool = False
    deterministic: bool = False
    has_one_folder: bool = False  # the goldens folder was named on the command line
    report: Path | None = None
    against: str | Path | None = None  # a revision or a Python, or the path of a report
    review: str | None = None  # a revision or a Python
    build: str | None = None  # the command that builds a checkout

    @property
    def records(self) -> bool:
        return self.action is not Action.CHECK

    @property
    def adds(self) -> bool:
        return update_for(self.action, Decision.ABSENT) is Update.REPLACE

    @property
    def repairs(self) -> bool:
        return update_for(self.action, Decision.DAMAGED) is Update.REPLACE

    @property
    def accepts(self) -> bool:
        return self.action is Action.ACCEPT

    @property
    def regenerates(self) -> bool:
        return self.action is Action.REGEN

    @property
    def probes(self) -> bool:
        return self.calibrate or (self.calibrate_new and self.adds)

    @property
    def reruns_failures(self) -> bool:
        """Tell whether a value that fails is kept too, to compare other runs with."""
        return self.explain or self.against is not None

    @property
    def commits(self) -> bool:
        return self.records or self.calibrate


@dataclass(frozen=True, kw_only=True)
class Context:
    """A context gives the tests of one process their settings, goldens and environment."""

    role: Role
    settings: Settings
    root: Path
    owner: Owner
    files: Files
    staging: Staging | None
    has_goldens: bool
    start: Path  # where pytest was started, and where a printed command will be typed
    own_fields: Callable[[], Environment]

    @cached_property
    def folder(self) -> Folder:
        from pytest_numgold.store.folder import Folder

        return Folder(self.files)

    @property
    def goldens(self) -> GoldensFolder:
        return GoldensFolder(self.owner.root, self.files.root)

    def at(self, goldens: GoldensFolder) -> Context:
        """Return the context of the tests that another goldens folder serves."""
        owner = Owner(*goldens, self.owner.rank)
        return replace(
            self, owner=owner, files=Files(goldens.folder), has_goldens=goldens.folder.is_dir()
        )

    def typed_id(self, key: str) -> str | None:
        """Return the id under which the `numgold` command finds a golden, if it does unaided."""
        file, colons, test = key.partition("::")
        path = self.owner.root / file
        layout = self._layout_of_command
        if layout is None or layout.place_of(path) != (self.goldens, file):
            return None
        return path_from(self.start, path) + colons + test

    @cached_property
    def _layout_of_command(self) -> Layout | None:
        with suppress(UsageError):
            return Layout(
                goldens_around(self.start) or GoldensFolder(self.start, self.start / "goldens")
            )
        return None

    def address(self, key: str) -> str:
        """Return the argument by which `numgold rm` finds a test's golden."""
        return self.typed_id(key) or self.files.show(manifest_path(key))

    def environment(self, devices: set[str]) -> Environment:
        """Return the environment as it is now, for a value on these devices."""
        return self._read_environment(devices)

    @cached_property
    def _read_environment(self) -> Callable[[set[str]], Environment]:
        from pytest_numgold.environment.fields import shared
        from pytest_numgold.environment.reading import package_versions, read_environment

        given = package_versions(self.settings.packages) | self.own_fields()
        return lambda devices: shared(read_environment(devices, self.root) | given)
