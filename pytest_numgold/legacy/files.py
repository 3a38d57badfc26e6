"""This is how format 3 read a file or a folder into a nest for the walk."""

import gzip
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from pytest_numgold.legacy.text import Text
from pytest_numgold.values.converters.containers import MOST_BYTES

__tracebackhide__ = True

MOST_FILES = 10_000
MOST_TEXT_BYTES = 512 << 20
_CLUTTER = (".DS_Store", "Thumbs.db")

# It takes the steps into a folder, such as `['logs']['a.txt']`, and the name at their end.
IsIgnored = Callable[[str, str], bool]


class Undecoded(NamedTuple):
    """This marks the bytes of a file that isn't text."""

    content: bytes


class _Format(NamedTuple):
    """A format names the library that reads a kind of file."""

    package: str
    module: str
    read: Callable[[Any, Path], Any]  # from the module; gives a nest, or an open file


def _parquet(parquet: Any, path: Path) -> Any:
    table = parquet.read_table(path)
    metadata = {x.decode(): y for x, y in (table.schema.metadata or {}).items()}
    # Beside its own version, pandas keeps there an index that is a range.
    for index in json.loads(metadata.pop("pandas", "{}")).get("index_columns", ()):
        if type(index) is dict and (index["name"], index["start"], index["step"]) != (None, 0, 1):
            metadata["index"] = index
    return {"table": table, "attrs": metadata} if metadata else table


def _safetensors(safetensors: Any, path: Path) -> Any:
    import_module("ml_dtypes")  # which teaches NumPy the name bfloat16
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {"attrs": file.metadata()} if file.metadata() else {}
        return metadata | {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _netcdf(netcdf: Any, path: Path) -> Any:
    """Open a file unless it is cut short, since the library gives zeros for what it lacks."""
    file = netcdf.Dataset(path)
    sizes = (x.size * x.dtype.itemsize for x in file.variables.values())
    if file.data_model.startswith("NETCDF3") and sum(sizes) >= path.stat().st_size:
        file.close()
        raise ValueError("it is cut short")
    return file


def _image(pillow: Any, path: Path) -> Any:
    image = pillow.open(path)
    if not image.mode.startswith("I") and re.search(";16[BLN]", str(image.tile)):
        image.close()
        raise ValueError("Pillow drops the low byte of its 16-bit colours, so assert its array")
    return image


def _zarr(zarr: Any, path: Path) -> Any:
    if any(x.is_symlink() and _leaves(x, path) for x in path.rglob("*")):
        raise ValueError("a link leads out of it")
    return zarr.open(path, mode="r")


_SUFFIXES = {
    ".npy .npz": _Format("numpy", "numpy", lambda x, path: x.load(path, allow_pickle=False)),
    ".json": _Format("json", "json", lambda _, path: json.loads(path.read_bytes())),
    ".parquet": _Format("pyarrow", "pyarrow.parquet", _parquet),
    ".nc .nc4": _Format("netCDF4", "netCDF4", _netcdf),
    ".h5 .hdf5": _Format("h5py", "h5py", lambda x, path: x.File(path, "r")),
    ".fits .fit .fts": _Format(
        "astropy", "astropy.io.fits", lambda x, path: x.open(path, memmap=False)
    ),
    ".zarr": _Format("zarr", "zarr", _zarr),
    ".safetensors": _Format("safetensors", "safetensors", _safetensors),
    ".png .jpg .jpeg .tif .tiff .gif .bmp .webp": _Format("pillow", "PIL.Image", _image),
}
_FORMATS = {suffix: row for suffixes, row in _SUFFIXES.items() for suffix in suffixes.split()}


class FileError(ValueError):
    """A file can't be read, and the message names it."""


@contextmanager
def opened(path: Path, is_ignored: IsIgnored) -> Iterator[Any]:
    """Open a file or a folder. The block may read more, so an error there is the file's too."""
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("error", "File may have been truncated|Error validating header")
            yield stack.enter_context(_open(path, is_ignored))
    except FileError:
        raise
    except Exception as error:  # noqa: BLE001
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise FileError(f"can't read {path}: {cause}") from None


def _open(path: Path, is_ignored: IsIgnored) -> AbstractContextManager[Any]:
    row = _FORMATS.get(path.suffix.lower())
    members = _Listing(path, is_ignored).of(path, "") if path.is_dir() else None
    if members is not None and path.suffix.lower() != ".zarr":
        return nullcontext(members)
    if members is None and (path.stat().st_size > MOST_BYTES or not path.is_file()):
        raise ValueError(f"it isn't a plain file of up to {MOST_BYTES >> 30} GiB")
    if row is None:
        return nullcontext(_text_or_bytes(path))
    try:
        module = import_module(row.module)
    except ImportError:
        raise ValueError(f"it needs {row.package}, so run `pip install {row.package}`") from None
    contents = row.read(module, path)
    return contents if hasattr(contents, "close") else nullcontext(contents)


def _text_or_bytes(path: Path) -> Text | Undecoded:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        is_large = path.stat().st_size > MOST_TEXT_BYTES
        content = b"" if is_large else b"".join(_chunks(file))
    if is_large or len(content) > MOST_TEXT_BYTES:
        raise ValueError(f"a text or plain bytes may have up to {MOST_TEXT_BYTES >> 20} MiB")
    try:
        return Undecoded(content) if b"\0" in content else Text(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return Undecoded(content)


def _chunks(file: Any) -> Iterator[bytes]:
    """Read up to just past the limit, since a compressed file's size says nothing."""
    size = 0
    while size <= MOST_TEXT_BYTES and (chunk := file.read(32 << 20)):
        size += len(chunk)
        yield chunk


class _Listing:
    """A listing counts all of a folder before any of it is read."""

    def __init__(self, top: Path, is_ignored: IsIgnored) -> None:
        self._top = top
        self._is_ignored = is_ignored
        self._files = self._bytes = 0

    def of(self, folder: Path, steps: str) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for path in (x for x in folder.iterdir() if x.name not in _CLUTTER):
            inner = f"{steps}[{path.name!r}]"
            members[path.name] = path
            if self._is_ignored(inner, path.name):
                continue
            self._count(path)
            if path.is_symlink():
                target = os.path.relpath(path.resolve(), self._top.resolve()).replace(os.sep, "/")
                members[path.name] = "a link " + (
                    "out" if _leaves(path, self._top) else f"to {target}"
                )
            elif path.is_dir():
                inside = self.of(path, inner)
                members[path.name] = path if path.suffix.lower() == ".zarr" else inside
        return members

    def _count(self, path: Path) -> None:
        self._files += 1
        self._bytes += path.lstat().st_size
        if self._files > MOST_FILES or self._bytes > MOST_BYTES:
            raise ValueError(
                f"a folder may hold up to {MOST_FILES:,} files of {MOST_BYTES >> 30} GiB in all. "
                "Assert a part of it, or leave some out with ignore="
            )


def _leaves(link: Path, folder: Path) -> bool:
    return not link.resolve().is_relative_to(folder.resolve())
