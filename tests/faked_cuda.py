"""Stands in for CUDA cards. As a plugin, `-p faked_cuda`, it lasts for the whole run."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

_PRODUCTS = (torch.Tensor.matmul, torch.nn.functional.linear)


def start_cuda(patch, names="A", major=9):
    """Start cards whose allocator keeps no count, so that every test seems to use them."""
    cards = [
        SimpleNamespace(name=x, major=major, minor=0, multi_processor_count=132) for x in names
    ]
    patch.setattr(torch.cuda, "is_initialized", lambda: True)
    patch.setattr(torch.cuda, "device_count", lambda: len(cards))
    patch.setattr(torch.cuda, "get_device_properties", lambda index=0: cards[index or 0])
    patch.setattr(torch.cuda, "is_tf32_supported", lambda: major >= 8, raising=False)
    patch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda index: {})
    patch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)
    patch.setattr(torch.cuda, "get_rng_state_all", list)
    patch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    patch.setattr(torch.cuda, "empty_cache", lambda: None)
    patch.setattr(torch.version, "cuda", "12.8")


class Card(torch.overrides.TorchFunctionMode):
    """It starts at its first use, and computes on the CPU from then on.

    It counts its allocations, has TF32 and a generator of its own, and adds in no fixed order.
    """

    allocations = draws = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = list(map(self._moved, args)), dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = self._moved(kwargs["device"])
        if function is torch.Tensor.cuda:
            self.allocations += 1
            return args[0]
        if not self.allocations:
            return function(*args, **kwargs)
        if self._uses_tf32(function) and args[0].dtype == torch.float32:
            # float16 has as many bits, and the gradient passes as if nothing was rounded.
            args[:2] = [x + (x.half().float() - x).detach() for x in args[:2]]
        if function is torch.nn.functional.dropout:
            self.draws += 1
            torch.rand(1)
        if function is torch.Tensor.index_add_ and not torch.are_deterministic_algorithms_enabled():
            return _shuffled_add(*args)
        return function(*args, **kwargs)

    def _moved(self, argument):
        is_cuda = isinstance(argument, str | torch.device) and str(argument).startswith("cuda")
        self.allocations += is_cuda
        return "cpu" if is_cuda else argument

    def _uses_tf32(self, function):
        if function is torch.conv2d:
            return torch.backends.cudnn.allow_tf32
        return function in _PRODUCTS and torch.backends.cuda.matmul.allow_tf32


def _add_in_any_order(total, axis, index, terms):
    order = torch.from_numpy(np.random.default_rng().permutation(len(index)))
    return total.index_add(axis, index[order], terms[order])


# As an operator of its own, it varies when it is run again on the same inputs.
atomic_add = torch.library.custom_op(
    "faked::index_add",
    _add_in_any_order,
    mutates_args=(),
    schema="(Tensor total, int axis, Tensor index, Tensor terms) -> Tensor",
)


def _shuffled_add(total, axis, index, terms):
    return total.copy_(atomic_add(total, axis, index, terms))


@contextmanager
def faked_card():
    with pytest.MonkeyPatch.context() as patch, Card() as card:
        start_cuda(patch)

        def statistics(index):
            return {"allocated_bytes": {"all": {"allocated": card.allocations}}}

        generator = SimpleNamespace(initial_seed=int, get_offset=lambda: card.draws)
        patch.setattr(torch.cuda, "is_initialized", lambda: card.allocations > 0)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "_lazy_init", lambda: None)
        patch.setattr(torch.cuda, "memory_stats_as_nested_dict", statistics)
        patch.setattr(torch.cuda, "default_generators", (generator,))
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
