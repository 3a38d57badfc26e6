"""Stands in for started CUDA cards. As a plugin, `-p faked_cuda`, it lasts for the whole run."""

from types import SimpleNamespace

import pytest
import torch


def start_cuda(patch, names="A", major=9):
    cards = [
        SimpleNamespace(name=x, major=major, minor=0, multi_processor_count=132) for x in names
    ]
    patch.setattr(torch.cuda, "is_initialized", lambda: True)
    patch.setattr(torch.cuda, "device_count", lambda: len(cards))
    patch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    patch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)
    patch.setattr(torch.cuda, "get_rng_state_all", list)
    patch.setattr(torch.version, "cuda", "12.8")


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    start_cuda(patch)
    config.add_cleanup(patch.undo)
