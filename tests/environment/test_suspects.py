import sys
from types import ModuleType

import pytest
import scipy

from pytest_numgold.compare.differences import Difference
from pytest_numgold.environment.matching import drift
from pytest_numgold.environment.suspects import by_suspicion
from pytest_numgold.report.failure import tf32_lines

CPU = {"device": "cpu", "cudnn.conv.fp32_precision": "tf32", "mkldnn.matmul.fp32_precision": "tf32"}
GPU = CPU | {"device": "cuda", "gpu": "A", "cuda.version": "12.8"}
MATMUL = {"cuda.matmul.fp32_precision": "tf32"}
JAX = {"device": "cuda", "jax.device": "A", "jax.matmul_precision": "default"}


@pytest.mark.parametrize(
    ("environment", "reference", "error", "switches"),
    [
        (GPU, CPU, 3e-4, ["cudnn.conv"]),
        (GPU, None, 3e-4, ["cudnn.conv"]),
        (GPU, GPU | {"gpu": "B"}, 3e-4, ["cudnn.conv"]),
        (GPU, GPU, 3e-4, []),
        (GPU | MATMUL, GPU | dict.fromkeys(MATMUL, "ieee"), 3e-4, ["cuda.matmul"]),
        (GPU, CPU, 0.3, ["cudnn.conv"]),
        (CPU, None, 3e-4, []),
        (CPU | {"cpu.has_tf32": True}, None, 3e-4, ["mkldnn.matmul"]),
        (CPU | {"cpu.has_tf32": True}, CPU | {"cpu.has_tf32": False}, 3e-4, ["mkldnn.matmul"]),
        (JAX, CPU, 3e-4, ["jax_default_matmul_precision"]),
        (JAX | {"jax.matmul_precision": "highest"}, CPU, 3e-4, []),
    ],
)
def test_tf32_is_named_only_where_it_is_newly_on(environment, reference, error, switches):
    found = Difference("", "float32", (9,), magnitude=2.0, beyond=9, largest_error=2 * error)
    lines = tf32_lines(environment, [found], reference and drift(reference, environment))
    assert [line.partition(",")[0] for line in lines] == [f"TF32 is on for {x}" for x in switches]
    assert all(("tol=2e-3" in line) == (error < 2e-3) for line in lines)


def test_the_machine_leads_and_then_the_library_that_the_project_uses(monkeypatch, tmp_path):
    for number in range(200):
        module = ModuleType(f"solver{number}")
        module.__file__, module.scipy = str(tmp_path / f"solver{number}.py"), scipy
        monkeypatch.setitem(sys.modules, module.__name__, module)
    names = ["numba.version", "polars.version", "scipy.version", "width"]
    ranked = by_suspicion([(name, "1", "2") for name in names])
    assert [name for name, _, _ in ranked[:2]] == ["width", "scipy.version"]
