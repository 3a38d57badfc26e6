"""Save each file before a rerun changes it, and put it back once the rerun has ended.

An audit hook hears of a write before it happens, but can't lead it elsewhere. So the hook saves the
file in a journal, which is a folder with one entry for each path. Children that change the same
path hold its entry together, and the entry is restored when the last of them has ended.

The watchdog and `sitecustomize` load this file, so it imports only the standard library.
"""

import os
import stat
from _thread import get_ident
from contextlib import suppress

# These are bound now, before a test can mock them.
from io import FileIO
from json import dumps, loads
from os import getpid, link, listdir, lstat, makedirs, readlink, rename
from os.path import dirname, isdir, join, lexists
from time import sleep, time
from typing import NamedTuple

_STATE, _SAVED, _HOLDERS = "state.json", "saved", "holders"  # the parts of an entry
_DRAFT = "draft-"
_BLOCK_BYTES = 1 << 20
# An entry can't be claimed while it is restored, which takes a minute for some gigabytes.
_PAUSE_SECONDS, _MOST_PAUSES = 0.02, 3000
_CLOCK_SLACK_SECONDS = 0.1  # a file's time comes from a coarser clock than ours


class _State(NamedTuple):
    """This is what a path was when it was claimed. A mode of 0 says that it didn't exist."""

    path: str
    mode: int = 0
    size: int = 0
    modified: int = 0
    changed: int = 0
    inode: int = 0
    target: str = ""  # of a link


def _state_of(path: str) -> _State:
    try:
        status = lstat(path)
    except OSError:
        return _State(path)
    if stat.S_ISDIR(status.st_mode):  # its times change with any file in it
        return _State(path, status.st_mode)
    target = readlink(path) if stat.S_ISLNK(status.st_mode) else ""
    times = status.st_mtime_ns, status.st_ctime_ns
    return _State(path, status.st_mode, status.st_size, *times, status.st_ino, target)


class Journal:
    """A child claims each path here before it changes it."""

    def __init__(self, folder: str, holder: str, copies: str) -> None:
        """`copies` keeps what was saved, so that the next child needn't copy a file again."""
        from hashlib import blake2b

        self._hash = blake2b
        self._folder = folder
        self._holder = holder
        self._copies = copies
        self._claimed: set[str] = set()

    def claim(self, path: str) -> None:
        """Save a path's state. If that raises OSError, the path must stay as it is."""
        if path in self._claimed:
            return
        state = _state_of(path)
        if stat.S_IFMT(state.mode) not in (0, stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return
        self.share(dirname(path))
        for _ in range(_MOST_PAUSES):
            if self._hold(self._entry(path)) or self._add(_state_of(path)):
                self._claimed.add(path)
                return
            sleep(_PAUSE_SECONDS)
        raise OSError(f"can't save {path}, so this rerun may not change it")

    def share(self, folder: str) -> None:
        """Keep the folders that another child has made on this path until this one ends too."""
        while folder != dirname(folder):
            self._hold(self._entry(folder))
            folder = dirname(folder)

    def _entry(self, path: str) -> str:
        return join(self._folder, self._digest(path))

    def _digest(self, facts: object) -> str:
        return self._hash(ascii(facts).encode(), digest_size=12).hexdigest()

    def _hold(self, entry: str) -> bool:
        try:
            FileIO(join(entry, _HOLDERS, self._holder), "a").close()
        except FileNotFoundError:
            return False
        return True

    def _add(self, state: _State) -> bool:
        """Add an entry in one step, and tell whether this child was the first to."""
        unique = f"{self._holder}-{getpid()}-{get_ident()}"
        draft = join(self._folder, _DRAFT + unique)
        makedirs(self._folder, 0o700, exist_ok=True)
        makedirs(join(draft, _HOLDERS), exist_ok=True)
        try:
            if stat.S_ISREG(state.mode):
                link(self._copy_of(state, unique), join(draft, _SAVED))
            with FileIO(join(draft, _STATE), "w") as file:
                file.write(dumps([time(), state]).encode())
            self._hold(draft)
            with suppress(OSError):
                rename(draft, self._entry(state.path))
            return not lexists(draft)
        finally:
            _remove(draft)

    def _copy_of(self, state: _State, unique: str) -> str:
        copy = join(self._copies, self._digest((state.path, state.size, state.modified)))
        if not lexists(copy):
            makedirs(self._copies, exist_ok=True)
            _copy(state.path, join(self._copies, unique))
            os.replace(join(self._copies, unique), copy)
        return copy


def undo(folder: str, holders: str) -> bool:
    """Release what the children whose names start with `holders` have claimed.

    Return whether a child that still runs has changed one of the same files.
    """
    is_contested = False
    released = []
    for name in _names_in(folder):
        entry = join(folder, name)
        if name.startswith(_DRAFT):
            if name.startswith(_DRAFT + holders):
                _remove(entry)
            continue
        present = _names_in(join(entry, _HOLDERS))
        own = [holder for holder in present if holder.startswith(holders)]
        if present and not own:
            continue
        with suppress(FileNotFoundError):  # another process has restored it
            with FileIO(join(entry, _STATE)) as file:
                claimed_at, facts = loads(file.readall())
            state = _State(*facts)
            # This is read while it holds the entry, since the other child may end at any moment.
            has_changed = _state_of(state.path) != state and not isdir(state.path)
            is_last = _release(entry, own)
            is_contested |= has_changed and not (is_last and len(own) == len(present))
            if is_last:
                released.append((state, claimed_at, entry))
    # A folder comes before its files.
    for state, claimed_at, entry in sorted(released):
        with suppress(OSError):  # then the entry stays, with the only copy of the file
            _restore(state, claimed_at, join(entry, _SAVED))
            _remove(entry)
    for state, _, _ in sorted(released, reverse=True):
        if not state.mode:
            with suppress(OSError):
                os.rmdir(state.path)
    return is_contested


def close(folder: str, holders: str) -> None:
    """Undo what is left, and remove the journal unless another process still uses it."""
    undo(folder, holders)
    with suppress(OSError):
        os.rmdir(folder)


def _release(entry: str, holders: list[str]) -> bool:
    """Tell whether these were the last. No child can hold the entry after that."""
    for holder in holders:
        os.unlink(join(entry, _HOLDERS, holder))
    with suppress(OSError):
        os.rmdir(join(entry, _HOLDERS))
    return not lexists(join(entry, _HOLDERS))


def _restore(state: _State, claimed_at: float, saved: str) -> None:
    path = state.path
    now = _state_of(path)
    if now == state:
        return
    if stat.S_ISDIR(now.mode) and not state.mode:
        # Other programs may have written there, but they may also have moved older files there.
        _remove(path, newer_than=claimed_at - _CLOCK_SLACK_SECONDS)
        return
    is_same_kind = stat.S_IFMT(now.mode) == stat.S_IFMT(state.mode)
    if not is_same_kind or now.inode != state.inode or state.target:
        _remove(path)
    if not state.mode:
        return
    makedirs(path if stat.S_ISDIR(state.mode) else dirname(path), exist_ok=True)
    if state.target:
        os.symlink(state.target, path)
        return
    if stat.S_ISREG(state.mode):
        with suppress(OSError):
            os.chmod(path, stat.S_IMODE(state.mode) | stat.S_IWUSR)
        _copy(saved, path)
        with suppress(PermissionError):  # only a file's owner may set its time and mode
            os.utime(path, ns=(state.modified, state.modified))
    with suppress(PermissionError):
        os.chmod(path, stat.S_IMODE(state.mode))


def _copy(source: str, target: str) -> None:
    with FileIO(source) as reading, FileIO(target, "w") as writing:
        while block := reading.read(_BLOCK_BYTES):
            while block:
                block = block[writing.write(block) :]


def _remove(path: str, newer_than: float = float("-inf")) -> None:
    with suppress(OSError):
        status = lstat(path)
        if stat.S_ISDIR(status.st_mode):
            for name in listdir(path):
                _remove(join(path, name), newer_than)
            os.rmdir(path)
        elif status.st_mtime > newer_than:
            os.unlink(path)


def _names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return listdir(folder)
    return []
