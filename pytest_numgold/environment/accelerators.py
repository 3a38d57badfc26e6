"""Describes the accelerator that a value may have come from.

A value may have been computed there and moved back, so an accelerator belongs to the environment
of each assertion whose test or fixtures have used it.
"""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

from pytest_numgold.environment.fields import (
    CUPY_TF32,
    HAS_TF32,
    INDUCTOR_AUTOTUNES,
    TUNABLE_OP,
    TUNABLE_OP_TUNES,
    VARIABLE,
    XLA_AUTOTUNES,
    XLA_HOLDS_VALUE,
    Environment,
)
from pytest_numgold.runtime import gpus
from pytest_numgold.runtime.start import GPU_VARIABLES, MPS_VARIABLES, process_start
from pytest_numgold.runtime.variables import cuda_started, started_xla_backends

# NVIDIA's cards have TF32 from this major compute capability on.
_FIRST_WITH_TF32 = 8
# Any of these flags keeps XLA from choosing kernels by timing.
_STEADY_XLA = re.compile(
    r"--xla_gpu_(autotune_level=0|(deterministic_ops|exclude_nondeterministic_ops)(=true|=1)?)(\s|$)"
)


def accelerator_fields(devices: set[str]) -> Environment:
    """Return the fields of each accelerator that the running test has used.

    `devices` are the accelerators that hold the asserted arrays, if any do.
    """
    kinds = {device.partition(":")[0] for device in devices}
    used = gpus.used_gpus()
    fields: Environment = {}
    torch: Any = sys.modules.get("torch")
    if gpus.CUDA in used or ("cuda" in kinds and cuda_started() and gpus.CUPY not in used):
        kinds.add("cuda")
        fields |= _cuda(torch, devices)
    if "xpu" in kinds or gpus.XPU in used:
        kinds.add("xpu")
        fields["xpu"] = _names(map(torch.xpu.get_device_name, range(torch.xpu.device_count())))
    if "mps" in kinds or gpus.MPS in used:
        kinds.add("mps")
        fields |= _variables(MPS_VARIABLES)
    platforms = set(started_xla_backends()) - {"cpu"}
    if platforms and (gpus.JAX in used or not kinds.isdisjoint({"gpu", "tpu"})):
        kinds = (kinds - {"gpu"}) | platforms
        fields |= _jax(sys.modules["jax"], platforms, devices)
    is_cupys = "cupy" in sys.modules and "cuda" in kinds and not fields
    if gpus.CUPY in used or is_cupys:
        kinds.add("cuda")
        fields |= _cupy(sys.modules["cupy"])
    if "cuda" in kinds:
        fields |= _variables(GPU_VARIABLES) | _driver()
    if kinds:
        fields["value_held_on"] = "accelerator" if devices else "cpu"
    return fields | {"device": "+".join(sorted(kinds)) or "cpu"}


def _variables(names: Iterable[str]) -> Environment:
    return {VARIABLE + name: process_start().variables[name] for name in names}


def _cuda(torch: Any, devices: set[str]) -> Environment:
    """Return the fields of torch's CUDA or HIP, for the cards in use or else for all."""
    held = [int(device[5:]) for device in devices if device.startswith("cuda:")]
    cards = [*map(torch.cuda.get_device_properties, held or range(torch.cuda.device_count()))]
    fields: Environment = {
        "gpu": _names(_card(x.name, x.major, x.minor, x.multi_processor_count) for x in cards),
        HAS_TF32: _has_tf32(torch, cards),
        "cuda.version": torch.version.cuda or f"HIP {torch.version.hip}",
        "cudnn.version": _cudnn_version(torch),
    }
    for name, read in _cuda_getters(torch).items():
        with suppress(AttributeError, RuntimeError):  # a release or a build without it
            fields[name] = str(read())
    with suppress(AttributeError, RuntimeError):
        fields[TUNABLE_OP] = bool(torch.cuda.tunable.is_enabled())
        fields[TUNABLE_OP_TUNES] = fields[TUNABLE_OP] and torch.cuda.tunable.tuning_is_enabled()
    if torch.version.cuda:
        fields |= _cublas(torch.version.cuda.partition(".")[0])
    if triton := getattr(sys.modules.get("triton"), "__version__", None):
        fields["triton.version"] = str(triton)
    if "torch._inductor.runtime.triton_heuristics" in sys.modules:
        settings = sys.modules["torch._inductor.config"]
        fields[INDUCTOR_AUTOTUNES] = not getattr(settings, "deterministic", False)
    return fields


def _has_tf32(torch: Any, cards: list[Any]) -> bool:
    if hasattr(torch.cuda, "is_tf32_supported"):
        return bool(torch.cuda.is_tf32_supported())
    return not torch.version.hip and any(card.major >= _FIRST_WITH_TF32 for card in cards)


def _cudnn_version(torch: Any) -> str:
    with suppress(RuntimeError):
        return str(torch.backends.cudnn.version())
    # It raises once on a cuDNN that doesn't suit torch, and gives that one's version thereafter.
    with suppress(RuntimeError):
        return str(torch.backends.cudnn.version())
    return "unusable"


def _cuda_getters(torch: Any) -> dict[str, Callable[[], object]]:
    cuda = torch.backends.cuda
    split_k = (f"allow_{dtype}_reduced_precision_reduction_split_k" for dtype in ("fp16", "bf16"))
    return {
        "cuda.blas_library": lambda: cuda.preferred_blas_library().name,
        "cuda.linalg_library": lambda: cuda.preferred_linalg_library().name,
        "torch.attention.order": lambda: torch._C._get_sdp_priority_order(),
        "cudnn.depthwise_kernel": lambda: torch.backends.cudnn.depthwise_kernel,
        "miopen.immediate": lambda: torch.backends.miopen.immediate,
        "cublas.workspace": lambda: cuda.cublas_workspace_size(),
        "cublaslt.workspace": lambda: cuda.cublaslt_workspace_size(),
        **{f"cuda.matmul.{name}": partial(getattr, cuda.matmul, name) for name in split_k},
    }


@cache
def _cublas(toolkit: str) -> Environment:
    """Return the version of the loaded cuBLAS, which need not be the one torch was built with."""
    name = f"libcublas.so.{toolkit}"
    parts = [_ask(name, "cublasGetProperty", part) for part in range(3)]
    return {} if None in parts else {"cublas.version": ".".join(map(str, parts))}


@cache
def _driver() -> Environment:
    """Return the version of the driver, which compiles the kernels that come as PTX."""
    version = _ask("libcuda.so.1", "cuDriverGetVersion")
    return {"cuda.driver.version": f"{version // 1000}.{version % 1000 // 10}"} if version else {}


def _ask(library: str, function: str, *arguments: int) -> int | None:
    """Return the number that a loaded library's function writes to its last argument."""
    answer = ctypes.c_int()
    with suppress(OSError, AttributeError):
        shared = ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
        if getattr(shared, function)(*arguments, ctypes.byref(answer)) == 0:
            return answer.value
    return None


def _jax(jax: Any, platforms: set[str], holders: set[str]) -> Environment:
    devices = [device for platform in platforms for device in jax.devices(platform)]
    fields: Environment = {
        "jax.device": _names(device.device_kind for device in devices),
        "jax.platform.version": _names(device.client.platform_version for device in devices),
    }
    if any(device.platform == "gpu" for device in devices):
        # Read the flags as they are now, since a conftest is the usual place to set them.
        fields[XLA_AUTOTUNES] = not _STEADY_XLA.search(os.environ.get("XLA_FLAGS", ""))
        fields[XLA_HOLDS_VALUE] = "gpu" in holders
    if "cuda" in platforms:
        majors = (str(device.compute_capability).partition(".")[0] for device in devices)
        fields[HAS_TF32] = any(int(major) >= _FIRST_WITH_TF32 for major in majors)
    return fields


def _cupy(cupy: Any) -> Environment:
    runtime = cupy.cuda.runtime
    card = runtime.getDeviceProperties(runtime.getDevice())
    name = _card(card["name"].decode(), card["major"], card["minor"], card["multiProcessorCount"])
    fields: Environment = {"cupy.device": name, "cupy.cuda.version": runtime.runtimeGetVersion()}
    # Read the variable as it is now, since a conftest is the usual place to set it.
    wants_tf32 = os.environ.get("CUPY_TF32", "0") not in ("", "0")
    fields[CUPY_TF32] = wants_tf32 and card["major"] >= _FIRST_WITH_TF32
    for kind in ("elementwise", "reduction", "routine"):
        with suppress(AttributeError):
            read = getattr(cupy._core, f"get_{kind}_accelerators")
            fields[f"cupy.{kind}_accelerators"] = str(read())
    return fields


def _card(name: str, major: int, minor: int, multiprocessors: int) -> str:
    return f"{name} (capability {major}.{minor}, {multiprocessors} multiprocessors)"


def _names(names: Any) -> str:
    return "; ".join(sorted(set(names)))


def gpu_health(environment: Environment) -> list[str]:
    """Return a line for each card. Off a GPU, or without nvidia-ml-py, there are none.

    Call it in the process that failed. NVML numbers the cards in its own way, so all are given.
    """
    if "cuda" not in str(environment.get("device")):
        return []
    try:
        nvml: Any = import_module("pynvml")
    except ImportError:
        return []
    try:
        nvml.nvmlInit()
        try:
            return [_card_line(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:
        return []


def _card_line(nvml: Any, index: int) -> str:
    def ask(function: str, *arguments: int) -> object:
        try:
            return getattr(nvml, function)(nvml.nvmlDeviceGetHandleByIndex(index), *arguments)
        except (nvml.NVMLError, AttributeError):  # this card, or this NVML, has no such reading
            return None

    name = ask("nvmlDeviceGetName")
    heat = ask("nvmlDeviceGetTemperature", nvml.NVML_TEMPERATURE_GPU)
    corrected, uncorrected = (
        ask("nvmlDeviceGetTotalEccErrors", kind, nvml.NVML_VOLATILE_ECC)
        for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    temperature = "no temperature" if heat is None else f"{heat} C"
    errors = (
        f"{corrected} corrected and {uncorrected} uncorrected ECC errors since its driver loaded"
    )
    if corrected is None or uncorrected is None:
        errors = "no ECC counts"
    return f"GPU {index} ({name or 'unknown'}): {temperature}, {errors}"
