"""This is the only code that changes a goldens folder.

Arrays and environments are named by their content and arrive first. Replacing the manifest is then
the one step that commits, so a kill at any moment leaves each golden wholly old or wholly new.
"""

import ctypes
import os
import shutil
import signal
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from pytest_numgold.environment.fields import Environment
from pytest_numgold.errors import DamagedGoldenError, GoldenError
from pytest_numgold.runtime.scratch import LOCK, remove_if_abandoned
from pytest_numgold.store import jsontext, names
from pytest_numgold.store.files import STAGING_PREFIX, Files, Staging
from pytest_numgold.store.folder import Folder
from pytest_numgold.store.manifest import Manifest, encode
from pytest_numgold.store.survey import find_leftovers

# Each fsync commits the journal, so from here on it is cheaper to flush the file system once.
_MANY_FILES = 200


class Pending(NamedTuple):
    """These are the staged files of one golden, by their paths in the goldens folder."""

    parts: list[str]  # arrays and environments
    manifest: list[str]  # empty if it stays as it is


class Writer:
    """A writer holds a staging folder inside the goldens folder, from `open` until `close`."""

    def __init__(self, root: Path, arrays: Staging | None = None) -> None:
        """Take new arrays from `arrays`, which may lie inside another goldens folder."""
        self.root = root
        self.folder = Folder(Files(root))
        self.staging = arrays if arrays and arrays.root.parent == root else Staging.inside(root)
        self.arrays = arrays or self.staging
        self._alive = FileLock(self.staging.root / LOCK)
        self._created: list[Path] = []

    def open(self) -> None:
        if self._alive.is_locked:
            return
        self._created = [path for path in (self.root, *self.root.parents) if not path.exists()]
        with self._lock():
            for staging in self.root.glob(f"{STAGING_PREFIX}*"):
                remove_if_abandoned(staging)
            self.staging.root.mkdir(exist_ok=True)
            (self.staging.root / ".gitignore").write_bytes(b"*\n")
            self._alive.acquire()

    def close(self) -> None:
        self._alive.release()
        shutil.rmtree(self.staging.root, ignore_errors=True)
        with suppress(OSError):
            for folder in self._created:
                folder.rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Open it, and keep other recordings out."""
        self.open()
        with self._lock():
            yield

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Hold the folder's lock, which the system frees if this process dies."""
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / LOCK):
            try:
                yield
            finally:
                # Safe while held: filelock retries on a file that was unlinked as it waited.
                with suppress(OSError):
                    (self.root / LOCK).unlink()

    def stage(
        self,
        manifest: Manifest,
        environments: Mapping[str, Environment],
        damaged: Collection[str] = (),
    ) -> Pending:
        """Stage a manifest, with the arrays that the folder lacks or that are `damaged`."""
        path = names.manifest_path(manifest.test)
        content = encode(manifest)
        parts = []
        entries = manifest.entries.values()
        for digest in {x.digest for entry in entries for x in entry.arrays if x.values is None}:
            array = names.array_path(path, digest)
            wanted = digest in damaged or self.folder.files.size(array) is None
            if wanted and self.arrays.size(array) is not None:
                if self.arrays is not self.staging:
                    self.stage_copy(self.arrays.location(array), array)
                parts.append(array)
        for identifier, environment in environments.items():
            if not self._has_environment(identifier):
                file = names.environment_path(identifier)
                parts.append(file)
                if self.staging.size(file) is None:
                    self.staging.write(file, [jsontext.dump(environment)])
        if self._holds(manifest):
            return Pending(parts, [])
        self.staging.write(path, [content])
        return Pending(parts, [path])

    def install(self, batch: Mapping[str, Pending]) -> dict[str, Exception]:
        """Put staged goldens in place, and return the error of each that met one."""
        failed: dict[str, Exception] = {}
        # Of a Pending's two lists, the first must be on disk before the second moves.
        for step in (0, 1):
            paths = {key: pending[step] for key, pending in batch.items() if key not in failed}
            errors = self._move_in(list(dict.fromkeys(x for own in paths.values() for x in own)))
            failed |= {key: errors[x] for key, own in paths.items() for x in own if x in errors}
        return failed

    def commit(self, manifest: Manifest, environments: Mapping[str, Environment]) -> None:
        for error in self.install({manifest.test: self.stage(manifest, environments)}).values():
            raise error

    def stage_copy(self, source: Path | str, path: str) -> None:
        shutil.copyfile(source, self.staging.location(path))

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
        """Tell whether the folder has this manifest, in any layout and with any line ends."""
        with suppress(DamagedGoldenError):
            return self.folder.manifest_at(names.manifest_path(manifest.test)) == manifest
        return False

    def _move_in(self, paths: list[str]) -> dict[str, Exception]:
        """Move staged files into place durably, and return the errors by path."""
        errors: dict[str, Exception] = {}
        folders: dict[str, Path] = {}
        try:
            flush_files([self.staging.location(path) for path in paths])
        except OSError as error:
            return dict.fromkeys(paths, error)
        for path in paths:
            try:
                parent = path.rpartition("/")[0]
                if parent not in folders:
                    folder = self._inside(path).parent
                    folder.mkdir(parents=True, exist_ok=True)
                    folders[parent] = folder
                os.replace(self.staging.location(path), self.folder.files.location(path))
            except (GoldenError, OSError) as error:
                errors[path] = error
        try:
            flush_folders(folders.values())
        except OSError as error:
            return dict.fromkeys(paths, error)
        return errors

    def _inside(self, path: str) -> Path:
        target = self.root / path
        if not target.parent.resolve().is_relative_to(self.root.resolve()):
            raise GoldenError(f"{target.parent} is a link that leads out of the goldens folder")
        return target


@contextmanager
def locked_writers(roots: Iterable[Path]) -> Iterator[dict[Path, Writer]]:
    """Lock several folders in one order, so that none waits for ever, and sweep them."""
    with ExitStack() as stack:
        writers = {root: stack.enter_context(closing(Writer(root))) for root in sorted(set(roots))}
        for writer in writers.values():
            stack.enter_context(writer.locked())
        stack.enter_context(interrupts_deferred())
        for writer in writers.values():
            stack.callback(writer.sweep)
        yield writers


def flush_files(files: Sequence[str]) -> None:
    """Make files durable, which must lie on one file system."""
    if sys.platform == "linux" and len(files) >= _MANY_FILES:
        with Path(files[0]).open("rb") as file:
            if ctypes.CDLL(None).syncfs(file.fileno()) == 0:
                return
    for each in files:
        _flush(each, os.O_RDWR)


def flush_folders(folders: Iterable[Path]) -> None:
    if sys.platform != "win32":  # which can't open a folder
        for folder in folders:
            _flush(folder, os.O_RDONLY)


def _flush(path: Path | str, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":
            import fcntl

            # On macOS, fsync leaves the data in the drive's cache. Some file systems lack this.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Let a Ctrl-C during the block take effect after it."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or usual is None:
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if received:
            signal.raise_signal(signal.SIGINT)
