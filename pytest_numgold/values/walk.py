"""The one walk that turns a value into named arrays."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pytest_numgold.values import libraries
from pytest_numgold.values.dtypes import Array, dtype_name
from pytest_numgold.values.leaf import Exact, Leaf, Leaves, object_leaf
from pytest_numgold.values.packing import masked_series, pack, scalar_leaf
from pytest_numgold.values.traces import Points

__tracebackhide__ = True

MAX_DEPTH = 64


def flatten(value: object, *, modules: bool = False) -> Leaves:
    """The value's arrays by path, such as `['grads'][0]`. Mapping keys come sorted,
    after the points of any trace.

    With `modules`, a torch module stands for its parameters and buffers.
    """
    walk = _Walk(modules)
    walk.visit(value, "", "cpu")
    return dict(sorted(walk.leaves.items(), key=lambda item: not item[1].is_point))


class _Walk:
    def __init__(self, modules: bool) -> None:
        self.leaves: Leaves = {}
        self.modules = modules
        self.ancestors: list[int] = []
        self.in_structure = False

    def visit(self, value: Any, path: str, device: str) -> None:
        if id(value) in self.ancestors:
            raise ValueError(f"value{path} contains itself: a cyclic value can't be compared")
        if len(self.ancestors) > MAX_DEPTH:
            raise ValueError(f"value{path[:40]}... is nested more than {MAX_DEPTH} levels deep")
        self.ancestors.append(id(value))
        self._dispatch(value, path, device)
        self.ancestors.pop()

    def _dispatch(self, value: Any, path: str, device: str) -> None:
        if isinstance(value, np.ndarray):
            self._array(value, path, device)
        elif leaf := scalar_leaf(value):
            self._add(path, leaf)
        elif isinstance(value, Exact):
            self._structure(value.part, path, device)
        elif isinstance(value, Points):
            self._trace(value, path, device)
        elif libraries.is_instance(value, "torch", "Size"):
            self._structure(tuple(value), path, device)
        elif (fields := self._fields(value)) is not None:
            self._mapping(fields, path, device)
        elif isinstance(value, memoryview):
            self._array(np.asarray(value), path, device)
        elif isinstance(value, Sequence):
            self._sequence(value, path, device)
        elif (simpler := libraries.simplify(value)) is not None:
            self.visit(simpler, path, libraries.device_of(value))
        else:
            kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
            raise TypeError(
                f"value{path} has the unsupported type {kind}, or holds no data. "
                "Pass its numbers as arrays, lists or a dict (for a module, its state_dict())."
            )

    def _add(self, path: str, leaf: Leaf) -> None:
        if path in self.leaves:
            raise ValueError(f"value{path} stands for two different items")
        leaf.exact |= self.in_structure
        self.leaves[path] = leaf

    def _structure(self, part: Any, path: str, device: str) -> None:
        outer, self.in_structure = self.in_structure, True
        self.visit(part, path, device)
        self.in_structure = outer

    def _fields(self, value: Any) -> Mapping[Any, Any] | None:
        if isinstance(value, Mapping):
            return None if libraries.is_sparse(value) else value  # SciPy's DOK is a dict
        if isinstance(value, tuple):
            # SciPy keeps some fields out of the tuple, and torch returns struct sequences.
            names = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
            names = (*names, *getattr(value, "_extra_fields", ()))
            return {name: getattr(value, name) for name in names} or None
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if self.modules and libraries.is_instance(value, "torch.nn", "Module"):
            return dict(value.named_parameters()) | dict(value.named_buffers())
        return None

    def _mapping(self, mapping: Mapping[Any, Any], path: str, device: str) -> None:
        if not mapping:
            self._add(path, object_leaf([], "none"))
        steps = [(f"[{_key_text(key, path)}]", item) for key, item in mapping.items()]
        for step, item in sorted(steps, key=lambda pair: pair[0]):
            self.visit(item, path + step, device)

    def _trace(self, trace: Points, path: str, device: str) -> None:
        if not trace.points:
            raise ValueError("the trace is empty: run the module inside it, or check its filter")
        for name, leaves in trace.points.items():
            for inner, leaf in leaves.items():
                self._add(f"{path}[{name!r}]{inner}", dataclasses.replace(leaf, is_point=True))

    def _sequence(self, items: Sequence[Any], path: str, device: str) -> None:
        if leaf := pack(items, MAX_DEPTH - len(self.ancestors)):
            self._add(path, leaf)
            return
        if (with_gaps := masked_series(items)) is not None:
            self._array(with_gaps, path, device)
            return
        for index, item in enumerate(items):
            self.visit(item, f"{path}[{index}]", device)

    def _array(self, array: Array, path: str, device: str) -> None:
        if array.dtype.names is not None:
            self._mapping({name: array[name] for name in array.dtype.names}, path, device)
        elif isinstance(array, np.ma.MaskedArray):
            mask = np.ma.getmaskarray(array)
            visible = np.where(mask, np.zeros((), array.dtype), array.data)
            self._mapping({"data": visible, "mask": mask}, path, device)
        elif hasattr(array.dtype, "na_object"):
            texts = [item if isinstance(item, str) else None for item in array.ravel().tolist()]
            self._add(path, object_leaf(np.array(texts, object).reshape(array.shape), "str"))
        elif array.dtype.kind in "UT":
            self._add(path, object_leaf(array, "str"))
        elif array.dtype.kind == "S" or array.dtype.type is np.void:
            self._add(path, object_leaf(array, "bytes"))
        elif array.dtype.kind == "O":
            self.visit(array.tolist(), path, device)
        else:
            self._add(path, Leaf(np.asarray(array), dtype_name(array.dtype), device))


def _key_text(key: object, path: str) -> str:
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}.{key.name}"
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, tuple):
        return f"({', '.join(_key_text(part, path) for part in key)},)"
    if key is None or isinstance(key, str | bytes | int | float):
        return repr(key)
    raise TypeError(
        f"value{path} has a key of the unsupported type {type(key).__qualname__}. "
        "Use strings, numbers, enums or tuples of them."
    )
