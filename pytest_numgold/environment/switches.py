"""Reads the switches of loaded libraries that choose kernels or precision."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any

from pytest_numgold.environment.fields import Environment

Getters = dict[str, Callable[[], Any]]

_FLAGS = {
    "mkldnn": ["enabled", "deterministic"],
    "cudnn": ["enabled", "deterministic", "benchmark"],
    "cuda.matmul": [
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_accumulation",
    ],
}
_FLOAT32_OPERATIONS = (
    *("cuda.matmul", "cudnn.conv", "cudnn.rnn"),
    *("mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"),
)
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")
# These attributes go by the module that holds them, and then by the name of their field.
_SETTINGS = {
    "numba.core.config": {"numba.disable_jit": "DISABLE_JIT"},
    "torch._dynamo.config": {"torch.compile.disable": "disable"},
    "jax": {
        "jax.disable_jit": "config.jax_disable_jit",
        "jax.enable_x64": "config.jax_enable_x64",
        "jax.matmul_precision": "config.jax_default_matmul_precision",
        "jax.threefry_partitionable": "config.jax_threefry_partitionable",
    },
}


def library_switches() -> Environment:
    return {name: read() for name, read in _loaded_getters(len(sys.modules)).items()}


@lru_cache(maxsize=1)
def _loaded_getters(module_count: int) -> Getters:
    """Return a getter for each switch that is loaded. `module_count` is the cache's key."""
    getters: Getters = {}
    torch = sys.modules.get("torch")
    if hasattr(torch, "backends"):
        getters |= _torch_getters(torch)
    for module, settings in _SETTINGS.items():
        for name, attribute in settings.items():
            read = partial(_setting, attrgetter(attribute), sys.modules.get(module))
            with suppress(AttributeError):  # not loaded, or a release without it
                read()
                getters[name] = read
    return getters


def _setting(read: Callable[[Any], object], module: Any) -> str | bool:
    value = read(module)
    return bool(value) if isinstance(value, int) else str(value or "default")


@cache
def _torch_getters(torch: Any) -> Getters:
    """Look up torch's getters once, since its backends resolve their attributes slowly."""
    attention = {x: getattr(torch.backends.cuda, f"{x}_sdp_enabled") for x in _ATTENTION_BACKENDS}
    einsum = import_module("torch.backends.opt_einsum")  # torch 2.4 loads it at the first einsum
    getters: Getters = {
        "torch.deterministic": torch.are_deterministic_algorithms_enabled,
        "torch.attention": lambda: " ".join([name for name, on in attention.items() if on()]),
        # Merely installing opt_einsum changes the order in which torch.einsum contracts.
        "torch.opt_einsum": lambda: str(einsum.strategy) if einsum.enabled else "off",
        "torch.mha_fastpath": torch.backends.mha.get_fastpath_enabled,
        "torch.attention.reduced_precision": getattr(
            torch.backends.cuda, "fp16_bf16_reduction_math_sdp_allowed", lambda: True
        ),
        "autocast.cpu": partial(_autocast, torch, "cpu"),
        "autocast.cuda": partial(_autocast, torch, "cuda"),
    }
    for owner, flags in _FLAGS.items():
        backend = attrgetter(owner)(torch.backends)
        getters |= {f"{owner}.{flag}": partial(getattr, backend, flag, False) for flag in flags}
    return getters | {f"{name}.fp32_precision": x for name, x in _precisions(torch).items()}


def _autocast(torch: Any, device: str) -> str:
    return str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else "off"


def _precisions(torch: Any) -> Getters:
    """Return a getter for the precision of each kind of float32 operation."""
    backends = torch.backends
    if hasattr(backends.cudnn, "conv"):
        # The older getters raise once a program has used these.
        return {x: partial(_precision, attrgetter(x)(backends)) for x in _FLOAT32_OPERATIONS}
    names = {"highest": "ieee", "high": "tf32", "medium": "bf16"}
    return {
        "cuda.matmul": lambda: "tf32" if backends.cuda.matmul.allow_tf32 else "ieee",
        "cudnn.conv": lambda: "tf32" if backends.cudnn.allow_tf32 else "ieee",
        "mkldnn.matmul": lambda: names[torch.get_float32_matmul_precision()],
    }


def _precision(operation: Any) -> str:
    precision: str = operation.fp32_precision
    return "ieee" if precision == "none" else precision
