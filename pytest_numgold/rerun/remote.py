"""A worker or a child reaches its parent's goldens in this way, also from another machine."""

import io
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from pytest_numgold.check.context import Context, Role
from pytest_numgold.store.files import Chunks, Files, Staging
from pytest_numgold.store.owners import Owner

_MESSAGE_BYTES = 1 << 20

Ask = Callable[[tuple[Any, ...]], tuple[Any, Any]]


class Folders(NamedTuple):
    """A worker takes these from its parent's context. xdist carries only builtin types."""

    root: str
    goldens: str
    staging: str | None
    owner: tuple[str, str, int | None]
    has_goldens: bool
    is_remote: bool  # the goldens and the staging folder are on another machine


def folders_of(context: Context) -> Folders:
    return Folders(
        root=str(context.root),
        goldens=str(context.files.root),
        staging=str(context.staging.root) if context.staging else None,
        owner=(str(context.owner.root), str(context.owner.golden_dir), context.owner.rank),
        has_goldens=context.has_goldens,
        is_remote=context.files.is_remote,
    )


def context_in(folders: Folders, local: Context, role: Role, ask: Ask) -> Context:
    """Return a worker's or a child's context, given the `local` one that it would have alone."""
    lock, (root, golden_dir, rank) = threading.Lock(), folders.owner

    def files(area: str, path: str, kind: type[Files]) -> Any:
        return _RemoteFiles(Path(path), area, ask, lock) if folders.is_remote else kind(Path(path))

    return replace(
        local,
        role=role,
        root=Path(folders.root),
        owner=Owner(Path(root), Path(golden_dir), rank),
        files=files("goldens", folders.goldens, Files),
        staging=files("staging", folders.staging, Staging) if folders.staging else None,
        has_goldens=folders.has_goldens,
    )


def answer(context: Context, area: str, verb: str, path: str, *rest: Any) -> tuple[Any, Any]:
    """Carry out a request for files, and return an error's text or None, and the result."""
    files = context.staging if area == "staging" and context.staging else context.files
    try:
        for each in (path, *rest) if verb == "rename" else (path,):
            if (
                PurePosixPath(each).is_absolute()
                or ".." in each.split("/")
                or {"\\", ":"} & {*each}
            ):
                raise PermissionError(f"{each} is outside the goldens folder")
        if verb == "size":
            return None, files.size(path)
        if verb == "read":
            with files.open(path) as file:
                file.seek(rest[0])
                return None, file.read(rest[1])
        if not isinstance(files, Staging):
            raise PermissionError("a worker may only write to the staging folder")
        if verb == "append":
            files.append(path, rest)
        else:
            files.rename(path, *rest)
    except OSError as error:
        return str(error), None
    return None, None


class _RemoteFiles(Staging):
    """These files lie on the parent's machine, and each access asks for them."""

    is_remote = True

    def __init__(self, root: Path, area: str, ask: Ask, lock: threading.Lock) -> None:
        super().__init__(root)
        self._area, self._ask, self._lock = area, ask, lock

    def ask(self, *request: object) -> Any:
        with self._lock:
            error, result = self._ask((self._area, *request))
        if error:
            raise OSError(f"on the controller: {error}")
        return result

    def size(self, path: str) -> int | None:
        size: int | None = self.ask("size", path)
        return size

    def read(self, path: str, most: int) -> bytes | None:
        if (size := self.size(path)) is None:
            return None
        with self.open(path) as file:
            return file.read(min(size, most))

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_RemoteFile(self, path), _MESSAGE_BYTES)

    def append(self, path: str, chunks: Chunks) -> None:
        pending = bytearray()
        for chunk in chunks:
            pending += chunk
            if len(pending) >= _MESSAGE_BYTES:
                self.ask("append", path, bytes(pending))
                pending.clear()
        self.ask("append", path, bytes(pending))

    def rename(self, path: str, new_path: str) -> None:
        self.ask("rename", path, new_path)


class _RemoteFile(io.RawIOBase):
    """This is one such file, opened for reading."""

    def __init__(self, files: _RemoteFiles, path: str) -> None:
        self._files, self._path, self._position = files, path, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._files.ask("read", self._path, self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
