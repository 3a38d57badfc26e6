"""This module decides whose an entry is, where projects or ranks share a manifest.

Each writes only its own entries. One that has none yet is checked against the plain one.
Imports no NumPy.
"""

from __future__ import annotations

import glob
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pytest_numgold.store.manifest import Entry, Manifest

_LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
}


def launcher_rank() -> int | None:
    """Return the rank that torchrun or MPI has given this process, if it is one of several."""
    for rank, size in _LAUNCHERS.items():
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size) != "1":
            return int(os.environ[rank])
    return None


class Owner(NamedTuple):
    """An owner is one project, or one rank of it, that records into a goldens folder."""

    root: Path
    golden_dir: Path
    rank: int | None = None

    @property
    def project(self) -> str:
        """Return its name, which is the same in every checkout as far as that can be had."""
        return _distribution(self.root) or _place(self.root, self.golden_dir)

    @property
    def shares_folder(self) -> bool:
        """Tell whether the folder lies outside the project, and so may serve others too."""
        return _is_outside(self.root, self.golden_dir)

    def has_project_of(self, entry: Entry, test: str) -> bool:
        """Tell whether an entry belongs to this project."""
        if entry.project:
            return entry.project == self.project
        file = test.partition("::")[0]
        return not (self.shares_folder and _neighbour_has(self.root, self.golden_dir, file))

    def key_for(self, name: str, manifest: Manifest) -> str:
        """Return the key under which this owner records the assertion `name`."""
        plain = self._ranked(name)
        holder = manifest.entries.get(plain)
        if holder and self.has_project_of(holder, manifest.test):
            return plain
        qualified = self._qualified(plain)
        return qualified if holder or qualified in manifest.entries else plain

    def find(self, name: str, manifest: Manifest) -> Entry | None:
        """Return the entry that the assertion `name` is checked against."""
        entries = manifest.entries
        if own := entries.get(self.key_for(name, manifest)) or entries.get(self._ranked(name)):
            return own
        serial = entries.get(self._qualified(name)) or entries.get(name)
        return serial if serial and serial.rank is None else None

    def own_entries(self, manifest: Manifest) -> dict[str, Entry]:
        """Return this owner's entries. Rank 0 has those of a run without ranks."""
        return {
            key: entry
            for key, entry in manifest.entries.items()
            if self.has_project_of(entry, manifest.test)
            and (entry.rank or 0) == (self.rank or 0)
            and (self.rank is None or self.is_named_by(entry))
        }

    def is_named_by(self, entry: Entry) -> bool:
        """Tell whether the entry's format would name this owner."""
        from pytest_numgold.legacy.manifests import names_owner

        return names_owner(entry)

    def _ranked(self, name: str) -> str:
        return f"{name} (rank {self.rank})" if self.rank else name

    def _qualified(self, key: str) -> str:
        return f"{key} (project {self.project})"


@cache
def _is_outside(root: Path, golden_dir: Path) -> bool:
    return not golden_dir.resolve().is_relative_to(root.resolve())


@cache
def _distribution(root: Path) -> str | None:
    from pytest_numgold import toml

    try:
        return str(toml.loads((root / "pyproject.toml").read_text("utf-8"))["project"]["name"])
    except (OSError, ValueError, KeyError):
        return None


@cache
def _place(root: Path, golden_dir: Path) -> str:
    """Name a project by its path from the folder that holds both it and its goldens."""
    steps_up = golden_dir.parts.count("..") if golden_dir.is_relative_to(root) else 0
    return "/".join(root.parts[-max(1, steps_up) :])


@cache
def _neighbour_has(root: Path, golden_dir: Path, file: str) -> bool:
    """Tell whether a project around the folder, or beside it, has such a test file too."""
    folder = golden_dir.resolve()
    own = (root / file).resolve()
    beside = () if file.startswith("..") else folder.parent.glob(f"*/{glob.escape(file)}")
    around = (parent / file for parent in folder.parents)
    return any(path.is_file() and path.resolve() != own for path in (*around, *beside))
