"""Sets seeds and determinism switches for a block, and then puts them back."""

import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from numbers import Integral
from typing import Any

import numpy as np

from pytest_numgold.errors import GoldenWarning
from pytest_numgold.runtime.imports import on_import
from pytest_numgold.runtime.variables import CUBLAS_WORKSPACE, cuda_started, variables_set

__tracebackhide__ = True

_TORCH_2_10 = "2.10.0.dev0"  # torch compares its version as one, and not as text
_blocks: list[None] = []  # one for each that is open


@contextmanager
def deterministic(seed: int = 0) -> Iterator[None]:
    """Seed Python, NumPy and torch, and make torch choose deterministic algorithms.

    Every switch and generator state is restored afterwards. Python's hash seed is fixed when the
    process starts, so the order of a set of strings needs PYTHONHASHSEED.
    """
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise ValueError(f"the seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
    with ExitStack() as stack:
        _blocks.append(None)
        stack.callback(_blocks.pop)
        _keep_plain_generators(stack)
        random.seed(int(seed))
        np.random.seed(seed)
        _reserve_cublas_workspace(stack)

        def steady_torch() -> None:
            if "torch" in sys.modules:
                _steady_torch(sys.modules["torch"], int(seed), stack)

        steady_torch()
        stack.enter_context(on_import(["torch"], steady_torch))
        yield


def is_deterministic() -> bool:
    """Tell whether the running code has asked for results that repeat."""
    torch: Any = sys.modules.get("torch")
    return bool(_blocks or (torch and torch.are_deterministic_algorithms_enabled()))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the global generators of Python, NumPy and torch as they were before the block."""
    with ExitStack() as stack:
        _keep_plain_generators(stack)
        if torch := sys.modules.get("torch"):
            gpus = range(torch.cuda.device_count()) if cuda_started() else ()
            stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        yield


def _keep_plain_generators(stack: ExitStack) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state(legacy=False))


def _reserve_cublas_workspace(stack: ExitStack) -> None:
    """Give cuBLAS the fixed workspace that torch's deterministic mode demands."""
    [(name, value)] = CUBLAS_WORKSPACE.items()
    if os.environ.get(name) in (value, ":16:8"):
        return
    if not cuda_started():
        stack.enter_context(variables_set(CUBLAS_WORKSPACE))
    elif sys.modules["torch"].__version__ < _TORCH_2_10:  # later releases size it themselves
        warnings.warn(
            f"too late to set {name}: CUDA has started, so this torch may refuse to multiply. "
            f"Start the process with {name}={value}.",
            GoldenWarning,
            stacklevel=4,
        )


def _steady_torch(torch: Any, seed: int, stack: ExitStack) -> None:
    """Seed torch and make it deterministic, until `stack` is closed."""
    cudnn = torch.backends.cudnn
    if torch.__version__ >= _TORCH_2_10:
        # Setting torch's mode overwrites this switch, also when the mode is put back.
        inductor = import_module("torch._inductor.config")
        if hasattr(inductor, "deterministic"):
            stack.callback(setattr, inductor, "deterministic", inductor.deterministic)
    stack.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True)
    for switch, value in (("benchmark", False), ("deterministic", True)):
        stack.callback(setattr, cudnn, switch, getattr(cudnn, switch))
        setattr(cudnn, switch, value)
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    for device in (torch.cuda, torch.xpu):
        if device.is_initialized():
            stack.callback(device.set_rng_state_all, device.get_rng_state_all())
        else:
            # Reading its state would start it. Until it starts, it shares the CPU's seed.
            stack.callback(device.manual_seed_all, torch.initial_seed())
    if torch.backends.mps.is_available():
        stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
    torch.manual_seed(seed)
