"""A large tensor on a GPU is read through two small buffers, so that host memory stays flat."""

import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

from pytest_numgold.values.dtypes import Array, numpy_dtype
from pytest_numgold.values.leaf import BLOCK_SIZE, DeviceArray, Shape, partition

# A copy of this size takes about a millisecond, beside which its launch costs little.
_SLAB_BYTES = 16 << 20
_DTYPES = frozenset(
    {"bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128"}
    | {"bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"}
)


class GpuTensor(DeviceArray):
    """This is a dense tensor of torch. While one slab of it is read, the next is on its way."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        self.shape = tuple(tensor.shape)

    @classmethod
    def of(cls, value: Any) -> "GpuTensor | None":
        """Return None for anything but a plain tensor of several blocks, outside the host."""
        torch: Any = sys.modules.get("torch")
        if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
            return None
        if not is_on_gpu(value) or value.is_nested or value.layout != torch.strided:
            return None
        found = cls(value.detach())
        return found if found.dtype in _DTYPES and value.numel() > BLOCK_SIZE else None

    def slabs(self) -> Iterator[tuple[int, Any]]:
        """Yield the flat offset and the index of each run of whole blocks."""
        for offset, _, index in partition(self.shape, _SLAB_BYTES // self.tensor.element_size()):
            yield offset, index

    def blocks(self, only: Container[int] | None = None) -> Iterator[Array]:
        slabs = ((start, self.tensor[index]) for start, index in self.slabs())
        wanted = [(start, slab) for start, slab in slabs if _blocks_of(start, slab, only)]
        copies = self._copies([slab for _, slab in wanted])
        for (start, slab), numbers in zip(wanted, copies, strict=True):
            for offset, size in _blocks_of(start, slab, only):
                yield numbers[offset : offset + size]

    def _copies(self, slabs: list[Any]) -> Iterator[Array]:
        """Yield each slab on the host, flat. The next but one overwrites it."""
        torch = sys.modules["torch"]
        size = max((slab.numel() * slab.element_size() for slab in slabs), default=0)
        buffers = [
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.tensor.is_cuda)
            for _ in slabs[:2]
        ]
        arrival = None
        for number, slab in enumerate(slabs):
            earlier, arrival = arrival, self._start_copy(slab, buffers[number % 2])
            if earlier:
                yield earlier()
        if arrival:
            yield arrival()

    def _start_copy(self, slab: Any, buffer: Any) -> Callable[[], Array]:
        """Start to copy a slab, and return a function that waits for it."""
        torch = sys.modules["torch"]
        source = as_bytes(slab)
        target = buffer[: len(source)].copy_(source, non_blocking=slab.is_cuda)
        event = torch.cuda.current_stream(slab.device).record_event() if slab.is_cuda else None

        def arrived() -> Array:
            if event:
                event.synchronize()
            numbers: Array = target.numpy().view(numpy_dtype(self.dtype))
            return numbers

        return arrived


def is_on_gpu(tensor: Any) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def as_bytes(tensor: Any) -> Any:
    """Return the bytes of a tensor's elements in C order, on its device."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # A single element counts as contiguous with any stride.
    return flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8)


def _blocks_of(start: int, slab: Any, only: Container[int] | None) -> list[tuple[int, int]]:
    """Return the offset in a slab, and the size, of each of its blocks that is wanted."""
    shape: Shape = tuple(slab.shape)
    return [(x, size) for x, size, _ in partition(shape) if only is None or start + x in only]
