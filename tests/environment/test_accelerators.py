"""Reading a GPU's environment and health, with stand-ins for the cards and their driver."""

import sys
from contextlib import nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import torch
from faked_cuda import faked_card, start_cuda

from pytest_numgold.compare.differences import Difference
from pytest_numgold.environment.accelerators import gpu_health
from pytest_numgold.environment.matching import (
    differing_fields,
    matches,
    tf32_switches,
    voids_bitwise,
)
from pytest_numgold.environment.reading import read_environment
from pytest_numgold.report.failure import unseen_cause_advice
from pytest_numgold.runtime.gpus import GpuUse, as_running_test
from support import ARRAY_TEST

ONE_ULP = Difference("", "float32", (), magnitude=1.0, largest_error=2.0**-23)


def test_a_gpu_that_was_used_is_part_of_every_value(monkeypatch):
    start_cuda(monkeypatch, "AB")
    held, moved = read_environment(["cuda:1"]), read_environment(["cpu"])
    assert (held["device"], held["cuda.version"]) == ("cuda", "12.8")
    assert held["gpu"] == "B (capability 9.0, 132 multiprocessors)"
    assert (moved["device"], moved["gpu"].count("multiprocessors")) == ("cuda", 2)


def test_the_scenarios_are_isolated_from_a_started_gpu(project, monkeypatch):
    start_cuda(monkeypatch)
    project.write(ARRAY_TEST).record("--widths", "1").expect("width 1 on cpu")


def test_a_started_gpu_gets_a_record_of_its_own(gpu_project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    gpu_project.write(ARRAY_TEST).record()
    start_cuda(monkeypatch)
    gpu_project.run("--add-goldens", ULPS=1).expect("device cpu -> cuda", passed=1)
    gpu_project.run(ULPS=1).expect("1 bitwise", passed=1)


@pytest.mark.parametrize(("major", "switches"), [(7, []), (8, ["cudnn.conv"])])
def test_only_newer_cards_have_tf32(monkeypatch, major, switches):
    start_cuda(monkeypatch, major=major)
    assert tf32_switches(read_environment())[:1] == switches


@pytest.mark.parametrize(("raises", "version"), [(1, "90100"), (99, "unusable")])
def test_a_cudnn_that_does_not_suit_torch(monkeypatch, raises, version):
    errors = [RuntimeError("cuDNN version incompatibility")] * raises

    def mismatched():
        if errors:
            raise errors.pop()
        return 90100

    start_cuda(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "version", mismatched)
    assert [read_environment()["cudnn.version"] for _ in range(2)] == [version] * 2


def test_a_workspace_that_a_test_sets_changes_no_field(monkeypatch):
    start_cuda(monkeypatch)
    before = read_environment()
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":1:1")
    assert read_environment()["$CUBLAS_WORKSPACE_CONFIG"] == before["$CUBLAS_WORKSPACE_CONFIG"]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="has no such switch")
def test_split_k_is_a_field(monkeypatch, request):
    start_cuda(monkeypatch)
    switch = "allow_fp16_reduced_precision_reduction"
    choose = partial(setattr, torch.backends.cuda.matmul, switch)
    request.addfinalizer(partial(choose, True))
    choose((False, True))
    before = read_environment()
    choose((False, False))
    assert differing_fields(before, read_environment()) == [f"cuda.matmul.{switch}_split_k"]


def test_inductors_autotuner_is_named_but_leaves_other_tests_bitwise(monkeypatch):
    start_cuda(monkeypatch)
    settings = pytest.importorskip("torch._inductor.config")
    tuner = "torch._inductor.runtime.triton_heuristics"
    monkeypatch.delitem(sys.modules, tuner, raising=False)
    before = read_environment(["cuda:0"])
    monkeypatch.setitem(sys.modules, tuner, ModuleType(tuner))
    after = read_environment(["cuda:0"])
    assert matches(before, after) and not voids_bitwise(after)
    advice = [unseen_cause_advice(each, [ONE_ULP])[0] for each in (before, after)]
    assert ["TORCHINDUCTOR_DETERMINISTIC" in text for text in advice] == [False, True]
    if hasattr(settings, "deterministic"):
        monkeypatch.setattr(settings, "deterministic", True)
        assert unseen_cause_advice(read_environment(["cuda:0"]), [ONE_ULP])[0] == advice[0]


@pytest.mark.parametrize(
    ("flags", "holder", "voided"),
    [
        ("", "gpu", True),
        ("", "cpu", False),
        ("--xla_gpu_autotune_level=0", "gpu", False),
        ("--xla_gpu_deterministic_ops=true --other", "gpu", False),
        ("--xla_gpu_deterministic_ops=false", "gpu", True),
    ],
)
def test_xlas_autotuner_voids_the_bits_of_its_own_values(monkeypatch, flags, holder, voided):
    card = SimpleNamespace(platform="gpu", device_kind="A", compute_capability="9.0")
    card.client = SimpleNamespace(platform_version="cuda 12080")
    bridge = SimpleNamespace(_backends={"cuda": card.client})
    card.memory_stats = lambda: {"num_allocs": 1}
    jax = SimpleNamespace(devices=lambda platform: [card], local_devices=lambda backend: [card])
    monkeypatch.setitem(sys.modules, "jax", jax)
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    monkeypatch.setenv("XLA_FLAGS", flags)
    environment = read_environment([holder])
    assert (environment["device"], voids_bitwise(environment)) == ("cuda", voided)


class Nvml:
    """Two cards, of which the second has no ECC."""

    NVML_TEMPERATURE_GPU = NVML_VOLATILE_ECC = NVML_MEMORY_ERROR_TYPE_CORRECTED = 0
    NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1

    class NVMLError(Exception):
        pass

    def __init__(self, *, has_driver=True):
        self.has_driver, self.users = has_driver, 0

    def nvmlInit(self):
        if not self.has_driver:
            raise self.NVMLError
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetCount(self):
        return 2

    def nvmlDeviceGetHandleByIndex(self, index):
        return "AB"[index]

    def nvmlDeviceGetName(self, card):
        return card

    def nvmlDeviceGetTemperature(self, card, sensor):
        return {"A": 91, "B": 40}[card]

    def nvmlDeviceGetTotalEccErrors(self, card, kind, counter):
        if card == "B":
            raise self.NVMLError
        return (12, 1)[kind]


def test_the_health_of_each_card(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", nvml := Nvml())
    assert gpu_health({"device": "cuda"}) == [
        "GPU 0 (A): 91 C, 12 corrected and 1 uncorrected ECC errors since its driver loaded",
        "GPU 1 (B): 40 C, no ECC counts",
    ]
    assert nvml.users == 0
    assert gpu_health({"device": "cpu"}) == []


def test_a_suspected_corruption_on_a_gpu_comes_with_its_health(gpu_project, monkeypatch):
    start_cuda(monkeypatch)
    monkeypatch.setitem(sys.modules, "pynvml", Nvml())
    gpu_project.write("""
        def test_array():
            values = np.random.default_rng(0).random(1000) + knob("SHIFT")
            values.view("u8")[7] ^= int(knob("FLIP")) << 40
            assert_golden(values)
    """).record()
    gpu_project.run(FLIP=1).expect("silent corruption", "GPU 0 (A): 91 C, 12 corrected", failed=1)
    assert "GPU 0" not in gpu_project.run(SHIFT=1).expect(failed=1)


@pytest.mark.parametrize("nvml", [None, Nvml(has_driver=False)])
def test_no_health_without_nvml(monkeypatch, nvml):
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert gpu_health({"device": "cuda"}) == []


def test_tunable_op_and_the_order_of_attention_backends(monkeypatch):
    start_cuda(monkeypatch)
    monkeypatch.setattr(torch.cuda.tunable, "is_enabled", lambda: False)
    monkeypatch.setattr(torch._C, "_get_sdp_priority_order", lambda: [1, 2], raising=False)
    before = read_environment()
    monkeypatch.setattr(torch.cuda.tunable, "is_enabled", lambda: True)
    monkeypatch.setattr(torch.cuda.tunable, "tuning_is_enabled", lambda: True)
    monkeypatch.setattr(torch._C, "_get_sdp_priority_order", lambda: [2, 1])
    after = read_environment()
    assert sorted(differing_fields(before, after)) == ["cuda.tunable_op", "torch.attention.order"]
    assert any("PYTORCH_TUNABLEOP_TUNING=0" in x for x in unseen_cause_advice(after, [ONE_ULP]))


def test_cupys_switches(monkeypatch):
    card = {"name": b"A", "major": 9, "minor": 0, "multiProcessorCount": 1}
    runtime = SimpleNamespace(
        getDevice=int, getDeviceProperties=lambda _: card, runtimeGetVersion=int
    )
    cuda = SimpleNamespace(driver=SimpleNamespace(ctxGetCurrent=lambda: 1), runtime=runtime)
    cuda.MemoryHook = nullcontext
    core = SimpleNamespace(get_routine_accelerators=lambda: [1])
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda, _core=core))
    monkeypatch.setenv("CUPY_TF32", "1")
    environment = read_environment()
    assert environment["cupy.routine_accelerators"] == "[1]"
    assert "CUPY_TF32" in tf32_switches(environment)


def device_in(work):
    with as_running_test(GpuUse()):
        work()
        return read_environment()["device"]


def test_a_gpu_belongs_only_to_the_tests_that_use_it():
    with faked_card():
        devices = [device_in(x) for x in (int, torch.ones(1).cuda, int, torch.ones(1).cuda)]
    assert devices == ["cpu", "cuda", "cpu", "cuda"]


def test_with_an_allocator_that_keeps_no_count_every_test_may_have_used_it(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync")
    with faked_card():
        assert [device_in(x) for x in (int, torch.ones(1).cuda, int)] == ["cpu", "cuda", "cuda"]


def test_a_value_moved_off_mps_belongs_to_it(monkeypatch):
    memory = [400_000]  # of the driver

    def compute():
        memory.append(memory[0] + (8 << 20))

    def empty_cache():
        memory.append(memory[0])

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: memory[-1])
    monkeypatch.setattr(torch.mps, "current_allocated_memory", int)
    monkeypatch.setattr(torch.mps, "empty_cache", empty_cache)
    assert [device_in(x) for x in (int, compute, compute, int)] == ["cpu", "mps", "mps", "cpu"]
    assert read_environment(["mps:0"])["$PYTORCH_MPS_FAST_MATH"] == ""


def test_the_draws_on_a_gpu_are_noticed():
    with faked_card():
        first = GpuUse()
        assert not (first.has_drawn or first.may_have_drawn)
        torch.nn.functional.dropout(torch.ones(9).cuda())
        second = GpuUse()
        assert first.has_drawn and second.may_have_drawn and not second.has_drawn


def test_the_rarer_switches_are_fields(monkeypatch):
    jax = pytest.importorskip("jax")
    start_cuda(monkeypatch)
    before = read_environment()
    with torch.backends.mkldnn.flags(True, deterministic=True, allow_tf32=None):
        assert differing_fields(before, read_environment()) == ["mkldnn.deterministic"]
    with jax.enable_x64():
        assert differing_fields(before, read_environment()) == ["jax.enable_x64"]
    assert ("miopen.immediate" in before) == hasattr(torch.backends, "miopen")
    assert ("cudnn.depthwise_kernel" in before) == hasattr(torch.backends.cudnn, "depthwise_kernel")


USES = """
    import torch
    if knob("ON_IMPORT"):
        torch.ones(1).cuda()

    @pytest.fixture(scope="session")
    def weights():
        return torch.ones(3).cuda().cpu()

    def test_gpu(): assert_golden(torch.ones(3).cuda().cpu())
    def test_numpy(): assert_golden(np.ones(3))
    def test_first(weights): assert_golden(weights)
    def test_second(weights): assert_golden(weights)
"""


@pytest.mark.parametrize(("on_import", "device"), [(0, "cpu"), (1, "cuda")])
def test_a_test_has_the_gpu_of_its_fixtures_and_its_module(gpu_project, on_import, device):
    gpu_project.write(USES).write("def test_other(): assert_golden(1)", "test_other.py")
    with faked_card():
        gpu_project.record(ON_IMPORT=on_import)
    names = ("test_gpu", "test_numpy", "test_first", "test_second", "test_other")
    devices = [gpu_project.entries(name)["#1"]["records"][0]["device"] for name in names]
    assert devices == ["cuda", device, "cuda", "cuda", "cpu"]
