"""This tells which GPUs a stretch of code has used, and starts none.

Nearly all work on a GPU allocates memory there, and the libraries count their allocations.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from pytest_numgold.runtime.variables import cuda_started, started_xla_backends

# These name the ways to a GPU. The first three are torch's.
CUDA, XPU, MPS, JAX, CUPY = "cuda", "xpu", "mps", "jax", "cupy"
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# torch takes memory for MPS in heaps of at least 8 MiB. An unused device holds less than one.
_LEAST_MPS_HEAP = 8 << 20


class GpuUse:
    """This watches the GPUs from its creation on."""

    def __init__(self) -> None:
        if _mps_memory():
            # MPS has no counter, but with an empty cache any allocation takes more of its memory.
            sys.modules["torch"].mps.empty_cache()
        self._before = _activity()
        self._generators = _generator_states()
        self.inherited: Callable[[], set[str]] = set  # from what was set up for it earlier

    @property
    def used(self) -> set[str]:
        now = _activity()
        return self.inherited() | {x for x in now if now[x] != self._before.get(x, 0)}

    @property
    def has_drawn(self) -> bool:
        """Tell whether torch has drawn random numbers on a GPU."""
        return any(
            offset and self._generators.get(name) != (seed, offset)
            for name, (seed, offset) in _generator_states().items()
        )

    @property
    def may_have_drawn(self) -> bool:
        """A test that seeds and draws as the one before did leaves the same state behind."""
        return any(offset for _, offset in _generator_states().values())


_of_tests: list[GpuUse] = []


@contextmanager
def as_running_test(use: GpuUse) -> Iterator[None]:
    _of_tests.append(use)
    try:
        yield
    finally:
        _of_tests.remove(use)


def used_gpus() -> set[str]:
    """Return what the running test has used or, outside a test, the whole process."""
    if _of_tests:
        return _of_tests[-1].used
    return {name for name, reading in _activity().items() if reading}


def gpu_started() -> bool:
    """Tell whether this process may hold memory on a GPU."""
    return "cupy" in sys.modules or bool(_activity())


def release_gpu_memory() -> None:
    """Free what torch and CuPy keep for their next allocations, for another process."""
    if cuda_started():
        gc.collect()
        sys.modules["torch.cuda"].empty_cache()
    if pool := getattr(sys.modules.get("cupy"), "get_default_memory_pool", None):
        with suppress(RuntimeError):  # no driver has started
            pool().free_all_blocks()


def _activity() -> dict[str, object]:
    """Return a reading for each way that has started. It is 0 at first, and changes with each use.

    Where an allocator keeps no count, the reading is a new object, so that any test counts.
    """
    readings = {name: _torch_allocations(module) for name, module in _started_by_torch()}
    if memory := _mps_memory():
        readings[MPS] = memory
    if platforms := set(started_xla_backends()) - {"cpu"}:
        readings[JAX] = _jax_allocations(sys.modules["jax"], platforms)
    if "cupy" in sys.modules and _has_context(sys.modules["cupy"]):
        readings[CUPY] = _cupy_counter(sys.modules["cupy"].cuda.MemoryHook).allocations
    return readings


def _started_by_torch() -> Iterator[tuple[str, Any]]:
    for name in (CUDA, XPU):
        module = sys.modules.get(f"torch.{name}")
        if module is not None and module.is_initialized():
            yield name, module


def _torch_allocations(module: Any) -> object:
    settings = " ".join(os.environ.get(x, "") for x in _ALLOCATOR_SETTINGS)
    if "cudaMallocAsync" in settings or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):
        return object()
    try:
        cards = map(module.memory_stats_as_nested_dict, range(module.device_count()))
        return sum(card["allocated_bytes"]["all"]["allocated"] for card in cards)
    except (AttributeError, KeyError, RuntimeError):  # as with an allocator of the user's own
        return object()


def _mps_memory() -> tuple[int, int] | None:
    torch: Any = sys.modules.get("torch")
    if not (hasattr(torch, "mps") and torch.backends.mps.is_available()):
        return None
    memory = torch.mps.driver_allocated_memory(), torch.mps.current_allocated_memory()
    return memory if memory[0] >= _LEAST_MPS_HEAP else None


def _jax_allocations(jax: Any, platforms: set[str]) -> object:
    devices = (device for platform in platforms for device in jax.local_devices(backend=platform))
    counts = [(device.memory_stats() or {}).get("num_allocs", -1) for device in devices]
    return object() if min(counts, default=-1) < 0 else sum(counts)


def _has_context(cupy: Any) -> bool:
    try:
        return bool(cupy.cuda.driver.ctxGetCurrent())
    except (AttributeError, RuntimeError):  # it is still loading, or no driver has started
        return False


@cache
def _cupy_counter(hook: Any) -> Any:
    """Count CuPy's allocations from now on. Its start counts as the first."""

    class Counter(hook):  # type: ignore[misc]
        name = "numgold"
        allocations = 1

        def malloc_preprocess(self, **facts: object) -> None:
            self.allocations += 1

    counter = Counter()
    counter.__enter__()
    return counter


def _generator_states() -> dict[tuple[str, int], tuple[int, int]]:
    """Return the seed of each GPU's generator, and how far it has drawn since."""
    states = {}
    for name, module in _started_by_torch():
        for card, generator in enumerate(module.default_generators):
            with suppress(RuntimeError):  # a graph is being captured
                states[name, card] = generator.initial_seed(), generator.get_offset()
    return states
