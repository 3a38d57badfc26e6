"""What all the tests of one process share. Imports no NumPy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_numgold.golden.policy import Policy
from pytest_numgold.store.files import Files
from pytest_numgold.store.names import manifest_path
from pytest_numgold.store.owners import Owner

if TYPE_CHECKING:
    from pytest_numgold.environment.record import Environment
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
    staging: Files | None
    has_goldens: bool
    command_finds_goldens: bool  # `numgold`, run where pytest was, would find the same folder
    own_fields: Callable[[], Environment]

    @cached_property
    def folder(self) -> Folder:
        from pytest_numgold.store.folder import Folder

        return Folder(self.files)

    def address(self, key: str) -> str:
        """How the `numgold` command is told of a test's golden."""
        return key if self.command_finds_goldens else self.files.show(manifest_path(key))

    def environment(self, devices: set[str]) -> Environment:
        from pytest_numgold.environment.reading import package_versions, read_environment

        packages = package_versions(self.policy.packages)
        return read_environment(devices, self.root) | packages | self.own_fields()
