"""Stands in for CUDA cards. As a plugin, `-p faked_cuda`, it lasts for the whole run."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch


def start_cuda(patch, names="A", major=9):
    cards = [
        SimpleNamespace(name=x, major=major, minor=0, multi_processor_count=132) for x in names
    ]
    patch.setattr(torch.cuda, "is_initialized", lambda: True)
    patch.setattr(torch.cuda, "device_count", lambda: len(cards))
    patch.setattr(torch.cuda, "get_device_properties", lambda index=0: cards[index or 0])
    patch.setattr(torch.cuda, "is_tf32_supported", lambda: major >= 8, raising=False)
    patch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)
    patch.setattr(torch.cuda, "get_rng_state_all", list)
    patch.setattr(torch.cuda, "empty_cache", lambda: None)
    patch.setattr(torch.version, "cuda", "12.8")


class Card(torch.overrides.TorchFunctionMode):
    """It starts at its first use, computes on the CPU, has TF32, and adds in no fixed order."""

    is_started = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = list(map(self._moved, args)), dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = self._moved(kwargs["device"])
        if function is torch.Tensor.cuda:
            self.is_started = True
            return args[0]
        if self.is_started and function is torch.Tensor.matmul and self._uses_tf32(args[0]):
            args = [x.half().float() for x in args]
        if function is torch.Tensor.index_add_ and not torch.are_deterministic_algorithms_enabled():
            generator = torch.Generator()
            generator.seed()
            order = torch.randperm(len(args[2]), generator=generator)
            args[2:] = args[2][order], args[3][order]
        return function(*args, **kwargs)

    def _moved(self, argument):
        is_cuda = isinstance(argument, str | torch.device) and str(argument).startswith("cuda")
        self.is_started |= is_cuda
        return "cpu" if is_cuda else argument

    def _uses_tf32(self, tensor):
        return tensor.dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32


@contextmanager
def faked_card():
    with pytest.MonkeyPatch.context() as patch, Card() as card:
        start_cuda(patch)
        patch.setattr(torch.cuda, "is_initialized", lambda: card.is_started)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "_lazy_init", lambda: None)
        # torch 2.10 finds the module through a device, which the card turns into the CPU.
        for module in (torch.cuda, torch.cpu):
            patch.setattr(module, "get_rng_state", lambda *_: torch.get_rng_state(), raising=False)
            patch.setattr(module, "set_rng_state", lambda *_: None, raising=False)
        yield
    torch.backends.cuda.matmul.allow_tf32 = False


def pytest_configure(config):
    card = faked_card()
    card.__enter__()
    config.add_cleanup(lambda: card.__exit__(None, None, None))
