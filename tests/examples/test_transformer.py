"""A small causal language model, in two precisions."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_numgold import assert_golden

VOCABULARY, WIDTH, HEADS = 48, 32, 4

pytestmark = [
    pytest.mark.golden(across="device"),
    pytest.mark.parametrize("dtype", ["float32", "bfloat16"]),
]


def fused(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def eager(query, key, value):
    scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ value


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = fused
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        heads = self.qkv(functional.layer_norm(x, [WIDTH])).unflatten(-1, (3, HEADS, -1))
        mixed = self.attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(functional.layer_norm(x, [WIDTH]))))


@pytest.fixture
def model(dtype, device):
    layers = nn.Embedding(VOCABULARY, WIDTH), Block(), nn.Linear(WIDTH, VOCABULARY, bias=False)
    model, rng = nn.Sequential(*layers), np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.data = torch.from_numpy(rng.normal(0, WIDTH**-0.5, parameter.shape))
    return model.to(device, getattr(torch, dtype))


@pytest.fixture
def tokens(device):
    return torch.from_numpy(np.random.default_rng(1).integers(VOCABULARY, size=(4, 17))).to(device)


def loss_of(model, tokens):
    logits = model(tokens[:, :-1])
    return functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


@pytest.mark.golden(across=["device", "attention"])
@pytest.mark.parametrize("attention", [fused, eager])
def test_logits(model, tokens, attention):
    model[1].attention = attention
    assert_golden(model(tokens), "logits")


@pytest.mark.deterministic
def test_gradients(model, tokens):
    loss_of(model, tokens).backward()
    assert_golden({name: parameter.grad for name, parameter in model.named_parameters()}, "grads")


@pytest.mark.deterministic
def test_training(model, tokens):
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(5):
        optimiser.zero_grad()
        loss = loss_of(model, tokens)
        loss.backward()
        optimiser.step()
        # In the model's dtype, whose rounding they carry.
        losses.append(loss.to(model[-1].weight.dtype))

    assert losses[-1] < losses[0]
    assert_golden(losses, "losses")
    assert_golden(model[-1].weight, "head")
