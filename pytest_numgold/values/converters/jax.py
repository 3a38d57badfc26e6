"""These converters are for JAX's arrays, random keys and pytrees."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import Converter, Parts, subclass_of
from pytest_numgold.values.leaf import Exact


def _array(array: Any) -> Any:
    jax = sys.modules["jax"]
    if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return np.asarray(array)
    return Exact(Parts(data=jax.random.key_data(array), generator=str(array.dtype)))


def _is_pytree(cls: type) -> bool:
    trees = sys.modules.get("jax.tree_util")
    if trees is None or issubclass(cls, Mapping | Sequence):
        return False
    is_node = getattr(trees, "is_tree_node", None)
    return bool(is_node and is_node(cls))


def _pytree(node: Any) -> dict[Any, Any]:
    trees = sys.modules["jax.tree_util"]
    pairs, structure = trees.tree_flatten_with_path(node, is_leaf=lambda part: part is not node)
    children = {_step(key): child for (key,), child in pairs}
    if dataclasses.is_dataclass(node):
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        dynamic = set(map(id, children.values()))
        return {name: x if id(x) in dynamic else _static(x) for name, x in fields.items()}
    static = structure.node_data()[1]
    return children if static is None else Parts(data=children, static=Exact(_static(static)))


def _step(key: Any) -> Any:
    return next((getattr(key, x) for x in ("name", "key", "idx") if hasattr(key, x)), str(key))


def _static(part: Any) -> Any:
    """Put names in place of functions and classes, such as an activation or a dtype."""
    if callable(part) and hasattr(part, "__name__"):
        return part.__name__
    if isinstance(part, tuple) and hasattr(part, "_asdict"):
        part = part._asdict()
    if type(part) is dict:
        return {key: _static(item) for key, item in part.items()}
    return list(map(_static, part)) if type(part) in (list, tuple) else part


CONVERTERS = (
    Converter(subclass_of("jax", "Array"), _array),
    Converter(
        lambda cls: _is_pytree(cls) and dataclasses.is_dataclass(cls), _pytree, is_record=True
    ),
    Converter(_is_pytree, _pytree),
)
