"""Everything in this process that can change a result's last bits, as flat fields.

Reading it imports no library, initialises no CUDA and starts no JAX backend.
"""

import os
import platform
import sys
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path

import numpy as np

from pytest_numgold.environment.accelerators import accelerator_fields
from pytest_numgold.environment.record import Environment
from pytest_numgold.environment.switches import torch_switches
from pytest_numgold.runtime.pools import loaded_pools, numpy_blas

_LIBRARIES = ("numpy", "scipy", "torch", "jax", "jaxlib", "numba", "sklearn", "pandas", "cupy")
_VARIABLES = (
    "DNNL_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "GLIBC_TUNABLES",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NUMBA_CPU_NAME",
    "NVIDIA_TF32_OVERRIDE",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_L2_SIZE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "XLA_FLAGS",
)
_CPUINFO_KEYS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "cpu")


def read_environment(devices: Iterable[str] = ()) -> Environment:
    """`devices` are where the asserted arrays live."""
    fields = _machine() | _libraries(len(sys.modules))
    for pool in loaded_pools():
        fields[f"{pool.name}.threads"] = pool.read()
        if pool.is_openmp:
            fields[f"{pool.name}.dynamic"] = bool(pool.call("omp_get_dynamic"))
    fields["flush_to_zero"] = sys.float_info.min / 2 == 0
    if hasattr(torch := sys.modules.get("torch"), "backends"):
        fields |= torch_switches(torch)
    return fields | accelerator_fields(set(devices) - {"cpu"})


@cache
def package_versions(names: tuple[str, ...]) -> Environment:
    versions: Environment = {}
    for name in names:
        installed = next(iter(metadata.distributions(name=name)), None)
        versions[f"package.{name.lower()}"] = installed.version if installed else "not installed"
    return versions


@cache
def _machine() -> Environment:
    targets = np.lib.introspect.opt_func_info().values()
    dispatch = {loop["current"] for loops in targets for loop in loops.values()}
    return {
        "os": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu(),
        "libc.version": " ".join(platform.libc_ver()).strip() or platform.mac_ver()[0],
        "python.version": f"{sys.version_info.major}.{sys.version_info.minor}",
        "numpy.dispatch": " ".join(sorted(dispatch)),
        "numpy.built_for": numpy_blas(),
    }


def _cpu() -> str:
    """Vendor, family and model, since a marketing name may be just "AMD EPYC"."""
    if sys.platform == "darwin":
        import subprocess

        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if sys.platform != "linux":
        return platform.processor()
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    info = {key.strip(): value for key, _, value in (x.partition(":") for x in first.splitlines())}
    return " ".join(info[key].strip() for key in _CPUINFO_KEYS if key in info)


@lru_cache(maxsize=1)
def _libraries(module_count: int) -> Environment:
    fields: Environment = dict(_variables())
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            fields[f"{name}.version"] = str(version)
    if "torch.version" in fields:
        fields["torch.dispatch"] = sys.modules["torch"].backends.cpu.get_cpu_capability()
    for pool in loaded_pools():
        if (library := pool.library) and not pool.is_openmp:
            fields[f"{pool.name}.version"] = f"{library.internal_api} {library.version}"
            fields[f"{pool.name}.dispatch"] = str(getattr(library, "architecture", ""))
    return fields


@cache
def _variables() -> Environment:
    """Read once, like the libraries do. Words that name a path are left out."""
    return {
        f"${name}": " ".join(word for word in os.environ.get(name, "").split() if "/" not in word)
        for name in _VARIABLES
    }
