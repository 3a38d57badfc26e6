"""This writes the arguments of a call as Python source."""

import base64
import inspect
from typing import Any

import cloudpickle
import numpy as np

from pytest_numgold.values.attributes import class_of, is_native
from pytest_numgold.values.dtypes import Array
from pytest_numgold.values.libraries import is_instance, is_tensor, stored_attributes

_DEEPEST = 8  # which reaches the parameters of a module in a module


class _NoSourceError(Exception):
    """A value has no plain expression, so it is written as a pickle."""


class _EntangledError(Exception):
    """The parts of a value refer to each other, so only a pickle of all of it keeps them."""


class Source:
    """This writes values as Python, with the imports and the statements that they need."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.lines: list[str] = []
        self._open: list[int] = []

    def of(self, value: Any, name: str) -> str:
        """Return an expression. An object needs statements, and those bind it to `name`."""
        if id(value) in self._open or len(self._open) > _DEEPEST:
            raise _EntangledError
        start = len(self.lines)
        self._open.append(id(value))
        try:
            return self._plain(value, name)
        except (_NoSourceError, _EntangledError) as error:
            if len(self._open) > 1 and isinstance(error, _EntangledError):
                raise
            del self.lines[start:]
            self.imports |= {"import base64", "import pickle"}
            text = base64.b64encode(cloudpickle.dumps(value)).decode()
            return f"pickle.loads(base64.b64decode({text!r}))"
        finally:
            self._open.pop()

    def _plain(self, value: Any, name: str) -> str:
        cls = class_of(value)
        if cls in (float, complex):
            return repr(value) if np.isfinite(value) else f"{cls.__name__}({str(value)!r})"
        if cls in (int, bool, str, bytes, type(None), range):
            return repr(value)
        if cls in (list, tuple, set):
            items = ", ".join(self.of(x, f"{name}_{n}") for n, x in enumerate(value))
            if cls is tuple:
                return f"({items}{',' * (len(value) == 1)})"
            return f"[{items}]" if cls is list else f"set([{items}])"
        if cls is dict:
            if any(map(is_tensor, value)):
                raise _EntangledError  # its keys are known by their identity
            pairs = enumerate(value.items())
            entries = (f"{self.of(x, name)}: {self.of(y, f'{name}_{n}')}" for n, (x, y) in pairs)
            return f"{{{', '.join(entries)}}}"
        if inspect.isclass(value) or inspect.isfunction(value):
            return self._name(value)
        if cls is np.ufunc and id(vars(np).get(value.__name__)) == id(value):
            self.imports.add("import numpy as np")
            return f"np.{value.__name__}"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return f"{self._name(cls)}(*{self.of(list(value), name)})"
        return self._numbers(value, name) or self._object(value, name)

    def name_of(self, module: str, path: str) -> str:
        """Import a name itself, since a package often hides a module behind its function."""
        if "<" in path:
            raise _NoSourceError
        if module != "builtins":
            self.imports.add(f"from {module} import {path.partition('.')[0]}")
        return path

    def _name(self, value: Any) -> str:
        return self.name_of(value.__module__, value.__qualname__)

    def _numbers(self, value: Any, name: str) -> str | None:
        if type(value) is np.ndarray or isinstance(value, np.number):
            return self._array(value)
        if is_tensor(value):
            return self._tensor(value, name)
        if is_instance(value, "jax", "Array"):
            self.imports.add("import jax")
            return f"jax.numpy.asarray({self._array(np.asarray(value))})"
        if is_instance(value, "pandas", "Index", "Series", "DataFrame"):
            return self._pandas(value, name)
        if is_instance(value, "xarray", "DataArray"):
            self.imports.add("import xarray as xr")
            coords = {x: (y.dims, y.to_numpy()) for x, y in value.coords.items()}
            parts = (value.to_numpy(), coords, value.dims, value.name, value.attrs)
            return f"xr.DataArray({', '.join(self.of(x, name) for x in parts)})"
        return None

    def _literal(self, array: Array) -> str:
        if array.ndim:
            return f"[{', '.join(map(self._literal, array))}]"
        if array.dtype.kind == "f" and np.isfinite(array):
            return str(array)  # by its shortest digits
        return self.of(array.item(), "")

    def _array(self, value: Any) -> str:
        if value.dtype.kind not in "biufc" or not value.size:
            raise _NoSourceError
        self.imports.add("import numpy as np")
        if isinstance(value, np.number):
            return f"np.{value.dtype.name}({self._literal(np.asarray(value))})"
        dtype = (
            "" if value.dtype.name in ("float64", "int64", "bool") else f", np.{value.dtype.name}"
        )
        if value.flags.c_contiguous:
            return f"np.array({self._literal(value)}{dtype})"
        if value.ndim == 1:
            return f"np.repeat(np.array({self._literal(value)}{dtype}), 2)[::2]"
        return f'np.array({self._literal(value)}{dtype}, order="F")'

    def _tensor(self, tensor: Any, name: str) -> str:
        self.imports.add("import torch")
        data = tensor.detach().cpu()
        is_narrow = data.is_floating_point() and data.element_size() < 4
        array = (data.float() if is_narrow else data).numpy()
        backwards = tuple(reversed(range(array.ndim)))
        is_reversed = array.ndim > 1 and not tensor.is_contiguous()
        options = f", dtype={tensor.dtype}" + (
            "" if tensor.is_cpu else f", device='{tensor.device}'"
        )
        text = f"torch.tensor({self._literal(array.T if is_reversed else array)}{options})"
        if is_reversed:
            text += f".permute{backwards}"
        elif not tensor.is_contiguous():
            text += ".repeat_interleave(2)[::2]"
        if type(tensor).__name__ == "Parameter":
            text = f"torch.nn.Parameter({text}, {tensor.requires_grad})"
        elif tensor.requires_grad:
            text += ".requires_grad_()"
        if not tensor.is_leaf or tensor.grad is None:
            return text
        gradient = self._tensor(tensor.grad, name)
        self.lines += [f"{name} = {text}", f"{name}.grad = {gradient}"]
        return name

    def _pandas(self, value: Any, name: str) -> str:
        self.imports.add("import pandas as pd")
        if is_instance(value, "pandas", "RangeIndex"):
            return f"pd.RangeIndex({value.start}, {value.stop}, {value.step})"
        if is_instance(value, "pandas", "DatetimeIndex"):
            times = [str(x) for x in (value.tz_convert("UTC") if value.tz else value)]
            zone = f".tz_convert({str(value.tz)!r})" if value.tz else ""
            return f"pd.DatetimeIndex(pd.to_datetime({times}){zone}, freq={value.freqstr!r})"
        if is_instance(value, "pandas", "Index"):
            return f"pd.Index({self.of(value.tolist(), name)})"
        index = self.of(value.index, name)
        if value.ndim == 1:
            return f"pd.Series({self._array(value.to_numpy())}, {index}, name={value.name!r})"
        return (
            f"pd.DataFrame({self.of({x: y.to_numpy() for x, y in value.items()}, name)}, {index})"
        )

    def _object(self, value: object, name: str) -> str:
        cls: Any = class_of(value)
        if is_native(cls) or cls.__reduce_ex__ is not object.__reduce_ex__ or not name:
            raise _NoSourceError
        self.lines.append(f"{name} = object.__new__({self._name(cls)})")
        for attribute, item in stored_attributes(value).items():
            text = self.of(item, f"{name}_{attribute.strip('_')}")
            member = inspect.getattr_static(cls, attribute, None)
            if cls.__setattr__ is object.__setattr__ and not isinstance(member, property):
                self.lines.append(f"{name}.{attribute} = {text}")
            else:
                self.lines.append(f"object.__setattr__({name}, {attribute!r}, {text})")
        return name
