"""The accelerator that a value may have come from.

Once a process has started one, any value may have been computed there and moved back, so the
accelerator belongs to the environment of every later assertion.
"""

import os
import sys
from typing import Any

from pytest_numgold.environment.record import Environment
from pytest_numgold.runtime.variables import cuda_started, started_xla_backends


def accelerator_fields(devices: set[str]) -> Environment:
    """`devices` are the accelerators that hold the asserted arrays, if any do."""
    kinds = {device.partition(":")[0] for device in devices}
    fields: Environment = {}
    torch: Any = sys.modules.get("torch")
    if cuda_started():
        kinds.add("cuda")
        fields |= _cuda(torch, devices)
    if hasattr(torch, "xpu") and torch.xpu.is_initialized():
        kinds.add("xpu")
        fields["xpu"] = _names(map(torch.xpu.get_device_name, range(torch.xpu.device_count())))
    if platforms := set(started_xla_backends()) - {"cpu"}:
        kinds = (kinds - {"gpu"}) | platforms
        fields |= _jax(sys.modules["jax"], platforms)
    if "cupy" in sys.modules and (cupy_fields := _cupy(sys.modules["cupy"])):
        kinds.add("cuda")
        fields |= cupy_fields
    if kinds:
        fields["value_held_on"] = "accelerator" if devices else "cpu"
    return fields | {"device": "+".join(sorted(kinds)) or "cpu"}


def _cuda(torch: Any, devices: set[str]) -> Environment:
    held = [int(device[5:]) for device in devices if device.startswith("cuda:")]
    cards = map(torch.cuda.get_device_properties, held or range(torch.cuda.device_count()))
    return {
        "gpu": _names(_card(x.name, x.major, x.minor, x.multi_processor_count) for x in cards),
        "cuda.version": torch.version.cuda or f"HIP {torch.version.hip}",
        "cudnn.version": str(torch.backends.cudnn.version()),
        "$CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""),
    }


def _jax(jax: Any, platforms: set[str]) -> Environment:
    devices = [device for platform in platforms for device in jax.devices(platform)]
    return {
        "jax.device": _names(device.device_kind for device in devices),
        "jax.platform.version": _names(device.client.platform_version for device in devices),
    }


def _cupy(cupy: Any) -> Environment:
    # Before the driver starts, this fails and starts nothing.
    try:
        if not cupy.cuda.driver.ctxGetCurrent():
            return {}
    except RuntimeError:
        return {}
    runtime = cupy.cuda.runtime
    card = runtime.getDeviceProperties(runtime.getDevice())
    name = _card(card["name"].decode(), card["major"], card["minor"], card["multiProcessorCount"])
    return {"cupy.device": name, "cupy.cuda.version": runtime.runtimeGetVersion()}


def _card(name: str, major: int, minor: int, multiprocessors: int) -> str:
    return f"{name} (capability {major}.{minor}, {multiprocessors} multiprocessors)"


def _names(names: Any) -> str:
    return "; ".join(sorted(set(names)))
