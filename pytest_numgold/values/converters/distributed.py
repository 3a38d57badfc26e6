"""These converters are for arrays that aren't one block of memory: lazy, distributed or jagged."""

import sys
from typing import Any

from pytest_numgold.values.converters.converter import Converter, Parts, subclass_of
from pytest_numgold.values.leaf import Exact


def is_dask(cls: type) -> bool:
    """Tell whether a class is one of dask's collections. xarray's have their method too."""
    return cls.__module__.startswith("dask") and hasattr(cls, "__dask_graph__")


def _distributed_tensor(tensor: Any) -> Parts:
    """Convert this rank's part. Gathering would wait for ranks that may not assert it."""
    placements = [
        f"{type(x).__name__}({getattr(x, 'dim', getattr(x, 'reduce_op', ''))})"
        for x in tensor.placements
    ]
    layout = {"placements": placements, "shape": [*tensor.shape], "mesh": tensor.device_mesh.shape}
    return Parts(data=tensor.to_local(), **{name: Exact(x) for name, x in layout.items()})


def _jagged(array: Any) -> Any:
    awkward = sys.modules["awkward"]
    try:
        return awkward.to_numpy(array)
    except ValueError:
        pass
    if array.ndim > 1:
        lengths = awkward.fill_none(awkward.num(array, axis=1), -1)
        return Parts(lengths=Exact(lengths), data=awkward.flatten(array, axis=1))
    return {field: array[field] for field in array.fields} or array.to_list()


CONVERTERS = (
    Converter(is_dask, lambda x: x.compute(), is_lazy=lambda _: True),
    Converter(subclass_of("torch.distributed.tensor", "DTensor"), _distributed_tensor),
    Converter(subclass_of("awkward", "Array"), _jagged),
    Converter(subclass_of("awkward", "Record"), lambda x: {f: x[f] for f in x.fields}),
)
