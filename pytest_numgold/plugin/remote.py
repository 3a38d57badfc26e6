"""xdist workers. One that doesn't share the controller's folder uses it through a channel."""

import io
import threading
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import pytest

from pytest_numgold.golden.context import Context, Role
from pytest_numgold.golden.strays import Strays
from pytest_numgold.plugin.census import Census
from pytest_numgold.plugin.outcome import ATTRIBUTE
from pytest_numgold.store.files import Chunks, Files
from pytest_numgold.store.owners import Owner

_MESSAGE_BYTES = 1 << 20


def brief_worker(node: Any, context: Context) -> None:
    spec = node.gateway.spec
    brief = {
        "root": str(context.root),
        "goldens": str(context.files.root),
        "staging": context.staging and str(context.staging.root),
        "has_goldens": context.has_goldens,
        "rank": context.owner.rank,
        "command_finds_goldens": context.command_finds_goldens,
        "channel": None,
    }
    if not spec.popen or spec.chdir or spec.via:
        brief["channel"] = channel = node.gateway.newchannel()
        areas = {"goldens": context.files, "staging": context.staging}
        channel.setcallback(lambda request: channel.send(_answer(areas, *request)))
    node.workerinput[ATTRIBUTE] = brief


def _answer(areas: dict[str, Any], area: str, verb: str, path: str, *rest: Any) -> tuple[Any, Any]:
    """An error's text or None, and the result."""
    files: Files = areas[area]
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
        if area != "staging":
            raise PermissionError("a worker may only write to the staging folder")
        if verb == "append":
            files.append(path, rest)
        else:
            files.rename(path, *rest)
    except OSError as error:
        return str(error), None
    return None, None


def worker_context(config: Any, local: Context) -> Context:
    """`local` is what this process would use on its own."""
    brief = config.workerinput[ATTRIBUTE]
    root, channel, lock = Path(brief["root"]), brief["channel"], threading.Lock()

    def files(area: str) -> Files:
        path = Path(brief[area])
        return Files(path) if channel is None else _RemoteFiles(path, area, channel, lock)

    if channel is not None:
        # xdist copies a project into a subfolder, and without an ini file pytest can't tell.
        copied = config.invocation_params.dir / root.name
        root = local.root if config.inipath else copied if copied.is_dir() else config.rootpath
    return replace(
        local,
        role=Role.WORKER,
        root=root,
        owner=Owner(Path(brief["root"]), Path(brief["goldens"]), brief["rank"]),
        command_finds_goldens=brief["command_finds_goldens"],
        files=files("goldens"),
        staging=brief["staging"] and files("staging"),
        has_goldens=brief["has_goldens"],
    )


class Worker:
    def __init__(self, config: Any, census: Census, strays: Strays) -> None:
        self.config, self.census, self.strays = config, census, strays
        self.interrupted = False

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self.config.workeroutput[ATTRIBUTE] = {
            "collected": list(self.census.keys),
            "files": list(self.census.files),
            "interrupted": self.interrupted,
            "late": [tuple(origin) for origin in self.strays.take_late(at_end=True)],
        }


class _RemoteFiles(Files):
    def __init__(self, root: Path, area: str, channel: Any, lock: threading.Lock) -> None:
        super().__init__(root)
        self._area, self._channel, self._lock = area, channel, lock

    def ask(self, *request: object) -> Any:
        with self._lock:
            self._channel.send((self._area, *request))
            error, result = self._channel.receive()
        if error:
            raise OSError(f"on the controller: {error}")
        return result

    def size(self, path: str) -> int | None:
        size: int | None = self.ask("size", path)
        return size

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
