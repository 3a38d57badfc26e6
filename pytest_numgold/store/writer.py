"""The only code that changes a goldens folder.

Arrays and environments are named by their content and arrive first. Replacing the manifest is then
the one step that commits, so a kill at any moment leaves each golden wholly old or wholly new.
"""

import os
import secrets
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pytest_numgold.environment.record import Environment
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.runtime.scratch import LOCK, remove_if_abandoned
from pytest_numgold.store import jsontext, names
from pytest_numgold.store.files import Files, Overlay
from pytest_numgold.store.folder import Folder
from pytest_numgold.store.leftovers import find_leftovers
from pytest_numgold.store.manifest import Manifest, encode

_STAGING_PREFIX = ".numgold-staging-"


class Writer:
    """Holds a staging folder inside the goldens folder, from `open` until `close`."""

    def __init__(self, root: Path, arrays: Files | None = None) -> None:
        """`arrays` is where new arrays were staged, if not in its own folder."""
        self.root = root
        self.folder = Folder(Files(root))
        self.staging = Files(root / f"{_STAGING_PREFIX}{secrets.token_hex(4)}")
        self._arrays = arrays or self.staging
        self.staged_or_stored = Overlay(root, self._arrays)
        self._alive = FileLock(self.staging.root / LOCK)
        self._created: list[Path] = []

    def open(self) -> None:
        if self._alive.is_locked:
            return
        self._created = [path for path in (self.root, *self.root.parents) if not path.exists()]
        with self.locked():
            for staging in self.root.glob(f"{_STAGING_PREFIX}*"):
                remove_if_abandoned(staging)
            self.staging.write(".gitignore", [b"*\n"])
            self._alive.acquire()

    def close(self) -> None:
        self._alive.release()
        shutil.rmtree(self.staging.root, ignore_errors=True)
        with suppress(OSError):
            for folder in self._created:
                folder.rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other recordings out. The system frees the lock if this process dies."""
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / LOCK):
            try:
                yield
            finally:
                # Safe while held: filelock retries on a file that was unlinked as it waited.
                with suppress(OSError):
                    (self.root / LOCK).unlink()

    def commit(
        self,
        manifest: Manifest,
        environments: Mapping[str, Environment],
        damaged: Iterable[str] = (),
    ) -> None:
        """Put a manifest in place, with the staged arrays that it lacks or that are `damaged`."""
        path = names.manifest_path(manifest.test)
        content = encode(manifest)
        entries = manifest.entries.values()
        for digest in {x.digest for entry in entries for x in entry.arrays if x.values is None}:
            array = names.array_path(path, digest)
            wanted = digest in damaged or self.folder.files.size(array) is None
            if wanted and self._arrays.size(array) is not None:
                if self._arrays is not self.staging:
                    self.stage_copy(self._arrays.root / array, array)
                self._install(array)
        for identifier, environment in environments.items():
            if not self._has_environment(identifier):
                self._put(names.environment_path(identifier), jsontext.dump(environment))
        if not self._holds(manifest):
            self._put(path, content)

    def stage_copy(self, source: Path, path: str) -> None:
        (self.staging.root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, self.staging.root / path)

    def remove(self, manifest: Manifest, entries: Collection[str]) -> None:
        """Remove entries, and the manifest with its last one. `sweep` takes their arrays."""
        if rest := {key: entry for key, entry in manifest.entries.items() if key not in entries}:
            self.commit(Manifest(manifest.test, rest), {})
        else:
            self.delete(names.manifest_path(manifest.test))

    def delete(self, path: str) -> None:
        target = self._inside(path)
        target.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in target.relative_to(self.root).parents[:-1]:
                (self.root / folder).rmdir()

    def sweep(self) -> list[str]:
        """Delete the arrays that no manifest names."""
        leftovers = find_leftovers(self.root)
        for path in leftovers:
            self.delete(path)
        return leftovers

    def _has_environment(self, identifier: str) -> bool:
        with suppress(DamagedGoldenError):
            return self.folder.environment(identifier) is not None
        return False

    def _holds(self, manifest: Manifest) -> bool:
        """By meaning, so that line ends and layout are no reason to rewrite a file."""
        with suppress(DamagedGoldenError):
            return self.folder.manifest_at(names.manifest_path(manifest.test)) == manifest
        return False

    def _put(self, path: str, content: bytes) -> None:
        self.staging.write(path, [content])
        self._install(path)

    def _install(self, path: str) -> None:
        staged, target = self.staging.root / path, self._inside(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        _flush(staged, os.O_RDWR)
        staged.replace(target)
        if sys.platform != "win32":
            _flush(target.parent, os.O_RDONLY)

    def _inside(self, path: str) -> Path:
        target = self.root / path
        if not target.parent.resolve().is_relative_to(self.root.resolve()):
            raise GoldenError(f"{target.parent} is a link that leads out of the goldens folder")
        return target


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
