from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_numgold.environment.matching import differing_fields
from pytest_numgold.environment.reading import read_environment


@contextmanager
def switched(setter, on, off):
    setter(on)
    try:
        yield
    finally:
        setter(off)


def attribute(owner, name, value):
    return switched(lambda x: setattr(owner, name, x), value, getattr(owner, name))


SWITCHES = {
    "autocast.cpu": lambda: torch.autocast("cpu"),
    "torch.attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "mkldnn.enabled": lambda: attribute(torch.backends.mkldnn, "enabled", False),
    "torch.opt_einsum": lambda: attribute(torch.backends.opt_einsum, "enabled", False),
    "flush_to_zero": lambda: switched(torch.set_flush_denormal, True, False),
    "torch.deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "cuda.matmul.fp32_precision": lambda: attribute(
        torch.backends.cuda.matmul, "fp32_precision", "tf32"
    ),
}


@pytest.mark.parametrize("field", SWITCHES)
def test_each_switch_changes_its_field(field):
    before = read_environment()
    with SWITCHES[field]():
        assert differing_fields(before, read_environment()) == [field]
    assert not differing_fields(before, read_environment())


def test_a_started_gpu_is_part_of_every_value(monkeypatch):
    cards = [
        SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=132) for name in "AB"
    ]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.version, "cuda", "12.8")

    held, moved = read_environment(["cuda:1"]), read_environment(["cpu"])

    assert (held["device"], held["cuda.version"]) == ("cuda", "12.8")
    assert held["gpu"] == "B (capability 9.0, 132 multiprocessors)"
    assert (moved["device"], moved["gpu"].count("multiprocessors")) == ("cuda", 2)
