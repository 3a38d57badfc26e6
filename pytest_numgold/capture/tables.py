"""A small table of pandas is kept as a pickle, and is read only if its test differs.

Tests see thousands of them, and to read one takes five times as long as to pickle it.
"""

import io
import pickle
import sys
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any

from pytest_numgold.values.attributes import class_of

# A larger one would fill the disk, and takes no longer to read than to pickle.
_MOST_ELEMENTS = 1000
_MOST_COLUMNS = 200  # each has up to five parts
_MOST_BYTES = 1 << 16  # a slice of a large table may keep all of that one's labels
# A pickle lacks any other attribute, such as one that a user has set.
_OWN_ATTRIBUTES = {"_mgr", "_attrs", "_flags", "_name", "_is_copy", "_item_cache", "_cacher"}
_PACKAGES = {"pandas", "numpy", "pyarrow", "pytz", "dateutil", "builtins", "datetime", "zoneinfo"}


def pickled_table(value: Any) -> bytes | None:
    """Return a pickle that holds all of a frame or a series, or None for any other value."""
    pandas = sys.modules.get("pandas")
    if type(value) not in (getattr(pandas, "Series", None), getattr(pandas, "DataFrame", None)):
        return None
    if value.attrs or not _OWN_ATTRIBUTES.issuperset(vars(value)):
        return None
    has_objects = any(block.dtype == object for block in value._mgr.blocks)
    if has_objects or max(value.size, len(value)) > _MOST_ELEMENTS:
        return None
    # The reading of a wide table may be cut short, and that of other labels may pass over some.
    # A review must say so, which it can only for what it reads at once.
    if sum(value.shape[1:]) > _MOST_COLUMNS or not all(map(_has_plain_labels, value.axes)):
        return None
    stream = io.BytesIO()
    with suppress(Exception):
        _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
        if stream.tell() <= _MOST_BYTES:
            return stream.getvalue()
    return None


def _has_plain_labels(axis: Any) -> bool:
    levels = getattr(axis, "levels", [getattr(axis, "categories", axis)])
    return all(x.dtype != object or x.inferred_type in ("string", "date") for x in levels)


class _Pickler(pickle.Pickler):
    """This refuses a label that the project defines, which another process may fail to load."""

    def reducer_override(self, value: object) -> Any:
        is_pickled_by_name = issubclass(type(value), type | FunctionType)
        if not _is_known(value if is_pickled_by_name else class_of(value)):
            raise pickle.PicklingError
        return NotImplemented


@lru_cache(maxsize=1024)
def _is_known(definition: Any) -> bool:
    """Tell the class of a table's part, and a function that restores one."""
    package = str(definition.__module__).partition(".")[0]
    return package in _PACKAGES or definition.__name__ == "cython_function_or_method"
