import numpy as np
import pytest
import torch

from pytest_numgold import assert_golden


@pytest.mark.golden(across="device")
def test_matrix_product(device):
    # NumPy's generator gives the same numbers on every processor; torch.randn doesn't.
    a, b = np.random.default_rng(0).standard_normal((2, 32, 4096), dtype=np.float32)
    assert_golden(torch.tensor(a, device=device) @ torch.tensor(b, device=device).T)


def test_singular_values():
    matrix = np.random.default_rng(1).standard_normal((256, 256))
    assert_golden(np.linalg.svd(matrix, compute_uv=False))
