"""What NVML knows of each GPU's health, for a failure that looks like corruption."""

from importlib import import_module
from typing import Any

from pytest_numgold.environment.record import Environment


def gpu_health(environment: Environment) -> list[str]:
    """A line for each card; none off a GPU, or without nvidia-ml-py and its driver.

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
