"""Plan a cheap copy of a project, and keep a folder as such a plan says.

A copy has real folders and real files as far as a budget goes, and links for the rest. What the
user's run has written is always real, since the same tests will write it again.
"""

import itertools
import math
import os
import shutil
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from os.path import basename, dirname, join
from typing import NamedTuple

from pytest_numgold.versions.project import holds_no_project_files
from pytest_numgold.versions.site.sitecustomize import is_inside

_MOST_SURVEYED = 50_000  # looking at this many files takes about half a second
# Python trusts bytecode whose source has the same size and second, so no two texts share one.
_unused_seconds = itertools.count(int(time.time()) - 10**6, -2)


class Kind(Enum):
    """This is how a copy gets one of its entries."""

    FOLDER = auto()
    FILE = auto()
    EDIT = auto()  # a file in place of another version's
    TEXT = auto()
    LINK = auto()


class Entry(NamedTuple):
    """This is one folder, file or link of a copy."""

    kind: Kind
    source: str = ""  # the file to copy, the text, or the link's target


FOLDER = Entry(Kind.FOLDER)
# The entries of a copy, by their paths in it. The folders above an entry needn't be listed.
Plan = dict[str, Entry]


class Budget(NamedTuple):
    """A copy takes this much, besides what it needs."""

    entries: int
    size: int


@dataclass(slots=True)
class _Node:
    """This is a file or folder that a survey has seen."""

    path: str
    source: str
    is_needed: bool = False  # it must be real, or holds something that must
    is_folder: bool = False
    size: int = 0
    target: str | None = None  # of a link that stays one
    children: list["_Node"] = field(default_factory=list)
    count: float = 1  # of all its entries; infinite where they weren't surveyed


class Survey:
    """This looks at a part of the working tree and behind its links, and plans a copy of it."""

    def __init__(
        self,
        top: str,
        written_since: float,
        *,
        needed: Collection[str] = (),
        linked: Collection[str] = (),
        leaves_out: Callable[[str, str, bool], bool] = lambda path, source, is_written: False,
    ) -> None:
        """The `needed` paths from the top become real, and the `linked` folders become links."""
        self._top = top
        self._written_since = written_since
        self._needed = {folder for path in needed for folder in (path, *folders_above(path))}
        self._linked = linked
        self._leaves_out = leaves_out

    def plan(self, sources: dict[str, str], budget: Budget) -> Plan:
        """Plan a copy that has each of these sources at its path."""
        roots = [node for x in sources.items() if (node := self._node(*x))]
        self._walk(roots)
        real: list[_Node] = []
        optional: list[_Node] = []
        waiting = list(roots)
        while waiting:
            node = waiting.pop()
            (real if node.is_needed else optional).append(node)
            if node.is_needed:
                waiting += node.children
        # A folder is taken whole or not at all, since a glob wouldn't enter a link inside it.
        plan: Plan = {}
        entries = budget.entries
        affordable: list[_Node] = []
        for node in sorted(optional, key=lambda node: (node.count, node.path)):
            if node.count <= entries or not node.is_folder:
                affordable += _with_contents(node)
                entries -= int(node.count)
            else:
                plan[node.path] = Entry(Kind.LINK, node.source)
        room = budget.size
        # Code comes first, since it finds its data by its own real path.
        for node in sorted(affordable, key=lambda x: (not x.path.endswith(".py"), x.size)):
            room -= node.size
            if room >= 0 or node.is_folder or node.target:
                real.append(node)
            else:
                plan[node.path] = Entry(Kind.LINK, node.source)
        return plan | {node.path: _real_entry(node) for node in real}

    def _walk(self, roots: list[_Node]) -> None:
        """Survey the folders nearest to the roots, and all that are needed."""
        seen = list(roots)
        waiting = deque(node for node in roots if node.is_folder)
        while waiting:
            folder = waiting.popleft()
            names = _names_in(folder.source, None if folder.is_needed else len(seen))
            if names is None:
                folder.count = math.inf
                folder.is_needed = False
                continue
            for name in names:
                if node := self._node(join(folder.path, name), join(folder.source, name)):
                    folder.children.append(node)
            seen += folder.children
            waiting += (node for node in folder.children if node.is_folder)
        for node in reversed(seen):
            node.count += sum(child.count for child in node.children)
            node.is_needed |= any(child.is_needed for child in node.children)

    def _node(self, path: str, source: str) -> _Node | None:
        try:
            status = os.lstat(source)
        except OSError:
            return None
        if stat.S_ISLNK(status.st_mode):
            return self._behind_link(path, source)
        is_written = status.st_mtime >= self._written_since
        if self._leaves_out(path, source, is_written):
            return None
        is_needed = is_written or path in self._needed
        if stat.S_ISREG(status.st_mode):
            return _Node(path, source, is_needed, size=status.st_size)
        if stat.S_ISDIR(status.st_mode) and not self._is_linked(path, source):
            return _Node(path, source, is_needed, is_folder=True)
        return _Node(path, source, target=source)

    def _behind_link(self, path: str, source: str) -> _Node | None:
        real = os.path.realpath(source)
        if is_inside(real, self._top):
            target = os.path.relpath(real, dirname(join(self._top, path)))
            return _Node(path, source, target=target)
        above = (os.path.realpath(join(self._top, x)) for x in ("", *folders_above(path)))
        is_loop = os.path.islink(real) or any(is_inside(folder, real) for folder in above)
        if is_loop or not os.path.exists(real):
            return _Node(path, source, target=real)
        return self._node(path, real)

    def _is_linked(self, path: str, source: str) -> bool:
        """Tell whether a folder holds libraries, a tool's cache or git's objects."""
        if source in self._linked or basename(dirname(path)) == ".git":
            return True
        if path in self._needed or basename(path) in ("", ".pytest_cache"):
            return False
        return holds_no_project_files(source)


def _names_in(folder: str, surveyed: int | None) -> list[str] | None:
    """List a folder, unless that would bring a survey of this many entries past its limit."""
    room = None if surveyed is None else max(_MOST_SURVEYED - surveyed, 0)
    with suppress(OSError), os.scandir(folder) as entries:
        names = [x.name for x in itertools.islice(entries, None if room is None else room + 1)]
        if room is None or len(names) <= room:
            return names
    return None


def _with_contents(node: _Node) -> Iterator[_Node]:
    yield node
    for child in node.children:
        yield from _with_contents(child)


def _real_entry(node: _Node) -> Entry:
    if node.target:
        return Entry(Kind.LINK, node.target)
    return FOLDER if node.is_folder else Entry(Kind.FILE, node.source)


def folders_above(path: str) -> Iterator[str]:
    """Yield the folders on a relative path, from the innermost."""
    while path := dirname(path):
        yield path


class Copy:
    """This folder serves one child after another, so only what differs is copied again."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._entries: Plan = {}
        self._stamps: dict[str, tuple[int, ...]] = {}

    def make(self, plan: Plan) -> None:
        plan = plan | {folder: FOLDER for path in plan for folder in folders_above(path)}
        self._remove(x for x, entry in self._entries.items() if plan.get(x) != entry)
        for path in sorted(plan.keys() - self._entries.keys()):
            place = join(self.folder, path)
            with suppress(FileNotFoundError):  # it was deleted after the survey
                _place(plan[path], place)
                self._entries[path] = plan[path]
                self._stamps[path] = _stamp(os.lstat(place))

    def clean(self) -> list[str]:
        """Remove what a child has changed or added, and return the files among that."""
        changed: list[str] = []
        intact: Plan = {}
        waiting = [""]
        while waiting:
            folder = waiting.pop()
            with os.scandir(join(self.folder, folder)) as entries:
                found = [(join(folder, x.name), x.stat(follow_symlinks=False)) for x in entries]
            for path, status in found:
                if path in self._entries and self._stamps[path] == _stamp(status):
                    intact[path] = self._entries[path]
                    if intact[path] == FOLDER:
                        waiting.append(path)
                elif stat.S_ISDIR(status.st_mode):
                    waiting.append(path)
                    if basename(path) != "__pycache__" or path in self._entries:
                        changed.append(path + os.sep)
                elif path in self._entries or not _is_bytecode(path):
                    changed.append(path)
        self._entries = intact
        self._remove(path.rstrip(os.sep) for path in changed)
        return [path for path in changed if not path.endswith(os.sep)]

    def _remove(self, paths: Iterable[str]) -> None:
        removed = set(paths)
        for path in sorted(removed, reverse=True):
            _delete(join(self.folder, path))
        if removed:
            self._entries = {
                path: entry
                for path, entry in self._entries.items()
                if path not in removed and removed.isdisjoint(folders_above(path))
            }


def _is_bytecode(path: str) -> bool:
    return path.endswith(".pyc") and basename(dirname(path)) == "__pycache__"


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _place(entry: Entry, place: str) -> None:
    if entry.kind is Kind.FOLDER:
        os.makedirs(place, exist_ok=True)
        return
    if _is_bytecode(place):  # a child may have left its own
        _delete(place)
    if entry.kind is Kind.LINK:
        _link(entry.source, place)
    elif entry.kind is Kind.TEXT:
        with open(place, "w", encoding="utf-8") as file:
            file.write(entry.source)
        if entry.source.startswith("#!"):
            os.chmod(place, 0o755)
    else:
        try:
            shutil.copy2(entry.source, place)
        except PermissionError:  # a test can't read it either
            _delete(place)
            _link(entry.source, place)
    if entry.kind in (Kind.TEXT, Kind.EDIT) and place.endswith(".py"):
        seconds = next(_unused_seconds)
        os.utime(place, (seconds, seconds))


def _link(target: str, place: str) -> None:
    source = join(dirname(place), target)
    try:
        os.symlink(target, place, target_is_directory=os.path.isdir(source))
    except OSError:
        if sys.platform != "win32":
            raise
        # There a link takes a privilege, but a junction doesn't.
        import _winapi

        with suppress(OSError):
            if os.path.isdir(source):
                _winapi.CreateJunction(os.path.abspath(source), place)
            else:
                shutil.copy2(source, place)


def _delete(place: str) -> None:
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(place).st_mode) and not _is_junction(place):
            shutil.rmtree(place)
        else:
            os.unlink(place)


def _is_junction(place: str) -> bool:
    return bool(getattr(os.lstat(place), "st_reparse_tag", 0))
