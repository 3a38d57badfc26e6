"""Reads everything in this process that can change a result's last bits, as flat fields.

Reading it imports no library, initialises no CUDA and starts no JAX backend.
"""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import numpy as np

from pytest_numgold.environment.accelerators import accelerator_fields
from pytest_numgold.environment.fields import (
    BLAS,
    CPU_HAS_TF32,
    NOW,
    PACKAGE,
    VARIABLE,
    Environment,
)
from pytest_numgold.environment.libraries import libraries_of
from pytest_numgold.environment.switches import library_switches
from pytest_numgold.runtime.fixed import numpy_blas
from pytest_numgold.runtime.pools import UNKNOWN_WIDTH, loaded_pools
from pytest_numgold.runtime.start import KERNEL_VARIABLES, Start, process_start
from pytest_numgold.runtime.variables import usable_cores

_CPUINFO_KEYS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "cpu")

# This names a BLAS with no pool to be seen, such as netlib's.
UNKNOWN = "unknown"


def read_environment(devices: Iterable[str] = (), project: Path | None = None) -> Environment:
    """Read the environment of a value whose arrays live on these `devices`.

    The versions of libraries need the root of the `project`, which is none of them.
    """
    fields = _software(process_start(), project, len(sys.modules)).copy()
    for pool in loaded_pools():
        fields[f"{pool.name}.threads"] = width = pool.read()
        if width == UNKNOWN_WIDTH:
            fields["cores"] = usable_cores()  # which such a pool is likely to go by
        if pool.is_openmp:
            fields[f"{pool.name}.dynamic"] = bool(pool.call("omp_get_dynamic"))
    fields["flush_to_zero"] = sys.float_info.min / 2 == 0
    fields |= library_switches()
    fields |= accelerator_fields(set(devices) - {"cpu"})
    return fields


@cache
def package_versions(names: tuple[str, ...]) -> Environment:
    """Return the fields of the distributions that `golden_packages` names."""
    versions: Environment = {}
    for name in names:
        installed = next(iter(metadata.distributions(name=name)), None)
        versions[PACKAGE + name.lower()] = installed.version if installed else "not installed"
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
        BLAS: linked_blas(),
    }


def _cpu() -> str:
    """Name the CPU by vendor, family and model, since a brand may be just "AMD EPYC"."""
    if sys.platform == "darwin":
        import subprocess

        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if sys.platform != "linux":
        return platform.processor()
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    info = {key.strip(): value for key, _, value in (x.partition(":") for x in first.splitlines())}
    return " ".join(info[key].strip() for key in _CPUINFO_KEYS if key in info)


@lru_cache(maxsize=2)
def _software(start: Start, project: Path | None, module_count: int) -> Environment:
    """Return the fields that change only with an import. `module_count` is the cache's key."""
    fields = _machine() | _variables(start)
    if project:
        fields |= libraries_of(start, project).fields()
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "backends"):
        fields["torch.dispatch"] = torch.backends.cpu.get_cpu_capability()
        # oneDNN computes in TF32 only with this instruction set, and ignores the switch otherwise.
        fields[CPU_HAS_TF32] = getattr(torch.cpu, "_is_amx_fp16_supported", lambda: False)()
    for pool in loaded_pools():
        library = pool.library
        if library and not pool.is_openmp:
            fields[f"{pool.name}.version"] = f"{library.internal_api} {library.version}"
            fields[f"{pool.name}.dispatch"] = str(getattr(library, "architecture", ""))
    return fields


@lru_cache(maxsize=2)
def _variables(start: Start) -> Environment:
    values = {VARIABLE + name: start.variables[name] for name in KERNEL_VARIABLES}
    values |= {NOW + VARIABLE + name: value for name, value in start.changed_variables().items()}
    return {name: _without_paths(value) for name, value in values.items()}


def _without_paths(text: str) -> str:
    """Drop the words that hold a path, which differs between machines and moves no bit."""
    return " ".join(word for word in text.split() if "/" not in word)


@cache
def linked_blas() -> str:
    """Name the BLAS that NumPy uses. Which others are loaded depends on the tests so far."""
    pools = [x for x in loaded_pools() if x.library and x.library.user_api == "blas"]
    if sys.platform == "win32":
        # There a library doesn't lead to the symbols of those that it links.
        names = {pool.name: str(pool.library.internal_api) for pool in pools}
        return names.get("numpy.blas") or names.get("system.blas", UNKNOWN)
    preloaded = re.findall(r"[^\s:]+", os.environ.get("LD_PRELOAD", ""))
    extension = import_module("numpy._core._multiarray_umath").__file__
    for file in (*preloaded, extension):
        if blas := blas_behind(str(file)):
            return blas
    return UNKNOWN


def blas_behind(file: str) -> str | None:
    """Name the BLAS that a loaded shared library is, or links."""
    with suppress(OSError):
        shared = ctypes.CDLL(file, mode=os.RTLD_NOLOAD)
        for library in (x.library for x in loaded_pools() if x.library and not x.is_openmp):
            if any(hasattr(shared, symbol) for symbol in library.check_symbols):
                return str(library.internal_api)
    return None
