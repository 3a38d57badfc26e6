"""A golden from a CPU allows for TF32 where a GPU computes in it, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from faked_cuda import faked_card
from recording import TORCH, Recording
from torch import nn

from pytest_numgold.environment.matching import tf32_extent
from pytest_numgold.runtime.tf32 import JaxTf32, TorchTf32, convolutions_seen
from support import normal

GPU = {"device": "cuda", "cuda.version": "12.8", "cudnn.conv.fp32_precision": "tf32"}
PRODUCTS = GPU | {"cuda.matmul.fp32_precision": "tf32"}
JAX = {"device": "cuda", "jax.device": "A", "jax.matmul_precision": "default"}


@pytest.mark.parametrize(
    ("environment", "extent"),
    [
        (GPU, "convolutions"),
        (PRODUCTS, "products"),
        (JAX, "products"),
        (JAX | {"jax.matmul_precision": "highest", "cudnn.conv.fp32_precision": "tf32"}, None),
        (PRODUCTS | {"device": "cpu"}, None),
        (PRODUCTS | {"gpu.has_tf32": False}, None),
        (PRODUCTS | {"$NVIDIA_TF32_OVERRIDE": "0"}, None),
        (GPU | {"cudnn.enabled": False}, None),
        ({"device": "cuda", "cupy.tf32": True}, None),
    ],
)
def test_where_tf32_is_really_on(environment, extent):
    assert tf32_extent(environment) == extent


def network(has_convolution, device="cpu", factor=1):
    torch.manual_seed(0)
    first = nn.Conv2d(8, 8, 3, padding=1) if has_convolution else nn.Identity()
    model = nn.Sequential(first, nn.Tanh(), nn.Flatten(), nn.Linear(512, 16))
    output = model(torch.randn(4, 8, 8, 8, device=device)) * factor
    output.square().sum().backward()
    return {"output": output.detach()} | {x: y.grad for x, y in model.named_parameters()}


def on_a_card(*arguments, in_products=False, **options):
    with faked_card():
        torch.backends.cuda.matmul.allow_tf32 = in_products
        return network(*arguments, "cuda", **options)


def test_a_convolution_passes_only_where_tf32_is_on_and_a_bug_still_fails(tmp_path):
    golden = Recording(tmp_path, lambda _: network(True), fields=TORCH)
    right = on_a_card(True)
    assert golden.check(right, "b", fields=GPU).allows_tf32
    assert golden.passes(right, GPU) and not golden.passes(right)
    assert not golden.passes(right, GPU | {"gpu.has_tf32": False})
    assert not golden.passes(on_a_card(True, factor=1.005), GPU)


def test_products_get_no_allowance_from_the_switch_for_convolutions(tmp_path):
    golden = Recording(tmp_path, lambda _: network(False), fields=TORCH)
    rounded = on_a_card(False, in_products=True)
    assert golden.passes(rounded, PRODUCTS) and not golden.passes(rounded, GPU)
    assert not golden.check(network(False), "b", fields=GPU).allows_tf32


def test_what_has_no_product_gets_no_allowance(tmp_path):
    golden = Recording(tmp_path, lambda _: torch.tensor(normal(99)).exp(), fields=TORCH)
    assert [array.tf32 for array in golden.entry.arrays] == [{}]


def test_a_chaotic_run_keeps_tighter_limits_for_its_first_steps(tmp_path):
    def path(_):
        weights, states = torch.tensor(normal(16, 16)), [torch.tensor(normal(2, 16))]
        for _ in range(150):
            states.append((states[-1] @ weights).tanh())
        return torch.stack(states)

    golden = Recording(tmp_path, path, fields=TORCH)
    with TorchTf32(in_products=True):
        rounded = path(1)
    assert golden.passes(rounded, PRODUCTS) and not golden.passes(rounded * 2, PRODUCTS)
    [array] = golden.entry.arrays
    assert array.tf32["products"].growth.atols[0] < array.tf32["products"].atol / 10


def error(probed, plain):
    return float(abs(probed - plain).max() / abs(plain).max())


@pytest.mark.parametrize(
    ("layer", "shape", "is_cudnns"),
    [
        (nn.Conv1d(32, 8, 3), (2, 32, 9), True),
        (nn.ConvTranspose2d(32, 8, 3), (2, 32, 5, 5), True),
        (nn.LSTM(32, 8), (5, 2, 32), True),
        (nn.GRU(32, 8), (5, 2, 32), True),
        (nn.Linear(32, 8), (5, 32), False),
        (nn.TransformerEncoderLayer(32, 2, 32, 0).eval(), (5, 2, 32), False),
    ],
)
@pytest.mark.parametrize("in_products", [False, True])
def test_the_layers_that_each_switch_reaches(layer, shape, is_cudnns, in_products):
    def run():
        output = layer(torch.tensor(normal(*shape)))
        return (output[0] if isinstance(output, tuple) else output).detach()

    convolutions_seen.clear()
    with TorchTf32(in_products=in_products):
        probed = run()
    assert (1e-5 < error(probed, run()) < 2e-3) == (is_cudnns or in_products)
    assert bool(convolutions_seen) == is_cudnns


def test_a_mask_and_an_addend_keep_their_bits():
    addend = torch.tensor(normal(4, 4))
    mask = torch.full((4, 4), torch.finfo(torch.float32).min)
    with TorchTf32(in_products=True):
        assert torch.addmm(addend, torch.zeros(4, 4), addend).equal(addend)
        assert (mask @ torch.eye(4)).equal(mask)


@pytest.mark.parametrize("precision", [None, "highest"])
def test_jax_is_rounded_also_when_compiled_and_differentiated(precision):
    a = normal(32, 32)
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(jnp.matmul(x, a, precision=precision)).sum()))
    plain = gradient(a)
    with JaxTf32():
        probed = gradient(a)
    assert (1e-5 < error(probed, plain) < 1e-2) == (precision is None)
    assert np.array_equal(gradient(a), plain)
