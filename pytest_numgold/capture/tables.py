"""A small table of pandas is kept as a pickle, and is read only if its test differs.

Tests see thousands of them, and to read one takes five times as long as to pickle it.
"""

import io
import pickle
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pytest_numgold.values.attributes import class_of

# A larger one would fill the disk, and takes no longer to read than to pickle.
_MOST_ELEMENTS = 1000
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
    if has_objects or max(value.size, *value.shape) > _MOST_ELEMENTS:
        return None
    stream = io.BytesIO()
    with suppress(Exception):
        _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
        if stream.tell() <= _MOST_BYTES:
            return stream.getvalue()
    return None


class _Pickler(pickle.Pickler):
    """This refuses a label of the project's own class, whose code would run on both ends."""

    def reducer_override(self, value: object) -> Any:
        if not _is_known(class_of(value)):
            raise pickle.PicklingError
        return NotImplemented


@lru_cache(maxsize=1024)
def _is_known(cls: type) -> bool:
    """Tell the class of a table's part, or of the classes and functions that restore one."""
    is_pickled_by_name = issubclass(cls, type) or cls.__name__ == "cython_function_or_method"
    return is_pickled_by_name or str(cls.__module__).partition(".")[0] in _PACKAGES
