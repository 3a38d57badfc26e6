"""This converter is for the caches in transformers' outputs. The outputs are mappings."""

from typing import Any

from pytest_numgold.values.converters.converter import Converter, subclass_of
from pytest_numgold.values.libraries import is_tensor

_is_cache = subclass_of("transformers.cache_utils", "Cache")


def _state(cache: Any) -> dict[str, Any]:
    """Return the attributes that hold tensors, since each kind of cache and layer has its own."""
    parts = {name: _tensors(item) for name, item in vars(cache).items()}
    if hasattr(cache, "layers"):
        parts["layers"] = [_state(layer) for layer in cache.layers]
    return {name: part for name, part in parts.items() if part is not None}


def _tensors(item: Any) -> Any:
    """Return the tensors in an item, or None. One of no dimensions is a counter or a setting."""
    if is_tensor(item):
        return item if item.ndim else None
    if _is_cache(type(item)):
        return _state(item)
    if isinstance(item, list | tuple):
        item = dict(enumerate(item))
    if not isinstance(item, dict):
        return None
    parts = {key: _tensors(part) for key, part in item.items()}
    return {key: part for key, part in parts.items() if part is not None} or None


# A cache repeats what the layers have returned already, and grows with every token.
CONVERTERS = (Converter(_is_cache, _state, traced=False),)
