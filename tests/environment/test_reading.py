import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_numgold.environment.matching import differing_fields, drift, is_upgrade
from pytest_numgold.environment.reading import blas_behind, read_environment
from support import NEEDS_OPENBLAS


@contextmanager
def switched(setter, on, off):
    setter(on)
    try:
        yield
    finally:
        setter(off)


def attribute(owner, name, value):
    return switched(lambda x: setattr(owner, name, x), value, getattr(owner, name))


SWITCHES = {
    "autocast.cpu": lambda: torch.autocast("cpu"),
    "torch.attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "mkldnn.enabled": lambda: attribute(torch.backends.mkldnn, "enabled", False),
    "torch.opt_einsum": lambda: attribute(
        import_module("torch.backends.opt_einsum"), "enabled", False
    ),
    "torch.mha_fastpath": lambda: switched(torch.backends.mha.set_fastpath_enabled, False, True),
    "torch.attention.reduced_precision": lambda: switched(
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp, True, False
    ),
    "torch.compile.disable": lambda: attribute(
        import_module("torch._dynamo.config"), "disable", True
    ),
    "flush_to_zero": lambda: switched(torch.set_flush_denormal, True, False),
    "torch.deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "cuda.matmul.fp32_precision": lambda: attribute(
        torch.backends.cuda.matmul, "fp32_precision", "tf32"
    ),
}
FIRST_RELEASES = {"torch.attention.reduced_precision": "2.5", "cuda.matmul.fp32_precision": "2.9"}


@pytest.mark.parametrize("field", SWITCHES)
def test_each_switch_changes_its_field(field):
    if torch.__version__ < FIRST_RELEASES.get(field, "2"):
        pytest.skip("this torch has no such switch")
    if field == "torch.opt_einsum":
        pytest.importorskip("opt_einsum")
    switch = SWITCHES[field]()
    before = read_environment()
    with switch:
        assert differing_fields(before, read_environment()) == [field]
    assert not differing_fields(before, read_environment())


def test_the_switches_of_jax_and_numba():
    """In another process, since their pools would stay in this one."""
    source = """
import jax, numba
from pytest_numgold.environment.matching import differing_fields
from pytest_numgold.environment.reading import read_environment
before = read_environment()
numba.config.DISABLE_JIT = 1
with jax.disable_jit(), jax.threefry_partitionable(False), jax.default_matmul_precision("highest"):
    print(*sorted(differing_fields(before, read_environment())))
"""
    if not (find_spec("jax") and find_spec("numba")):
        pytest.skip("needs JAX and numba")
    assert subprocess.check_output([sys.executable, "-c", source], text=True).split() == [
        *("jax.disable_jit", "jax.matmul_precision", "jax.threefry_partitionable"),
        "numba.disable_jit",
    ]


@NEEDS_OPENBLAS
def test_the_blas_is_the_one_that_a_library_links():
    assert read_environment()["numpy.blas"] == "openblas"
    assert blas_behind(np._core._multiarray_umath.__file__) == "openblas"
    assert blas_behind(np.random.mtrand.__file__) is None


def test_a_swapped_blas_is_named_first_and_keeps_its_own_record():
    openblas = read_environment() | {"numpy.blas": "openblas", "libc.version": "1"}
    mkl = openblas | {"numpy.blas": "mkl", "libc.version": "2"}
    assert drift(openblas, mkl)[0] == ("numpy.blas", "openblas", "mkl")
    assert not is_upgrade(openblas, mkl)
