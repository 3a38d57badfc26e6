"""This module takes test inputs apart into arrays and a layout, and rebuilds them from those."""

from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from pytest_numgold.values import encoding
from pytest_numgold.values.converters import tensors
from pytest_numgold.values.dtypes import OBJECT_DTYPES, Array, is_extension
from pytest_numgold.values.leaf import Leaf, Leaves, gather
from pytest_numgold.values.libraries import is_tensor
from pytest_numgold.values.packing import Packer
from pytest_numgold.values.walk import MAX_DEPTH, Walk, flatten

__tracebackhide__ = True

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# A converter works one way only, so of its types an input may have those that their text restores.
_FROM_TEXT: dict[str, Any] = {
    "Decimal": Decimal,
    "Fraction": Fraction,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "time": time.fromisoformat,
}


class _InputWalk(Walk):
    """This walk keeps an array as it was drawn: in its own unit of time, and unconverted."""

    packer = Packer(lambda cls: next((x for x in tensors.CONVERTERS if x.accepts(cls)), None))

    def _times(self, array: Array) -> Array:
        return array

    def _string(self, value: str, path: str) -> None:
        self._exact_string(value, path)


def take_apart(inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Leaves]:
    """Return the layout and the arrays of some inputs.

    The layout is JSON, with a node `[kind, path or children]` for each input.
    """
    leaves: Leaves = {}
    layout = {name: _node(inputs[name], f"[{name!r}]", leaves, 0) for name in sorted(inputs)}
    return layout, leaves or flatten(None)


def _node(value: Any, path: str, leaves: Leaves, depth: int) -> list[Any]:
    """Return the layout of one input, and add its arrays to `leaves`."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the input {path[:40]}... is nested more than {MAX_DEPTH} levels deep")
    kind = type(value).__name__
    if type(value) is dict:
        return ["dict", _node([list(pair) for pair in value.items()], path, leaves, depth + 1)]
    if type(value) in _CONTAINERS.values():
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        if set(map(type, items)) in ({int}, {float}):
            leaves[path] = flatten(list(items))[""]
            return [kind, path]
        return [kind, [_node(x, f"{path}[{i}]", leaves, depth + 1) for i, x in enumerate(items)]]
    if type(value) in (Decimal, Fraction, date, datetime, time) and not getattr(value, "tzinfo", 0):
        value = str(value)
    elif type(value) is timedelta:
        value = value // timedelta.resolution
    elif type(value) in _SCALARS:
        kind = "python"
    elif isinstance(value, np.generic) or type(value) is np.ndarray:
        kind = "ndarray" if isinstance(value, np.ndarray) else "numpy scalar"
    elif is_tensor(value) and value.device.type == "cpu":
        kind = "tensor with grad" if value.requires_grad else "tensor"
    else:
        kind = ""
    parts = _InputWalk().run(value).leaves if kind else {}
    if parts.keys() != {""} or getattr(value, "dtype", None) == np.dtype(object):
        raise TypeError(
            f"golden_given can't store the input {path} of type {type(value).__qualname__}. Draw "
            "numbers, strings, arrays and containers of them, and build the object in the test."
        )
    leaves[path] = parts[""]
    return [kind, path]


def rebuild(layout: Mapping[str, Any], leaves: Mapping[str, Leaf]) -> dict[str, Any]:
    """Return the inputs as fresh objects, by argument name."""
    return {name: _value(node, leaves) for name, node in layout.items()}


def _value(node: list[Any], leaves: Mapping[str, Leaf]) -> Any:
    kind, content = node
    if kind == "dict":
        return dict(_value(content, leaves))
    if not isinstance(content, str):
        return _CONTAINERS[kind](_value(child, leaves) for child in content)
    leaf = leaves[content]
    array = gather(leaf)
    if leaf.dtype not in OBJECT_DTYPES:
        array = encoding.canonical(array.ravel(), leaf.dtype).reshape(leaf.shape)
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](array.tolist())
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](array.item())
    if kind == "timedelta":
        return array.item() * timedelta.resolution
    if kind == "python":
        return array.item()
    if leaf.dtype in ("str", "bytes"):
        array = array.astype(leaf.dtype)
    if kind in ("ndarray", "numpy scalar"):
        return array if kind == "ndarray" else array[()]
    requires_grad = {"tensor": False, "tensor with grad": True}[kind]  # a damaged kind raises
    return _tensor(array, leaf.dtype).requires_grad_(requires_grad)


def _tensor(array: Array, dtype: str) -> Any:
    import torch

    if not is_extension(array.dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, dtype))
