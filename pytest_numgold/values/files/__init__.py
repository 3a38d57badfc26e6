"""This package reads a file or a folder as a nest for the walk.

A reader accounts for all of its file. Each part is in the nest, or the file is refused. It leaves
out only how the parts are laid out or compressed, and the stamps of the time and the writer that
the container adds by itself.
"""

import gzip
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pytest_numgold.values.converters.containers import MOST_BYTES
from pytest_numgold.values.files import arrays, folders, hierarchies, images, records
from pytest_numgold.values.text import Text

__tracebackhide__ = True

# Reading a text takes three to four times its size in memory.
MOST_TEXT_BYTES = 512 << 20
# This step ends the path of a file's plain bytes. It has no quotes, so no user's key gives it.
UNDECODED = "[bytes]"

# Logs ring bells, back up, colour their lines and end with Ctrl-Z, but hold none of these codes.
_CONTROL_CODE = re.compile(rb"[\x01-\x06\x0e-\x19\x1c-\x1f]")
_SNIFFED_BYTES = 8192  # about what git looks at
_GZIP_STEP = 32 << 20  # bytes
# astropy and netCDF4 only warn when they pass over a part of a file.
_DAMAGE = (
    "File may have been truncated|Error validating header"
    "|Unexpected extra padding|.*unsupported .*skipping"
)

# A reader gives a nest, or NotImplemented if the file isn't of its format. What it opens, it leaves
# to the stack to close.
Reader = Callable[[Path, ExitStack], Any]

_SUFFIXES: dict[str, Reader] = {
    ".npy .npz": arrays.read_numpy,
    ".safetensors": arrays.read_safetensors,
    ".mat": arrays.read_matlab,
    ".json": records.read_json,
    ".parquet": records.read_parquet,
    ".nc .nc4": hierarchies.read_netcdf,
    ".h5 .hdf5": hierarchies.read_hdf5,
    ".fits .fit .fts": hierarchies.read_fits,
    ".tif .tiff": images.read_tiff,
    ".png .jpg .jpeg .gif .bmp .webp": images.read_image,
}
_READERS = {suffix: read for suffixes, read in _SUFFIXES.items() for suffix in suffixes.split()}


class Undecoded(NamedTuple):
    """Holds the bytes of a file that is neither text nor of a known format."""

    content: bytes


class FileError(ValueError):
    """Names a file that can't be read whole, and the cause."""


@contextmanager
def opened(path: Path, is_ignored: folders.IsIgnored) -> Iterator[Any]:
    """Yield the contents. The block may read more of them, so an error there is the file's too."""
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("error", _DAMAGE)
            yield folders.read_folder(path, is_ignored) if path.is_dir() else _read(path, stack)
    except FileError:
        raise
    except Exception as error:  # noqa: BLE001
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise FileError(f"can't read {path}: {cause}") from None


def _read(path: Path, stack: ExitStack) -> Any:
    if path.stat().st_size > MOST_BYTES or not path.is_file():
        raise ValueError(f"it isn't a plain file of up to {MOST_BYTES >> 30} GiB")
    if path.suffix.lower() == ".gz":
        path = _unpacked(path, stack)
    read = _READERS.get(path.suffix.lower())
    contents = read(path, stack) if read else NotImplemented
    return _text_or_bytes(path) if contents is NotImplemented else contents


def _unpacked(path: Path, stack: ExitStack) -> Path:
    """Return a temporary copy without the compression, since most libraries want a real file."""
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.stem)
    most = MOST_BYTES if copy.suffix.lower() in _READERS else MOST_TEXT_BYTES
    with gzip.open(path) as source, copy.open("wb") as target:
        while chunk := source.read(_GZIP_STEP):
            target.write(chunk)
            if target.tell() > most:
                raise ValueError(f"it unpacks to more than {most >> 20:,} MiB")
    return copy


def _text_or_bytes(path: Path) -> Text | Undecoded:
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise ValueError(f"a text or plain bytes may have up to {MOST_TEXT_BYTES >> 20} MiB")
    content = path.read_bytes()
    if b"\0" in content or _CONTROL_CODE.search(content, 0, _SNIFFED_BYTES):
        return Undecoded(content)
    # A byte that isn't UTF-8, such as Latin-1's degree sign, stays a character of its word.
    return Text(content.decode("utf-8", "surrogateescape"), path.suffix.lower() == ".csv")
