"""The test file of models.py's scratch project: two tests of a pretrained language model."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from pytest_numgold import assert_golden

TOKENS = torch.arange(1000, 1128).reshape(4, 32)


def load():
    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def model():
    return load()


@torch.no_grad()
def test_logits(model):
    assert_golden(model(TOKENS).logits[:, -1])


def test_gradients(model):
    model.zero_grad()
    model(TOKENS, labels=TOKENS).loss.backward()
    assert_golden({name: x.grad for name, x in model.named_parameters() if "ln_" in name})


@torch.no_grad()
def test_weights(model):
    model.transformer.h[3].mlp.c_fc.weight[100, 200] += float(os.environ.get("CHANGE", 0))
    assert_golden(dict(model.named_parameters()), store="sketch")
