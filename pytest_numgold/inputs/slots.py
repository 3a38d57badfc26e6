"""A slot is a number or an array among the arguments of a call. This finds and replaces them."""

import re
import sys
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pytest_numgold.runtime.imports import is_own
from pytest_numgold.values.dtypes import Array, float_format
from pytest_numgold.values.libraries import is_instance, is_tensor, stored_attributes

_MOST_PARTS = 400  # of one call are looked at, so that a large graph doesn't slow each call
_DEEPEST = 8  # which reaches the parameters of a module in a module


class Slot(NamedTuple):
    """This holds the numbers at one path, as float64 or int64."""

    numbers: Array
    dtype: str  # that they have in the call
    takes_integers: bool = True  # a tensor with a gradient doesn't
    has_layout: bool = False  # a list or a JAX array has none
    siblings: frozenset[str] = frozenset()  # the attributes of the objects that it lies in

    @property
    def is_integer(self) -> bool:
        return self.numbers.dtype.kind == "i"


class Change(NamedTuple):
    """This gives other numbers for a slot. Integers replace floats as integers."""

    numbers: Array
    is_strided: bool = False  # in another memory layout


Slots = dict[str, Slot]
Changes = Mapping[str, Change]


def slots_of(arguments: dict[str, Any], packages: Collection[str] = ()) -> Slots:
    """Return the slots of a call by their paths, such as `self.weights[0]`."""
    slots: Slots = {}
    _Walk(slots.__setitem__, packages).arguments(arguments)
    return slots


def replace_slots(
    arguments: dict[str, Any], changes: Changes, packages: Collection[str] = ()
) -> None:
    if changes:
        _Walk(lambda path, _: changes.get(path), packages).arguments(arguments)


def role_of(path: str) -> str:
    """Return a path without its positions, since the items of a list are alike."""
    return re.sub(r"\[\d+\]", "[]", path)


class _Walk:
    """This shows each slot to `choose`, and puts the numbers that this returns in its place."""

    def __init__(
        self, choose: Callable[[str, Slot], Change | None], packages: Collection[str]
    ) -> None:
        self._choose = choose
        self._packages = packages
        self._room = _MOST_PARTS
        self._depth = 0
        self._siblings: frozenset[str] = frozenset()
        # An array that is passed twice stays one array.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def arguments(self, arguments: dict[str, Any]) -> None:
        # Those of `self` may be many, so they come last.
        for name in sorted(arguments, key=lambda name: name == "self"):
            arguments[name] = self._visit(arguments[name], name)

    def _visit(self, value: Any, path: str) -> Any:
        self._room -= 1
        if self._room < 0 or self._depth > _DEEPEST:
            return value
        if type(value) in (int, float, complex) or isinstance(value, np.number):
            return self._scalar(value, path)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value
            self._depth += 1
            self._seen[id(value)] = value, self._dispatch(value, path)
            self._depth -= 1
        return self._seen[id(value)][1]

    def _dispatch(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            return self._array(value, path)
        if is_tensor(value):
            return self._tensor(value, path)
        if is_instance(value, "jax", "Array"):
            return self._jax(value, path)
        if is_instance(value, "pandas", "Series", "DataFrame"):
            return self._pandas(value, path)
        if is_instance(value, "xarray", "DataArray", "Dataset"):
            return self._xarray(value, path)
        if isinstance(value, list | tuple):
            return self._sequence(value, path)
        if isinstance(value, dict):
            for place, (key, item) in enumerate(list(value.items())):
                step = repr(key) if type(key) in (str, int) else place
                if (other := self._visit(item, f"{path}[{step}]")) is not item:
                    value[key] = other
        elif self._is_open(type(value)):
            self._attributes(value, path)
        return value

    def _is_open(self, cls: type) -> bool:
        """Tell whether attributes may vary. Those of a library's object depend on each other."""
        if issubclass(cls, type | Enum | ModuleType):
            return False
        if cls is SimpleNamespace or cls.__module__.startswith("torch.nn."):
            return True
        module = sys.modules.get(cls.__module__)
        return is_own(getattr(module, "__file__", None) or "<", self._packages)

    def _attributes(self, value: object, path: str) -> None:
        attributes = stored_attributes(value)
        outer = self._siblings
        self._siblings = outer.union(attributes)
        for name, item in attributes.items():
            if (other := self._visit(item, f"{path}.{name}")) is not item:
                object.__setattr__(value, name, other)
        self._siblings = outer

    def _change(self, array: Array, path: str, **facts: Any) -> Change | None:
        """Offer an array. Of a complex one, only the real part varies."""
        is_integer = array.dtype.kind in "iu"
        if not (array.size and (is_integer or float_format(array.dtype.name))):
            return None
        if is_integer and array.max() > np.iinfo(np.int64).max:
            return None
        numbers = np.array(array.real, np.int64 if is_integer else np.float64, order="C")
        facts.setdefault("dtype", array.dtype.name)
        facts.setdefault("takes_integers", array.dtype.kind != "c")
        return self._choose(path, Slot(numbers, siblings=self._siblings, **facts))

    def _scalar(self, value: Any, path: str) -> Any:
        array = np.asarray(value)
        if not (change := self._change(array, path)):
            return value
        other = _filled(array, change)
        return other[()] if isinstance(value, np.number) else other.item()

    def _array(self, value: Any, path: str) -> Any:
        plain = np.asarray(value)
        if not (change := self._change(plain, path, has_layout=plain.size > 1)):
            return value
        other = _filled(plain, change)
        if type(value) is np.ndarray:
            return other
        # A subclass keeps its mask or its unit.
        wrapped = value[_corner(other.shape)].astype(other.dtype)
        np.asarray(wrapped)[...] = other
        return wrapped

    def _sequence(self, value: Any, path: str) -> Any:
        if type(value) is list and (array := _as_array(value)) is not None:
            change = self._change(array, path)
            return _filled(array, change).tolist() if change else value
        items = [self._visit(item, f"{path}[{place}]") for place, item in enumerate(value)]
        if all(a is b for a, b in zip(items, value, strict=True)):
            return value
        if isinstance(value, list):
            value[:] = items
            return value
        return tuple.__new__(type(value), items)

    def _tensor(self, tensor: Any, path: str) -> Any:
        import torch

        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
            return tensor
        if tensor.is_leaf and tensor.grad is not None:
            self._tensor(tensor.grad, f"{path}.grad")
        data = tensor.detach().cpu().resolve_conj().resolve_neg()
        array = (data.double() if data.is_floating_point() else data).clone().numpy()
        is_free = not (tensor.requires_grad or path.endswith(".grad") or tensor.is_complex())
        dtype = str(tensor.dtype).removeprefix("torch.")
        facts = {"dtype": dtype, "takes_integers": is_free, "has_layout": array.size > 1}
        if change := self._change(array, path, **facts):
            other = torch.from_numpy(_filled(array, change._replace(is_strided=False)))
            is_cast = tensor.is_floating_point() and not other.is_floating_point()
            other = other.to(tensor.device, other.dtype if is_cast else tensor.dtype)
            # In place, since an optimiser knows its parameters by their identity.
            tensor.data = _strided_tensor(other) if change.is_strided else other
        return tensor

    def _jax(self, value: Any, path: str) -> Any:
        import jax

        if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value
        array = np.asarray(value)
        change = self._change(array, path)
        return jax.numpy.asarray(_filled(array, change)) if change else value

    def _pandas(self, value: Any, path: str) -> Any:
        if value.ndim == 1:
            if not isinstance(value.dtype, np.dtype):
                return value
            if not (change := self._change(value.to_numpy(), path)):
                return value
            other = _filled(value.to_numpy(), change)
            return type(value)(other, value.index[: len(other)], name=value.name)
        columns = [column for _, column in value.items()]
        others = [self._visit(column, f"{path}[{column.name!r}]") for column in columns]
        if all(a is b for a, b in zip(columns, others, strict=True)):
            return value
        frame = value.iloc[: min(map(len, others))].copy()
        for place, column in enumerate(others):
            frame.isetitem(place, column.array[: len(frame)])
        return frame

    def _xarray(self, value: Any, path: str) -> Any:
        if hasattr(value, "data_vars"):
            return value.assign({x: self._visit(y, f"{path}[{x!r}]") for x, y in value.items()})
        data = value.data
        other = self._array(data, path) if isinstance(data, np.ndarray) else data
        return value if other is data else value[_corner(other.shape)].copy(data=other)


def _as_array(items: list[Any]) -> Array | None:
    """Return a list of numbers, or of equal rows of them, as one array. Rows must hold a float."""
    rows = items if all(type(row) is list for row in items) else [items]
    kinds = {type(number) for row in rows for number in row}
    if not kinds or not kinds <= {int, float} or len(set(map(len, rows))) > 1:
        return None
    return np.array(items) if float in kinds or rows is not items else None


def _corner(shape: tuple[int, ...]) -> tuple[Any, ...]:
    return (*(slice(length) for length in shape), ...)


def _filled(array: Array, change: Change) -> Array:
    """Return an array like the given one with the numbers of a change."""
    numbers = change.numbers
    if array.dtype.kind == "c":
        numbers = numbers + 1j * array.imag[_corner(numbers.shape)]
    is_cast = numbers.dtype.kind == "i" and array.dtype.kind not in "iu"
    other = np.array(numbers, numbers.dtype if is_cast else array.dtype)
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    if change.is_strided and other.ndim == 1:
        return np.repeat(other, 2)[::2]
    return np.array(other, order="F" if is_fortran != change.is_strided else "C")


def _strided_tensor(tensor: Any) -> Any:
    if tensor.dim() == 1:
        return tensor.repeat_interleave(2)[::2]
    backwards = tuple(reversed(range(tensor.dim())))
    return tensor.permute(backwards).contiguous().permute(backwards)
