"""Makes temporary folders that don't pile up, even when their process is killed."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

LOCK = ".numgold-lock"
_PREFIX = "numgold-run-"
# What a rerun writes to a temporary folder with this prefix is for its parent, and isn't undone.
EXCHANGE_PREFIX = "numgold-exchange-"
# A younger folder may not have been locked yet.
_LEAST_AGE_SECONDS = 10


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Provide a locked temporary folder, having removed those that killed runs left behind."""
    for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > _LEAST_AGE_SECONDS:
                remove_if_abandoned(other)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, LOCK), thread_local=False),
    ):
        yield Path(name).resolve()


def remove_if_abandoned(folder: Path) -> None:
    """Remove a scratch folder unless it is locked. A lock is freed when its process dies."""
    if folder.is_symlink():
        return
    with suppress(Timeout, OSError):
        with FileLock(folder / LOCK, timeout=0):
            pass
        shutil.rmtree(folder)
