"""XLA fixes its thread pool as it starts, so each further width runs in a fresh process."""

import math

import numpy as np
import pytest

from pytest_numgold import assert_golden

jax = pytest.importorskip("jax")


@pytest.fixture(autouse=True)
def _float64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


def test_sum():
    terms = (7919 * np.arange(10**6) % 1000003) / 1000003 - 0.5
    total = jax.numpy.asarray(terms).sum()

    assert float(total) == pytest.approx(math.fsum(terms), abs=1e-10)
    assert_golden(total)


def test_singular_values():
    matrix = np.random.default_rng(1).standard_normal((256, 256))
    assert_golden(jax.numpy.linalg.svd(matrix, compute_uv=False))
