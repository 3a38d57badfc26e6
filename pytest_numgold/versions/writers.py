"""Some libraries write files from compiled code, which raises no audit event.

In a sandbox, these wrappers raise it for them, so that the file is saved and put back as any other.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple


class _Writer(NamedTuple):
    """This is a function that opens a file, and the place and the name of that argument."""

    module: str
    function: str
    place: int
    name: str
    has_mode: bool = False  # as its next argument, which is "r" by default


_WRITERS = (
    _Writer("cv2", "imwrite", 0, "filename"),
    _Writer("h5py", "File.__init__", 0, "name", has_mode=True),
    _Writer("netCDF4", "Dataset", 0, "filename", has_mode=True),
    *(_Writer("polars", f"DataFrame.write_{x}", 0, "file") for x in ("csv", "ipc", "parquet")),
    _Writer("pyarrow.parquet", "ParquetWriter.__init__", 0, "where"),
    *(_Writer(f"safetensors.{x}", "save_file", 1, "filename") for x in ("numpy", "torch")),
    _Writer("tables", "open_file", 0, "filename", has_mode=True),
    _Writer("torch", "save", 1, "f"),
)


def announce_writes() -> None:
    """Wrap each writer for the rest of this process, as soon as its library has loaded."""
    import wrapt

    for writer in _WRITERS:
        wrapt.register_post_import_hook(partial(_wrap, writer), writer.module)


def _wrap(writer: _Writer, module: object) -> None:
    import wrapt

    def announcing(function: Callable[..., Any], owner: object, args: Any, options: Any) -> Any:
        given = args[writer.place :]
        path = given[0] if given else options.get(writer.name)
        mode = (given[1] if given[1:] else options.get("mode", "r")) if writer.has_mode else "w"
        if isinstance(path, str | os.PathLike) and mode != "r":
            sys.audit("open", os.fspath(path), "r+", os.O_RDWR | os.O_CREAT)
        return function(*args, **options)

    if hasattr(module, writer.function.partition(".")[0]):  # a project may have such a module too
        wrapt.wrap_function_wrapper(module, writer.function, announcing)
