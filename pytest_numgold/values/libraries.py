"""Other libraries' containers as NumPy arrays or plain nests. Imports none of those libraries."""

import sys
from collections.abc import Iterator, Mapping
from datetime import date, datetime, timedelta, timezone
from typing import Any

import numpy as np

from pytest_numgold.values.dtypes import Array, numpy_dtype
from pytest_numgold.values.leaf import Exact

_TORCH_NUMPY_FLOATS = ("float16", "float32", "float64")


def is_instance(value: object, module: str, *classes: str) -> bool:
    """A library that isn't loaded can't have made the value."""
    library = sys.modules.get(module)
    return library is not None and any(
        isinstance(value, getattr(library, name, ())) for name in classes
    )


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_sparse(value: object) -> bool:
    return is_instance(value, "scipy.sparse", "sparray", "spmatrix")


def as_numpy_time(value: Any) -> Any:
    """Python's and pandas's dates and durations as NumPy's, in UTC. Anything else as it is."""
    if isinstance(value, date | timedelta) and hasattr(value, "to_numpy"):
        return value.to_numpy()
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(timezone.utc).replace(tzinfo=None)
    if isinstance(value, timedelta):
        return np.timedelta64(value)
    return np.datetime64(value) if isinstance(value, date) else value


def arrays_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors and arrays of a nest with their paths, passing over all else."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from arrays_in(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from arrays_in(item, f"{path}[{index}]")
    elif hasattr(type(value), "__dataclass_fields__"):
        yield from arrays_in(
            {name: getattr(value, name) for name in value.__dataclass_fields__}, path
        )


def device_of(value: Any) -> str:
    """Where an array lives, in torch's words: "cpu", "cuda:0", "mps:0"."""
    if is_tensor(value):
        return str(value.device)
    if is_instance(value, "cupy", "ndarray"):
        return f"cuda:{value.device.id}"
    if is_instance(value, "jax", "Array"):
        return str(next(iter(value.devices())).platform)
    return "cpu"


def simplify(value: Any) -> Any:
    """An array or a nest that holds the same data, or None for a type that isn't known."""
    if is_tensor(value):
        return _from_torch(value)
    if isinstance(value, type):
        return None
    if isinstance(value, date | timedelta):
        return as_numpy_time(value)
    if is_instance(value, "scipy.optimize", "LbfgsInvHessProduct"):
        return value.todense()
    if is_sparse(value):
        entries = value.tocoo(copy=True)
        entries.sum_duplicates()
        return _sparse(entries.shape, np.array(entries.coords), entries.data)
    if is_instance(value, "pandas", "DataFrame", "Series", "Index"):
        return _from_pandas(value)
    if is_instance(value, "cupy", "ndarray"):
        return value.get()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    if type(value).__module__.startswith("scipy.") and type(value).__name__.endswith("Result"):
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return None


def _sparse(shape: Any, indices: Array, values: Any) -> dict[str, Any]:
    sides, places = np.array(shape, np.int64), indices.astype(np.int64)
    return {"shape": Exact(sides), "indices": Exact(places), "data": values}


def _from_torch(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.is_meta:
        return None
    if tensor.is_nested:
        return list(tensor.unbind())
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return _sparse(tensor.shape, entries.indices().numpy(), entries.values())
    tensor = tensor.resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "complex32":
        return torch.view_as_real(tensor).numpy()
    if tensor.is_floating_point() and name not in _TORCH_NUMPY_FLOATS:
        bits = torch.int16 if tensor.element_size() == 2 else torch.uint8
        return tensor.view(bits).numpy().view(numpy_dtype(name))
    return tensor.numpy()


def _from_pandas(value: Any) -> Any:
    if is_instance(value, "pandas", "Index"):
        levels = [_column(value.get_level_values(level)) for level in range(value.nlevels)]
        labels = levels[0] if len(levels) == 1 else levels
        return Exact({"names": list(value.names), "labels": labels})
    if is_instance(value, "pandas", "Series"):
        return {"name": Exact(value.name), "index": value.index, "data": _column(value)}
    plain = value.columns.is_unique and all(isinstance(label, str) for label in value.columns)
    data = {
        label if plain else position: _column(column)
        for position, (label, column) in enumerate(value.items())
    }
    return {"index": value.index, "columns": value.columns, "data": data}


def _column(column: Any) -> Any:
    dtype = column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return column.to_numpy()
    if is_instance(dtype, "pandas", "DatetimeTZDtype"):
        return {"utc": column.to_numpy(f"datetime64[{dtype.unit}]"), "zone": str(dtype.tz)}
    if is_instance(dtype, "pandas", "PeriodDtype"):
        return Exact({"ordinals": column.array.asi8, "period": dtype.name})
    if is_instance(dtype, "pandas", "IntervalDtype"):
        spans = column.array
        return {"left": _column(spans.left), "right": _column(spans.right), "closed": spans.closed}
    if is_instance(dtype, "pandas", "CategoricalDtype"):
        return Exact({"codes": column.array.codes, "categories": _column(dtype.categories)})
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        filled = column.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return np.ma.masked_array(filled, np.asarray(column.isna()))
    return column.to_numpy(object, na_value=None)
