import pytest

from pytest_numgold.environment.suspects import tf32_suspects, unseen_cause_advice

CPU = {"device": "cpu", "cudnn.conv.fp32_precision": "tf32", "mkldnn.matmul.fp32_precision": "tf32"}
GPU = CPU | {"device": "cuda", "gpu": "A"}
MATMUL = {"cuda.matmul.fp32_precision": "tf32"}
JAX = {"device": "cuda", "jax.device": "A", "jax.matmul_precision": "default"}


@pytest.mark.parametrize(
    ("environment", "reference", "error", "switches"),
    [
        (GPU, CPU, 3e-4, ["cudnn.conv"]),
        (GPU, None, 3e-4, ["cudnn.conv"]),
        (GPU, GPU | {"gpu": "B"}, 3e-4, ["cudnn.conv"]),
        (GPU, GPU, 3e-4, []),
        (GPU | MATMUL, GPU, 3e-4, ["cuda.matmul"]),
        (GPU, CPU, 0.3, []),
        (GPU, CPU, 1e-7, []),
        (CPU, None, 3e-4, []),
        (CPU | {"cpu.has_tf32": True}, None, 3e-4, ["mkldnn.matmul"]),
        (JAX, CPU, 3e-4, ["jax_default_matmul_precision"]),
        (JAX | {"jax.matmul_precision": "highest"}, CPU, 3e-4, []),
    ],
)
def test_tf32_is_suspected_only_where_it_can_explain_the_error(
    environment, reference, error, switches
):
    assert tf32_suspects(environment, reference, [error]) == switches


def test_a_few_ulps_point_to_what_the_environment_may_lack():
    [advice] = unseen_cause_advice(CPU, [1, 3])
    assert "golden_packages" in advice and "pytest_numgold_environment" in advice
    assert unseen_cause_advice(CPU, [1, 5000]) == unseen_cause_advice(CPU, []) == []
