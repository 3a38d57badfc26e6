"""What workers and children are told, and how a remote one reaches the goldens folder."""

import io
import pickle
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import pytest

from pytest_numgold.golden.context import Context, Role
from pytest_numgold.golden.strays import ThreadWatcher
from pytest_numgold.plugin.census import Census
from pytest_numgold.plugin.outcome import ATTRIBUTE
from pytest_numgold.store.files import Chunks, Files, Staging
from pytest_numgold.store.owners import Owner

_MESSAGE_BYTES = 1 << 20


Ask = Callable[[tuple[Any, ...]], tuple[Any, Any]]


class Brief(NamedTuple):
    """What a worker or a child takes from the context of its parent."""

    root: Path
    goldens: Path
    staging: Path | None
    owner: Owner
    has_goldens: bool
    is_remote: bool  # those paths are on another machine


def brief_of(context: Context) -> Brief:
    return Brief(
        context.root,
        context.files.root,
        context.staging.root if context.staging else None,
        context.owner,
        context.has_goldens,
        context.files.is_remote,
    )


def briefed(local: Context, role: Role, brief: Brief, ask: Ask) -> Context:
    """`local` is what this process would use on its own."""
    lock = threading.Lock()

    def files(area: str, path: Path, kind: type[Files]) -> Any:
        return _RemoteFiles(path, area, ask, lock) if brief.is_remote else kind(path)

    return replace(
        local,
        role=role,
        root=brief.root,
        owner=brief.owner,
        files=files("goldens", brief.goldens, Files),
        staging=files("staging", brief.staging, Staging) if brief.staging else None,
        has_goldens=brief.has_goldens,
    )


def brief_worker(node: Any, context: Context, base: Any) -> None:
    """xdist carries only builtin types."""
    spec, channel = node.gateway.spec, None
    if not spec.popen or spec.chdir or spec.via:
        if base:
            raise pytest.UsageError("--golden-against with a revision needs local workers")
        channel = node.gateway.newchannel()
        channel.setcallback(lambda request: channel.send(answer(context, *request)))
    node.workerinput[ATTRIBUTE] = {
        "root": str(context.root),
        "goldens": str(context.files.root),
        "staging": context.staging and str(context.staging.root),
        "has_goldens": context.has_goldens,
        "rank": context.owner.rank,
        "channel": channel,
        "base": base and pickle.dumps(base),
    }


def answer(context: Context, area: str, verb: str, path: str, *rest: Any) -> tuple[Any, Any]:
    """An error's text or None, and the result."""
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


def worker_context(config: Any, local: Context) -> Context:
    given = config.workerinput[ATTRIBUTE]
    root, goldens, channel = Path(given["root"]), Path(given["goldens"]), given["channel"]
    owner = Owner(root, goldens, given["rank"])
    if channel is not None:
        # xdist copies a project into a subfolder, and without an ini file pytest can't tell.
        copied = config.invocation_params.dir / root.name
        root = local.root if config.inipath else copied if copied.is_dir() else config.rootpath

    def ask(request: tuple[Any, ...]) -> Any:
        channel.send(request)
        return channel.receive()

    staging = Path(given["staging"]) if given["staging"] else None
    flags = given["has_goldens"], channel is not None
    return briefed(local, Role.WORKER, Brief(root, goldens, staging, owner, *flags), ask)


def worker_base(config: Any) -> Any:
    base = config.workerinput[ATTRIBUTE]["base"]
    return base and pickle.loads(base)


class Worker:
    def __init__(self, config: Any, census: Census, strays: ThreadWatcher) -> None:
        self.config, self.census, self.strays = config, census, strays
        self.interrupted = False

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self.config.workeroutput[ATTRIBUTE] = {
            "collected": list(self.census.main.keys),
            "files": list(self.census.main.files),
            "interrupted": self.interrupted,
            "late": [tuple(origin) for origin in self.strays.take_late(at_end=True)],
        }


class _RemoteFiles(Staging):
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
