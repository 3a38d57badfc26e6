"""These converters are for torch, CuPy, and any other type that gives its numbers as an array."""

import sys
from typing import Any

import numpy as np

from pytest_numgold.values.converters.converter import Converter, subclass_of
from pytest_numgold.values.converters.scipy import sparse
from pytest_numgold.values.dtypes import numpy_dtype
from pytest_numgold.values.leaf import Exact

_TORCH_NUMPY_FLOATS = ("float16", "float32", "float64")


def bare_numbers(value: Any) -> Any:
    """Return the array that a value of no known type gives, or NotImplemented."""
    if isinstance(value, type):
        return NotImplemented
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    return NotImplemented


def _tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.is_meta:
        return NotImplemented
    if tensor.is_nested:
        return list(tensor.unbind())
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return sparse(tensor.shape, entries.indices().numpy(), entries.values())
    tensor = tensor.resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "complex32":
        return torch.view_as_real(tensor).numpy()
    if tensor.is_floating_point() and name not in _TORCH_NUMPY_FLOATS:
        bits = torch.int16 if tensor.element_size() == 2 else torch.uint8
        return tensor.view(bits).numpy().view(numpy_dtype(name))
    return tensor.numpy()


CONVERTERS = (
    Converter(subclass_of("torch", "Tensor"), _tensor),
    Converter(subclass_of("torch", "Size"), lambda size: Exact(tuple(size))),
    Converter(subclass_of("cupy", "ndarray"), lambda array: array.get()),
)
