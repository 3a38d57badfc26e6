"""What all the tests of one process share. Imports no NumPy."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_numgold.errors import UsageError
from pytest_numgold.golden.policy import Policy
from pytest_numgold.store.files import Files, Staging
from pytest_numgold.store.homes import GoldensFolder, GoldensFolders, home_around, path_from
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.owners import Owner

if TYPE_CHECKING:
    from pytest_numgold.environment.fields import Environment
    from pytest_numgold.store.folder import Folder


class Role(Enum):
    CONTROLLER = auto()  # the process that the user started
    WORKER = auto()  # of xdist, or a child that runs tests in its parent's place
    CHILD = auto()  # one that only shows its parent what tests compute


@dataclass(frozen=True)
class Context:
    role: Role
    policy: Policy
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
    def home(self) -> GoldensFolder:
        return GoldensFolder(self.owner.root, self.files.root)

    def at(self, home: GoldensFolder) -> Context:
        """For the tests that another goldens folder serves."""
        owner = Owner(*home, self.owner.rank)
        return replace(
            self, owner=owner, files=Files(home.folder), has_goldens=home.folder.is_dir()
        )

    def typed_id(self, key: str) -> str | None:
        """The id under which the `numgold` command finds a golden, if it does so unaided."""
        file, colons, test = key.partition("::")
        path, homes = self.owner.root / file, self._homes_of_command
        is_found = homes is not None and homes.place_of(path) == (self.home, file)
        return path_from(self.start, path) + colons + test if is_found else None

    @cached_property
    def _homes_of_command(self) -> GoldensFolders | None:
        with suppress(UsageError):
            return GoldensFolders(
                home_around(self.start) or GoldensFolder(self.start, self.start / "goldens")
            )
        return None

    def address(self, key: str) -> str:
        """How `numgold rm` is told of a test's golden."""
        return self.typed_id(key) or self.files.show(manifest_path(key))

    def environment(self, devices: set[str]) -> Environment:
        return self._read_environment(devices)

    @cached_property
    def _read_environment(self) -> Callable[[set[str]], Environment]:
        from pytest_numgold.environment.fields import shared
        from pytest_numgold.environment.reading import package_versions, read_environment

        given = package_versions(self.policy.packages) | self.own_fields()
        return lambda devices: shared(read_environment(devices, self.root) | given)
